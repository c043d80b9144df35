"""A lean HTTP/1.1 client: each piece of a body is stamped in the callback that reads it."""

import asyncio
import ssl
import time
from dataclasses import dataclass
from typing import cast
from urllib.parse import urlsplit

import httptools

from motet.bench.listener import Listener, Outcome
from motet.errors import MotetError

_ROUTE = "/v1/audio/speech"
_LONGEST_IDLE = 4.0  # Seconds. Servers close idle connections after about five.


@dataclass(frozen=True, slots=True)
class Target:
    """Where speech is asked for."""

    host: str
    port: int
    tls: bool
    head: bytes
    """A request up to the value of its Content-Length."""

    @classmethod
    def parse(cls, url: str, api_key: str | None = None) -> "Target":
        """`url` is the server's root, its `/v1`, or the speech route itself."""
        try:
            parts = urlsplit(url if "://" in url else f"http://{url}")
            port = parts.port
        except ValueError as error:
            raise MotetError(f"{url!r} is not a URL: {error}.") from error
        if parts.scheme not in ("http", "https") or not parts.hostname:
            raise MotetError(f"{url!r} is not a URL like http://127.0.0.1:8000.")
        root = parts.path.rstrip("/").removesuffix(_ROUTE).removesuffix("/v1")
        head = [
            f"POST {root}{_ROUTE} HTTP/1.1",
            f"Host: {parts.netloc.rpartition('@')[2]}",
            *([f"Authorization: Bearer {api_key}"] if api_key else []),
            "Content-Type: application/json",
            "Content-Length: ",
        ]
        tls = parts.scheme == "https"
        return cls(parts.hostname, port or (443 if tls else 80), tls, "\r\n".join(head).encode())


class Connection(asyncio.Protocol):
    """Carries one request at a time. The `on_` methods are the parser's callbacks."""

    _transport: asyncio.Transport
    _listener: Listener
    _headers: dict[str, str]

    def __init__(self) -> None:
        self._parser = httptools.HttpResponseParser(self)
        self._answered: asyncio.Future[None] | None = None
        self._ends_by_closing = False
        self._read_at = 0.0

    def send(self, request: bytes, listener: Listener) -> asyncio.Future[None]:
        self._listener, self._headers = listener, {}
        self._answered = asyncio.get_running_loop().create_future()
        self._transport.write(request)
        return self._answered

    def reusable(self) -> bool:
        return not self._transport.is_closing() and time.monotonic() - self._read_at < _LONGEST_IDLE

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._read_at = time.monotonic()
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            self._finish(f"not HTTP: {error}")
            self.close()

    def connection_lost(self, exc: Exception | None) -> None:
        whole = self._ends_by_closing and exc is None
        self._finish(None if whole else "the connection closed before the response ended")

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self._ends_by_closing = not self._headers.keys() & {"content-length", "transfer-encoding"}
        self._listener.on_head(self._parser.get_status_code(), self._headers)

    def on_body(self, data: bytes) -> None:
        self._listener.on_body(data, self._read_at)

    def on_message_complete(self) -> None:
        self._finish(None)
        if not self._parser.should_keep_alive():
            self.close()

    def _finish(self, breakage: str | None) -> None:
        if self._answered is not None and not self._answered.done():
            if breakage:
                self._listener.fail("broken", breakage)
            self._answered.set_result(None)


class Client:
    """Opens as many connections as there are requests at once, and keeps them alive."""

    def __init__(self, target: Target, timeout: float) -> None:
        self._target = target
        self._timeout = timeout
        self._tls = ssl.create_default_context() if target.tls else None
        self._idle: list[Connection] = []

    async def post(self, body: bytes, listener: Listener) -> Outcome:
        request = b"%b%d\r\n\r\n%b" % (self._target.head, len(body), body)
        listener.outcome.sent = time.monotonic() - listener.outcome.due
        connection = None
        try:
            async with asyncio.timeout(self._timeout):
                connection = await self._connection()
                await connection.send(request, listener)
            self._idle.append(connection)
        except TimeoutError:
            listener.fail("timeout", f"not finished after {self._timeout:g} s")
            if connection:
                connection.close()
        except OSError as error:
            listener.fail("connect", str(error))
        return listener.on_end(time.monotonic())

    def close(self) -> None:
        while self._idle:
            self._idle.pop().close()

    async def _connection(self) -> Connection:
        while self._idle:
            connection = self._idle.pop()
            if connection.reusable():
                return connection
            connection.close()
        _, connection = await asyncio.get_running_loop().create_connection(
            Connection, self._target.host, self._target.port, ssl=self._tls
        )
        return connection
