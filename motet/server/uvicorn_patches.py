"""Every change that motet makes to uvicorn's insides.

Both protocol classes report to a `Connection`, which enforces the limits. Each other change names
the fault that it mends, which `test_connections.py` or `test_limits.py` shows.
"""

import asyncio
import functools
import logging
import socket
import struct
from collections.abc import Awaitable
from typing import Any

import httptools
from starlette.types import Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import (
    STATUS_LINE,
    HttpToolsProtocol,
    RequestResponseCycle,
)
from uvicorn.protocols.websockets.websockets_sansio_impl import WebSocketsSansIOProtocol
from websockets.frames import CloseCode

from motet.errors import RequestError
from motet.server import limits
from motet.server.capacity import Capacity
from motet.server.connection import NO_ROOM_FOR_INPUT, Connection, Phase, message_size
from motet.server.errors import error_response

_PIECE_BYTES = 16 << 10
"""Input is parsed in pieces, so that a head is stopped soon after it passes its limit."""

# About how much memory Python needs for each of these, besides the bytes that were received.
_REQUEST_OVERHEAD_BYTES = 4096
_LINE_OVERHEAD_BYTES = 128
_FRAME_OVERHEAD_BYTES = 128

_TOO_MANY_CONNECTIONS = RequestError(
    "overloaded", "The server has too many connections. Try again shortly."
)
_HEAD_TOO_LARGE = RequestError(
    "payload_too_large",
    f"The request's URL and headers are over {limits.MAX_HEAD_BYTES >> 10} KiB"
    f" or {limits.MAX_HEAD_LINES} lines. Send fewer headers or cookies.",
)
_NOT_HTTP = RequestError(
    "invalid_value", "This is not a valid HTTP/1 request. Check that the URL starts with http://."
)


class _StopParsing(Exception):
    """Raised from a parser's callback, after the connection has been closed."""


