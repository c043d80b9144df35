"""Limits the audio that a worker holds and has not sent.

The engine's slots do not limit it. A whole file outlives the generations that made it, and so does
the audio that waits for a slow reader.
"""

import asyncio
from typing import Protocol

from motet.errors import RequestError

MAX_HELD_BYTES = 1 << 30
"""All requests share this much. It is about six hours of PCM at 24 kHz."""
CHECK_SECONDS = 1.0
"""Streams are measured this often, because counting each chunk would cost every listener time."""

_NO_ROOM = "The server holds too much audio that has not been sent. Try again shortly."
_TOO_LARGE = "The audio is too large to send as a whole file. Ask for a stream, or send less text."


class Holder(Protocol):
    """The part of a request's output that `AudioMemory` uses."""

    @property
    def held_bytes(self) -> int: ...

    @property
    def may_give_way(self) -> bool:
        """Whether it can be failed without interrupting a listener or a finished file."""

    def fail(self, error: RequestError) -> None: ...


class AudioMemory:
    """Adds up what the requests hold. Past the limit, it fails the largest ones first."""

    def __init__(self) -> None:
        self._holders: set[Holder] = set()
        self._estimate = 0
        """This is the total at the last check, plus what files have grown by since."""
        self._timer: asyncio.TimerHandle | None = None

    def enter(self, holder: Holder) -> None:
        """Count the holder's audio until `leave` is called."""
        self._holders.add(holder)
        if self._timer is None:
            self._check_later()

    def leave(self, holder: Holder) -> None:
        self._holders.discard(holder)

    def note_growth(self, size: int) -> None:
        """Count new bytes of a file at once. Its pauses can fill the memory within a second."""
        self._estimate += size
        if self._estimate > MAX_HELD_BYTES:
            self._check()

    def _check_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(CHECK_SECONDS, self._check_on_timer)

    def _check_on_timer(self) -> None:
        self._timer = None
        self._check()
        if self._holders:
            self._check_later()

    def _check(self) -> None:
        sizes = {holder: holder.held_bytes for holder in self._holders}
        self._estimate = sum(sizes.values())
        if self._estimate <= MAX_HELD_BYTES:
            return
        for holder, size in sorted(sizes.items(), key=lambda item: item[1], reverse=True):
            if size and holder.may_give_way and self._estimate > MAX_HELD_BYTES:
                self._estimate -= size
                if size > MAX_HELD_BYTES:  # another try would not fit either
                    holder.fail(RequestError("input_too_long", _TOO_LARGE, "input"))
                else:
                    holder.fail(RequestError("overloaded", _NO_ROOM))
