"""Framing for the private socket between the two processes: lists of messages, pickled."""

import asyncio
import pickle
import struct
from collections.abc import Callable, Sequence
from typing import Any

_LENGTH = struct.Struct("<I")
_LEAST_SPACE = 1 << 20


def pack(messages: Sequence[object]) -> bytes:
    body = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


class Unpacker:
    """The socket is read straight into one lasting buffer: all audio passes through here."""

    def __init__(self) -> None:
        self._buffer = memoryview(bytearray(4 * _LEAST_SPACE))
        self._start = self._end = 0

    def space(self) -> memoryview:
        if len(self._buffer) - self._end < _LEAST_SPACE:
            unread = self._buffer[self._start : self._end]
            if len(unread) > len(self._buffer) // 2:
                self._buffer = memoryview(bytearray(2 * len(self._buffer)))
            self._buffer[: len(unread)] = unread
            self._start, self._end = 0, len(unread)
        return self._buffer[self._end :]

    def filled(self, size: int) -> list[Any]:
        """The messages that so many bytes, written to `space`, complete."""
        self._end += size
        messages: list[Any] = []
        while (body := self._start + _LENGTH.size) <= self._end:
            end = body + _LENGTH.unpack_from(self._buffer, self._start)[0]
            if end > self._end:
                break
            messages += pickle.loads(self._buffer[body:end])
            self._start = end
        if self._start == self._end:
            self._start = self._end = 0
        return messages


class Receiver(asyncio.BufferedProtocol):
    def __init__(self, deliver: Callable[[Any], None]) -> None:
        self.lost = asyncio.Event()
        self._deliver = deliver
        self._unpacker = Unpacker()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._unpacker.space()

    def buffer_updated(self, nbytes: int) -> None:
        for message in self._unpacker.filled(nbytes):
            self._deliver(message)

    def connection_lost(self, exc: Exception | None) -> None:
        self.lost.set()
