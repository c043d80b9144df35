"""What all of the load test's connections have in common."""

import asyncio
import re
import time
from abc import ABC, abstractmethod
from typing import Any, cast

from pydantic_core import from_json

from motet.bench.listener import Listener
from motet.bench.target import Target
from motet.bench.workload import Request

_LONGEST_IDLE = 4.0  # Seconds. Servers close idle connections after about five.
_AUDIO_FIELD = re.compile(rb'"(audio|delta|data)": ?"(?=[\w+/]{64})')


def parse_event(text: bytes) -> Any:
    """Parse JSON that may hold audio in base64. The audio is cut out, which is much cheaper."""
    if field := _AUDIO_FIELD.search(text, 0, 512):
        start, end = field.end(), text.find(b'"', field.end())
        if b"\\" not in (audio := text[start:end]):  # Some servers escape each slash.
            return from_json(text[:start] + text[end:]) | {field[1].decode(): audio.decode()}
    return from_json(text)


class Connection(asyncio.Protocol, ABC):
    """Carries one request at a time, and tells that request's listener what comes back."""

    _transport: asyncio.Transport

    def __init__(self, target: Target, listener: Listener) -> None:
        self._target = target
        self._listener = listener
        self._answered = asyncio.Event()
        self._read_at = 0.0

    async def speak(self, request: Request, listener: Listener) -> None:
        """Return when the answer has ended or failed."""
        self._listener = listener
        self._answered.clear()
        if self._transport.is_closing():
            self._break("the connection closed before the request was sent")
            return
        await self._send(request)
        await self._answered.wait()

    def reusable(self) -> bool:
        return not self._transport.is_closing() and time.monotonic() - self._read_at < _LONGEST_IDLE

    def close(self) -> None:
        self._transport.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)

    def data_received(self, data: bytes) -> None:
        self._read_at = time.monotonic()
        self._receive(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._break("the connection closed before the response ended")

    @abstractmethod
    async def _send(self, request: Request) -> None: ...

    @abstractmethod
    def _receive(self, data: bytes) -> None:
        """Pass the data on to the listener, and set `_answered` at the end of the answer."""

    def _break(self, why: str) -> None:
        """Close the connection, and fail the request that it carries, if there is one."""
        if not self._answered.is_set() and not self._listener.outcome.cut:
            self._listener.fail("broken", why)
        self._answered.set()
        self.close()
