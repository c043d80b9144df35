"""What every request passes first: its id, the API key, the origin rule and CORS."""

import asyncio
import hmac
import random
import re
from collections.abc import Awaitable
from typing import TypeAlias

from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from motet.errors import RequestError
from motet.server.connection import connection_of
from motet.server.errors import error_response
from motet.server.metrics import Transport
from motet.server.state import ServerState

Headers: TypeAlias = dict[bytes, bytes]

_TRANSPORTS: dict[str, Transport] = {
    "/v1/audio/speech": "http",
    "/v1/audio/speech/stream": "ws",
    "/v1/realtime": "realtime",
}
_GUARDED = (*_TRANSPORTS, "/v1/audio/voices", "/v1/models")
_KEY_SUBPROTOCOL = "openai-insecure-api-key."
_REQUEST_ID = re.compile(rb"[A-Za-z0-9._-]{1,64}")
_PORT = re.compile(rb":\d+$")
_STARTS = ("http.response.start", "websocket.http.response.start", "websocket.accept")
_CORS = [(b"access-control-allow-origin", b"*"), (b"access-control-expose-headers", b"*")]
_PREFLIGHT = {
    "access-control-allow-methods": "GET, POST, DELETE",
    "access-control-allow-headers": "authorization, *",  # the wildcard leaves that one out
    "access-control-max-age": "3600",
}


class AccessGate:
    """Leaves `request_id` and `trusted` in the scope's state."""

    def __init__(self, app: ASGIApp, server: ServerState, api_key: str | None) -> None:
        self._app = app
        self._server = server
        self._key = api_key.encode() if api_key else None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers: Headers = dict(scope["headers"])
        id = headers.get(b"x-request-id", b"")
        if not _REQUEST_ID.fullmatch(id):
            id = b"req_%024x" % random.getrandbits(96)
        scope["state"]["request_id"] = id.decode()
        added = [(b"x-request-id", id)]

        def stamp(message: Message) -> Awaitable[None]:
            if message["type"] in _STARTS:
                message["headers"] = [*message.get("headers", ()), *added]
                if "realtime" in scope.get("subprotocols", ()):
                    message["subprotocol"] = "realtime"
            return send(message)

        app = self._app
        try:
            if b"origin" in headers:
                self._check_origin(headers)
                added += _CORS
            if scope.get("method") == "OPTIONS" and b"access-control-request-method" in headers:
                app = Response(status_code=204, headers=_PREFLIGHT)
            else:
                self._check_key(scope, headers)
            if scope["type"] == "websocket":
                self._server.check_open()
        except RequestError as error:
            if transport := _TRANSPORTS.get(scope["path"]):
                self._server.track(transport, id.decode()).fail(error)
            await error_response(error)(scope, receive, stamp)
            return
        if scope["type"] == "http":
            await _while_connected(app, scope, receive, stamp)
        else:
            with self._server.socket():
                await app(scope, receive, stamp)

    def _check_origin(self, headers: Headers) -> None:
        """With no key, nothing else keeps a stray web page from using a local server."""
        origin = headers[b"origin"].partition(b"://")[2]
        if not self._key and _host(origin) != _host(headers.get(b"host", b"?")):
            message = "Pages of other sites may use this server only if it has an --api-key."
            raise RequestError("origin_not_allowed", message)

    def _check_key(self, scope: Scope, headers: Headers) -> None:
        key = _offered_key(scope, headers) if self._key else b""
        trusted = scope["state"]["trusted"] = not self._key or hmac.compare_digest(key, self._key)
        if trusted or not scope["path"].startswith(_GUARDED):
            return
        if not key and (scope.get("method"), scope["path"]) == ("GET", "/v1/audio/voices"):
            return  # Open WebUI fills its picker without the key; it is shown the presets
        problem = "The API key is wrong." if key else "This server needs an API key."
        raise RequestError("invalid_api_key", f"{problem} Send 'Authorization: Bearer KEY'.")


async def _while_connected(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    connection = connection_of(scope)
    task = connection.task = asyncio.current_task()
    try:
        if not connection.lost:
            await app(scope, receive, send)
    except asyncio.CancelledError:
        if not connection.lost:
            raise
    finally:
        if connection.task is task:
            connection.task = None


def _offered_key(scope: Scope, headers: Headers) -> bytes:
    protocols: list[str] = scope.get("subprotocols", [])  # a browser cannot set a socket's headers
    for protocol in protocols:
        if protocol.startswith(_KEY_SUBPROTOCOL):
            return protocol.removeprefix(_KEY_SUBPROTOCOL).encode("latin-1", "replace")
    scheme, _, key = headers.get(b"authorization", b"").partition(b" ")
    return key.strip() if scheme.lower() == b"bearer" else b""


def _host(authority: bytes) -> bytes:
    return _PORT.sub(b"", authority).lower()
