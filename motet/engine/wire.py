"""Framing for the private sockets between motet's processes: lists of messages, pickled.

A message can bring an open socket with it. That is how a worker gets its socket to the engine,
and its clients' connections.
"""

import array
import pickle
import socket
import struct
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

_LENGTH = struct.Struct("<I")
_ROOM_FOR_DESCRIPTORS = socket.CMSG_SPACE(256)
_LEAST_SPACE = 1 << 20


@dataclass(frozen=True, slots=True)
class SocketTaken:
    """Answers a message that brought a socket. The sender keeps its own copy open until then.

    macOS may close a socket that only a message holds. And if the receiver dies first, the sender
    can still give the socket to another process.
    """


def pack(messages: Sequence[object]) -> bytes:
    body = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


class Unpacker:
    """Turns bytes into messages. All audio passes through here, so it reuses one buffer."""

    def __init__(self) -> None:
        self._buffer = memoryview(bytearray(4 * _LEAST_SPACE))
        self._start = self._end = 0

    def space(self) -> memoryview:
        """Return the part of the buffer that the next read should fill."""
        if len(self._buffer) - self._end < _LEAST_SPACE:
            unread = self._buffer[self._start : self._end]
            if len(unread) > len(self._buffer) // 2:
                self._buffer = memoryview(bytearray(2 * len(self._buffer)))
            self._buffer[: len(unread)] = unread
            self._start, self._end = 0, len(unread)
        return self._buffer[self._end :]

    def filled(self, size: int) -> list[Any]:
        """Note that `size` bytes were written to `space`. Return the messages now complete."""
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


class Inbox:
    """The receiving side of a socket: its messages, and the sockets that came with them."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        self._unpacker = Unpacker()
        self._descriptors: deque[int] = deque()

    def read(self) -> list[Any]:
        """Read once, without waiting. Raises `EOFError` when the other process has gone."""
        try:
            size, attachments, _, _ = self._connection.recvmsg_into(
                [self._unpacker.space()], _ROOM_FOR_DESCRIPTORS, socket.MSG_DONTWAIT
            )
        except BlockingIOError:
            return []
        except ConnectionError:
            raise EOFError from None
        if not size:
            raise EOFError
        for _, _, data in attachments:
            self._descriptors += array.array("i", data)
        return self._unpacker.filled(size)

    def take_socket(self) -> socket.socket | None:
        """Return the oldest socket that came, or None if this process has too many open files."""
        return socket.socket(fileno=self._descriptors.popleft()) if self._descriptors else None