class HttpProtocol(HttpToolsProtocol):
    def __init__(self, *, capacity: Capacity, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._capacity = capacity
        self._running: RequestResponseCycle | None = None
        """The request that is being answered. `self.cycle` is the last one that has arrived."""
        self._unparsed_bytes = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._connection = Connection(transport, self._capacity)
        self._connection.discard_input = self._discard_input
        self._connection.end_with_trailer = self._end_with_trailer
        self.app_state = {"connection": self._connection}  # copied into each request's scope
        if not self._capacity.admit(self._connection):
            self._refuse(_TOO_MANY_CONNECTIONS, 503)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._running:  # uvicorn tells only the last of several pipelined requests
            self._running.disconnected = True
        self.pipeline.clear()
        self._connection.closed()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._connection.set_congested(True)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._connection.set_congested(False)

    # Reading

    def data_received(self, data: bytes) -> None:
        """Replace uvicorn's method, which loses the bytes that follow an offer to upgrade."""
        self._unset_keepalive_if_required()
        for start in range(0, len(data), _PIECE_BYTES):
            piece = data[start : start + _PIECE_BYTES]
            self._unparsed_bytes += len(piece)
            try:
                self.parser.feed_data(piece)
            except httptools.HttpParserError:
                self._refuse(_NOT_HTTP, 400)
            except httptools.HttpParserUpgrade as upgrade:
                self._answer_upgrade(rest=data[start + upgrade.args[0] :])
                return
            if self._unparsed_bytes > limits.MAX_HEAD_BYTES:  # the parser itself has no limit
                self._refuse(_HEAD_TOO_LARGE, 431)
            if self.transport.is_closing():
                return

    def on_header(self, name: bytes, value: bytes) -> None:
        super().on_header(name, value)
        if len(self.headers) > limits.MAX_HEAD_LINES:
            self._refuse(_HEAD_TOO_LARGE, 431)
            raise _StopParsing

    def on_headers_complete(self) -> None:
        self._unparsed_bytes = 0
        size = len(self.url) + sum(len(name) + len(value) for name, value in self.headers)
        if size > limits.MAX_HEAD_BYTES or len(self.pipeline) >= limits.MAX_PIPELINED:
            self._refuse(_HEAD_TOO_LARGE, 431)
            raise _StopParsing
        if not self._offers_other_protocol():
            overhead = _REQUEST_OVERHEAD_BYTES + _LINE_OVERHEAD_BYTES * len(self.headers)
            super().on_headers_complete()
            self._connection.hold_input(size + overhead)

    def on_body(self, body: bytes) -> None:
        self._unparsed_bytes = 0
        if not self.cycle.response_complete and not self._connection.input_refused:
            super().on_body(body)
            self._connection.body_arrived(len(body))

    def on_message_complete(self) -> None:
        self._unparsed_bytes = 0
        if self._offers_other_protocol():
            return
        super().on_message_complete()
        if self._running:
            self._connection.enter(Phase.SERVING)
        self.flow.resume_reading()  # while reading is paused, a disconnect goes unnoticed

    def _offers_other_protocol(self) -> bool:
        """Return whether the request offers an upgrade that is not to a WebSocket."""
        if not self.parser.should_upgrade() or self._should_upgrade():
            return False
        return any(name == b"upgrade" for name, _ in self.headers)

    def _answer_upgrade(self, rest: bytes) -> None:
        if self._offers_other_protocol():
            self._parse_without_upgrade(rest)
        elif self._should_upgrade() and not self._running:
            self.handle_websocket_upgrade()
        else:
            self._refuse(_NOT_HTTP, 400)

    def _parse_without_upgrade(self, rest: bytes) -> None:
        """Decline an offer such as HTTP/2, which curl and Java make. The parser skips its body."""
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self.data_received(b"\r\n".join([*lines, b"", rest]))

    def _discard_input(self) -> None:
        if self.pipeline or not self._running:
            self._connection.abort()
        else:  # wake the route that reads the body, so that it answers 503
            self._running.body = bytearray()
            self._running.message_event.set()

    def _refuse(self, error: RequestError, status: int) -> None:
        """Answer and close, when there is no request that the application could answer."""
        if self.transport.is_closing():
            return
        if self.pipeline or (self._running and self._running.response_started):
            self._connection.abort()  # an answer would be taken for part of another response
            return
        response = error_response(error, status)
        headers = [*response.raw_headers, (b"connection", b"close")]
        head = STATUS_LINE[status] + b"".join(b"%b: %b\r\n" % header for header in headers)
        self.transport.write(head + b"\r\n" + response.body)
        self.transport.close()

    # Answering

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._running = cycle
        self._connection.enter(Phase.RECEIVING if cycle.more_body else Phase.SERVING)
        run: Any = functools.partial(self._run, cycle, app)
        super()._start_asgi_task(cycle, run)

    def on_response_complete(self) -> None:
        self._running = None
        if not self.pipeline:
            self._connection.enter(Phase.IDLE)
        super().on_response_complete()

    def _run(
        self, cycle: RequestResponseCycle, app: Any, scope: Scope, receive: Receive, send: Send
    ) -> Awaitable[None]:
        if scope["http_version"] == "1.0":
            send = functools.partial(self._send_without_chunks, cycle)
        return self._connection.run(app, scope, receive, send)

    def _send_without_chunks(self, cycle: RequestResponseCycle, message: Any) -> Awaitable[None]:
        """Send bytes as they are. HTTP/1.0 has no chunks, so its body ends with the connection."""
        cycle.chunked_encoding = False
        cycle.expected_content_length = len(message.get("body", b""))
        # Until the last piece, any close is a reset. Otherwise a broken stream would look whole.
        is_last = message["type"] == "http.response.body" and not message.get("more_body")
        linger = struct.pack("ii", not is_last, 0)
        client = self.transport.get_extra_info("socket")
        client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
        return cycle.send(message)

    def _end_with_trailer(self, line: bytes) -> Awaitable[None]:
        """Write the last chunk here, because uvicorn cannot send a trailer. HTTP/1.0 has none."""
        cycle = self._running
        assert cycle
        end = b"0\r\n%b\r\n\r\n" % line if cycle.chunked_encoding else b""
        message: Any = {"type": "http.response.body", "body": end}
        return self._send_without_chunks(cycle, message)


class _MeasuredQueue(asyncio.Queue[Any]):
    """A queue of ASGI messages that knows their size."""

    size = 0

    def put_nowait(self, message: Any) -> None:
        super().put_nowait(message)
        self.size += message_size(message)

    def get_nowait(self) -> Any:
        message = super().get_nowait()
        self.size -= message_size(message)
        return message


class SocketProtocol(WebSocketsSansIOProtocol):
    queue: _MeasuredQueue

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.queue = _MeasuredQueue()
        self._counted_bytes = self._unsent_pong_bytes = 0
        self._connection: Connection = self.app_state["connection"]
        self._connection.discard_input = self._discard_input
        self._connection.enter(Phase.SERVING)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._free_input()
        self._connection.closed()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._connection.set_congested(True)

    def resume_writing(self) -> None:
        super().resume_writing()
        self._connection.set_congested(False)
        self._unsent_pong_bytes = 0

    async def run_asgi(self) -> None:
        self.app = functools.partial(self._connection.run, self.app)
        await super().run_asgi()

    async def receive(self) -> Any:
        message = await super().receive()
        self._count_input()
        return message

    def data_received(self, data: bytes) -> None:
        if self.disconnected:
            return
        unsent = self.transport.get_write_buffer_size()
        super().data_received(data)
        if self._connection.congested:  # a client may send pings, and read no pong
            self._unsent_pong_bytes += self.transport.get_write_buffer_size() - unsent
        if self.disconnected:
            self._end_output()
        else:
            self._count_input()

    def handle_parser_exception(self) -> None:
        """Send the close frame, then discard what comes until the client hangs up or time is up.

        uvicorn closes at once. With bytes unread that is a reset, which can lose the close code.
        """
        self.transport.write(b"".join(self.conn.data_to_send()))
        self.close_timer = self.loop.call_later(self.close_timeout, self.transport.close)
        self.close_sent = self.disconnected = self.handshake_complete = True
        self._free_input()
        self._connection.abandon()
        self._connection.release_input()

    def _count_input(self) -> None:
        fragments = (self.conn.current_size or 0) + _FRAME_OVERHEAD_BYTES * len(self.frames)
        size = len(self.conn.reader.buffer) + fragments + self.queue.size + self._unsent_pong_bytes
        growth, self._counted_bytes = size - self._counted_bytes, size
        self._connection.hold_input(growth)

    def _discard_input(self) -> None:
        if self._unsent_pong_bytes or self.transport.is_closing():
            self._connection.abort()  # it does not read, so it would not see a close frame
            return
        self.conn.fail(CloseCode.TRY_AGAIN_LATER, NO_ROOM_FOR_INPUT)
        self.handle_parser_exception()
        self._end_output()

    def _free_input(self) -> None:
        """Free the buffers now. This object is in a reference cycle, so it may live for long."""
        self.conn.reader.discard()
        self.frames = []
        while not self.queue.empty():
            self.queue.get_nowait()

    def _end_output(self) -> None:
        if not self.transport.is_closing():
            self.transport.resume_reading()
            self.transport.write_eof()


def is_worth_logging(record: logging.LogRecord) -> bool:
    """Drop uvicorn's traceback for a message that is not UTF-8. The close code says enough."""
    return record.msg != "Invalid UTF-8 sequence received from client."
