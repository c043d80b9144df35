"""What ASGI cannot say of a connection: it has gone, its client has stalled, break it off."""

import asyncio
from typing import NoReturn, cast

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from motet.server.limits import MAX_HEAD_BYTES, STALL_SECONDS

_CHECKS = 6
"""Looks for progress within `STALL_SECONDS`. One timer a connection, none a write."""


class _HeadWithBody:
    """A response's transport, on which the head and the first of the body are one write."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head = b""
        self.close, self.is_closing = transport.close, transport.is_closing

    def write(self, data: bytes) -> None:
        if self._head:
            self._transport.write(self._head + data)
            self.write = self._transport.write  # type: ignore[method-assign]
        elif data.startswith(b"HTTP/1.1 100 "):
            self._transport.write(data)
        else:
            self._head = data


class Connection(HttpToolsProtocol):
    """Cancels the request's task when the client leaves, whatever that task is waiting for."""

    task: "asyncio.Task[object] | None" = None
    lost = False
    congested = False
    """The reader is behind, and a write will wait for it."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self.app_state = {"connection": self}  # copied into each request's scope
        self._unsent = self._stalls = self._head_bytes = 0
        self._heard = False
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self.lost = True
        self.app_state = {}
        self.scope = self.cycle = None  # type: ignore[assignment]  # both lead back here
        self._timer.cancel()
        if self.task:
            self.task.cancel()

    def data_received(self, data: bytes) -> None:
        self._heard = True
        self._head_bytes += len(data)  # the parser would gather headers without end
        super().data_received(data)
        if self._head_bytes > MAX_HEAD_BYTES:
            self.transport.abort()

    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        if self.cycle and self.scope["method"] == "POST":
            self.cycle.transport = cast(asyncio.Transport, _HeadWithBody(self.transport))

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._head_bytes = 0
        super().on_message_complete()
        if not self.pipeline:  # a large body leaves reading paused, which would hide a disconnect
            self.flow.resume_reading()

    def pause_writing(self) -> None:
        super().pause_writing()
        self.congested = True

    def resume_writing(self) -> None:
        super().resume_writing()
        self.congested = False
        self._unsent = 0

    async def drop(self) -> NoReturn:
        """Send what has been written, then close without ending the response: clients raise."""
        self.transport.close()
        while not self.lost:  # which cancels this task
            await self.loop.create_future()
        raise asyncio.CancelledError

    def _watch(self) -> None:
        # It outlives an upgrade to a WebSocket, whose close would wait for a stalled reader too.
        unsent = self.transport.get_write_buffer_size()
        unread = self.cycle and self.cycle.more_body and not self.cycle.response_complete
        stalled = unsent == self._unsent if unsent else unread and not self._heard
        self._stalls = self._stalls + 1 if stalled else 0
        self._unsent, self._heard = unsent, False
        if self._stalls == _CHECKS:
            self.transport.abort()
        elif unsent or not self.transport.is_closing():
            self._timer = self.loop.call_later(STALL_SECONDS / _CHECKS, self._watch)


def connection_of(scope: Scope) -> Connection:
    connection: Connection = scope["state"]["connection"]
    return connection
