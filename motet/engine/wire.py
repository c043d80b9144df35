"""Framing for the private socket between the two processes: lists of messages, pickled."""

import pickle
import struct
from collections.abc import Sequence
from typing import Any

_LENGTH = struct.Struct("<I")


def pack(messages: Sequence[object]) -> bytes:
    body = pickle.dumps(messages, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


class Unpacker:
    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> list[Any]:
        """The messages that `data` completes."""
        self._buffer += data
        messages: list[Any] = []
        start = 0
        with memoryview(self._buffer) as view:
            while len(view) - start >= _LENGTH.size:
                end = start + _LENGTH.size + _LENGTH.unpack_from(view, start)[0]
                if end > len(view):
                    break
                messages += pickle.loads(view[start + _LENGTH.size : end])
                start = end
        del self._buffer[:start]
        return messages
