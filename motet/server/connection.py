"""Tracks what ASGI cannot: whether a client has left or stalled, and what memory it holds.

`uvicorn_patches.py` reports the connection's events. The application finds the connection with
`connection_of`.
"""

import asyncio
import contextlib
import enum
import fcntl
import sys
import termios
from collections.abc import Awaitable, Callable
from typing import NoReturn

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from motet.errors import RequestError
from motet.server import limits
from motet.server.capacity import Capacity

NO_ROOM_FOR_INPUT = "The server holds too many large requests. Try again shortly."

_CHECKS_PER_STALL = 6
"""How often progress is checked within `STALL_SECONDS`. A timer for each write would cost more."""
_MESSAGE_OVERHEAD_BYTES = 256
_RECEIVE_STEP_BYTES = 192 << 10
"""A reader's system asks for more only after up to this much has been read."""


class Phase(enum.Enum):
    IDLE = enum.auto()
    """There is no request, or only a part of its head."""
    RECEIVING = enum.auto()
    """A request's body is on its way."""
    SERVING = enum.auto()
    """A whole request is being answered, or the connection is a WebSocket."""


class Connection:
    """One TCP connection, through all of its requests and an upgrade to a WebSocket."""

    def __init__(self, transport: asyncio.Transport, capacity: Capacity) -> None:
        self.congested = False
        """Whether the reader is behind, so that a write will wait for it."""
        self.input_refused = False
        self.discard_input: Callable[[], None] | None = None
        """The protocol sets this. It frees the input that `Capacity` has refused."""
        self.end_with_trailer: Callable[[bytes], Awaitable[None]] | None = None
        """The HTTP protocol sets this. It ends a streamed response with one more header line."""
        self._transport = transport
        self._capacity = capacity
        self._loop = asyncio.get_running_loop()
        self._task: asyncio.Task[object] | None = None
        self._abandoned = self._trusted = False
        self._input_bytes = self._accepted_bytes = 0
        self._phase = Phase.IDLE
        self._seconds_without_sending = self._seconds_without_reading = 0.0
        self._unsent_bytes = 0
        self._playback_seconds = 0.0
        """How long a player takes to use up one step of its system's receive buffer."""
        self._schedule_check()

    # For the application

    async def run(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        """Run `app`, and cancel it when the client leaves, whatever it is waiting for."""
        task = self._task = asyncio.current_task()
        try:
            if not self._abandoned:
                await app(scope, receive, send)
        except asyncio.CancelledError:
            if not self._abandoned:
                raise
        finally:
            if self._task is task:  # the next request may have begun
                self._task = None

    async def drop(self) -> NoReturn:
        """Send what has been written, then close without ending the response, so clients raise."""
        self._transport.close()
        while not self._abandoned:  # `abandon` cancels this task
            await self._loop.create_future()
        raise asyncio.CancelledError

    def trust(self) -> None:
        """Note that the client has passed the key check, so that its responses are protected."""
        self._trusted = True

    def expect_bit_rate(self, bit_rate: int | None) -> None:
        """Allow for a player of a low bit rate, which shows its progress only after minutes."""
        self._playback_seconds = 8 * _RECEIVE_STEP_BYTES / bit_rate if bit_rate else 0.0

    def hold_input(self, size: int) -> None:
        """Count `size` more bytes of memory against the limits, or fewer if it is negative."""
        if not self.input_refused and not self._abandoned:
            self._input_bytes += size
            self._capacity.set_input(self, self._input_bytes)

    def check_input(self) -> None:
        if self.input_refused:
            raise RequestError("overloaded", NO_ROOM_FOR_INPUT)

    def accept_input(self) -> None:
        """Keep what is held from being refused. It counts until it is released."""
        self.check_input()
        self._accepted_bytes = self._input_bytes

    def keep_input(self, size: int) -> None:
        """Say how much a socket's session remembers between messages. That is accepted input."""
        growth, self._accepted_bytes = size - self._accepted_bytes, size
        self.hold_input(growth)

    def release_input(self) -> None:
        """Stop counting the input. Without this call it counts until the response has ended."""
        self._input_bytes = self._accepted_bytes = 0
        self._capacity.set_input(self, 0)

    # For `Capacity`

    @property
    def may_be_evicted(self) -> bool:
        if not self._trusted:  # or strangers could fill the server by not reading open routes
            return True
        return self._phase is not Phase.SERVING and not self._transport.get_write_buffer_size()

    @property
    def input_accepted(self) -> bool:
        return self._input_bytes - self._accepted_bytes <= limits.SMALL_INPUT_BYTES

    def abort(self) -> None:
        self._transport.abort()

    def refuse_input(self) -> None:
        self.input_refused = True
        if self.discard_input:
            self.discard_input()

    # For the protocol

    def enter(self, phase: Phase) -> None:
        self._phase = phase
        self._seconds_without_sending = 0.0
        self._capacity.renew(self)
        if phase is Phase.IDLE:
            self.input_refused = False
            self.release_input()

    def body_arrived(self, size: int) -> None:
        self._seconds_without_sending = 0.0
        self.hold_input(size)

    def set_congested(self, congested: bool) -> None:
        self.congested = congested
        if not congested:
            self._seconds_without_reading = 0.0

    def abandon(self) -> None:
        """Cancel the application's work, because nobody will get its result."""
        if self._task and not self._abandoned:
            self._task.cancel()
        self._abandoned = True

    def closed(self) -> None:
        self.abandon()
        # A reference cycle would be left to the garbage collector.
        self.discard_input = self.end_with_trailer = None
        self._timer.cancel()
        self._capacity.remove(self)

    # Stalls

    def _schedule_check(self) -> None:
        seconds = min(limits.STALL_SECONDS, limits.IDLE_SECONDS) / _CHECKS_PER_STALL
        self._timer = self._loop.call_later(seconds, self._check_progress, seconds)

    def _check_progress(self, seconds: float) -> None:
        """Add up the timer's intervals, so that a pause of the server is not blamed on clients."""
        unsent = self._count_unsent_bytes()
        # Only a fall is progress. The count also rises, by a ping, while nothing is read.
        if not self._unsent_bytes or unsent < self._unsent_bytes:
            self._seconds_without_reading = 0.0
        self._unsent_bytes = unsent
        if self._has_stalled():
            self.abort()
            return
        self._seconds_without_reading += seconds
        self._seconds_without_sending += seconds
        self._schedule_check()

    def _has_stalled(self) -> bool:
        if self._unsent_bytes:
            allowed = max(limits.STALL_SECONDS, self._playback_seconds)
            return self._seconds_without_reading >= allowed
        if self._phase is Phase.RECEIVING:
            return self._seconds_without_sending >= limits.STALL_SECONDS
        # The bytes of a head do not count as sending, so one cannot be dripped for ever.
        return self._phase is Phase.IDLE and self._seconds_without_sending >= limits.IDLE_SECONDS

    def _count_unsent_bytes(self) -> int:
        """Count the bytes that wait for the reader, or return 0 if the kernel has taken them all.

        The kernel takes from our buffer in large steps, so its own queue shows progress sooner.
        """
        unsent = self._transport.get_write_buffer_size()
        if unsent:
            with contextlib.suppress(OSError):  # only Linux tells
                socket = self._transport.get_extra_info("socket")
                queued = fcntl.ioctl(socket.fileno(), termios.TIOCOUTQ, bytes(4))
                unsent += int.from_bytes(queued, sys.byteorder)
        return unsent


def connection_of(scope: Scope) -> Connection:
    connection: Connection = scope["state"]["connection"]
    return connection


def message_size(message: Message) -> int:
    """Return about how much memory a WebSocket's ASGI message takes."""
    return _MESSAGE_OVERHEAD_BYTES + sys.getsizeof(message.get("text") or message.get("bytes"))
