"""The gate that every request passes first. It gives an id, checks access and answers CORS."""

import random
import re
from collections.abc import Awaitable

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from motet.errors import RequestError
from motet.server import limits
from motet.server.access import Access, Headers
from motet.server.connection import connection_of
from motet.server.protocol import Protocols
from motet.server.state import ServerState

_REQUEST_ID = re.compile(rb"[A-Za-z0-9._-]{1,64}")
_SLASHES = re.compile("//+")
_RESPONSE_STARTS = ("http.response.start", "websocket.http.response.start", "websocket.accept")
_CORS = [
    (b"access-control-allow-origin", b"*"),  # a page that is not allowed never gets this far
    (b"access-control-expose-headers", b"*"),
    (b"vary", b"origin"),
]
_PREFLIGHT = {
    "access-control-allow-methods": "GET, POST, DELETE",
    "access-control-allow-headers": "authorization, *",  # the wildcard leaves that one out
    "access-control-max-age": "3600",
}


class Gate:
    """ASGI middleware. It leaves `request_id` and `trusted` in the scope's state."""

    def __init__(
        self, app: ASGIApp, server: ServerState, access: Access, protocols: Protocols
    ) -> None:
        self._app = app
        self._server = server
        self._access = access
        self._protocols = protocols
        self._open_sockets = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers: Headers = dict(scope["headers"])
        # A base URL that ends in a slash doubles it. The key check must see the routed path.
        scope["path"] = _SLASHES.sub("/", scope["path"])
        request_id = scope["state"]["request_id"] = _request_id(headers)
        added_headers = [(b"x-request-id", request_id.encode())]

        def send_with_headers(message: Message) -> Awaitable[None]:
            if message["type"] in _RESPONSE_STARTS:
                message["headers"] = [*message.get("headers", ()), *added_headers]
                if "realtime" in scope.get("subprotocols", ()):
                    message["subprotocol"] = "realtime"
            return send(message)

        app = self._app
        try:
            self._access.check_browser(scope, headers)
            if b"origin" in headers:
                added_headers += _CORS
            if scope.get("method") == "OPTIONS" and b"access-control-request-method" in headers:
                app = Response(status_code=204, headers=_PREFLIGHT)
            else:
                trusted = scope["state"]["trusted"] = self._access.check_key(scope, headers)
                if trusted:
                    connection_of(scope).trust()
            if scope["type"] == "websocket":
                self._check_room_for_socket()
        except RequestError as error:
            if transport := self._protocols.transport_of(scope):
                self._server.track(transport, request_id).fail(error)
            await self._protocols.error_response(scope, error)(scope, receive, send_with_headers)
            return
        if scope["type"] == "http":
            await app(scope, receive, send_with_headers)
            return
        self._open_sockets += 1
        try:
            with self._server.socket():
                await app(scope, receive, send_with_headers)
        finally:
            self._open_sockets -= 1

    def _check_room_for_socket(self) -> None:
        self._server.check_open()
        if self._open_sockets >= limits.MAX_SOCKETS:
            raise RequestError("overloaded", "The server has too many sockets. Try again shortly.")


def _request_id(headers: Headers) -> str:
    """Take the caller's id if it is safe in a header and a log line, or else make one."""
    given = headers.get(b"x-request-id", b"")
    return given.decode() if _REQUEST_ID.fullmatch(given) else f"req_{random.getrandbits(96):024x}"
