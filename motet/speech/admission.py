"""Admits only as many listeners as this worker's core can encode for.

The engine admits against the device, and cannot see what encoding costs.
"""

import asyncio
from collections import deque
from dataclasses import dataclass
from typing import Protocol, TypeAlias

from motet.audio.formats import AudioSpec
from motet.errors import FULL, RequestError

MAX_LOAD = 0.6
"""The share of the core that is promised to encoding. The rest serves the connections."""
QUEUE_SECONDS = 20.0
"""A listener waits at most this long, which is the same as for a slot in the engine."""

_FIRST_GUESS = 0.02
"""A second of audio is assumed to take this much work until it has been measured."""
_MEMORY_SECONDS = 200.0
"""A cost is the average over about this much audio."""
_LONGEST_WORK_SECONDS = 0.05
"""A longer measurement means that the process was stopped, or was loading a library."""
_RECHECK_SECONDS = 0.05

_Kind: TypeAlias = tuple[str, int, bool, bool]


class Listener(Protocol):
    spec: AudioSpec

    @property
    def is_listening(self) -> bool:
        """This is false while a socket waits for text and has nothing left to play."""


@dataclass(slots=True)
class _Cost:
    work_seconds: float = _FIRST_GUESS
    audio_seconds: float = 1.0

    @property
    def share(self) -> float:
        """Return the share of a core that one listener takes."""
        return self.work_seconds / self.audio_seconds


class EncodingAdmission:
    def __init__(self, max_waiting: int | None) -> None:
        """The library gives no `max_waiting`, and then nobody waits."""
        self._max_waiting = max_waiting
        self._costs: dict[_Kind, _Cost] = {}
        self._admitted: dict[Listener, _Cost] = {}
        self._waiting: deque[tuple[Listener, asyncio.Future[None]]] = deque()
        self._recheck: asyncio.TimerHandle | None = None

    def observe(self, spec: AudioSpec, audio_seconds: float, work_seconds: float) -> None:
        """Learn from wall time, which also grows when other processes take the core."""
        cost, kept = self._cost(spec), 1 - audio_seconds / _MEMORY_SECONDS
        cost.work_seconds = kept * cost.work_seconds + min(work_seconds, _LONGEST_WORK_SECONDS)
        cost.audio_seconds = kept * cost.audio_seconds + audio_seconds

    async def enter(self, listener: Listener) -> None:
        """Wait until the listener fits, or raise `overloaded`. Call `leave` afterwards."""
        if self._max_waiting is None:
            return
        if not self._waiting and self._fits(listener, self._load()):
            self._admitted[listener] = self._cost(listener.spec)
            return
        if len(self._waiting) >= self._max_waiting:
            raise RequestError("overloaded", FULL)
        place = listener, asyncio.get_running_loop().create_future()
        self._waiting.append(place)
        self._recheck_soon()
        try:
            await asyncio.wait_for(place[1], QUEUE_SECONDS)
        except TimeoutError:
            raise RequestError("overloaded", FULL) from None
        finally:
            if place in self._waiting:
                self._waiting.remove(place)

    def leave(self, listener: Listener) -> None:
        if self._admitted.pop(listener, None) and self._waiting:
            self._admit_waiting()

    def _cost(self, spec: AudioSpec) -> _Cost:
        kind = spec.format, spec.sample_rate, spec.speed != 1, spec.volume > 1
        return self._costs.setdefault(kind, _Cost())

    def _load(self) -> float:
        return sum(cost.share for each, cost in self._admitted.items() if each.is_listening)

    def _fits(self, listener: Listener, load: float) -> bool:
        return load == 0 or load + self._cost(listener.spec).share <= MAX_LOAD

    def _admit_waiting(self) -> None:
        load = self._load()
        while self._waiting and self._fits(self._waiting[0][0], load):
            listener, admitted = self._waiting.popleft()
            if not admitted.cancelled():
                self._admitted[listener] = cost = self._cost(listener.spec)
                load += cost.share
                admitted.set_result(None)
        self._recheck_soon()

    def _recheck_soon(self) -> None:
        """Look for room again soon, because it also appears when a cost falls or a socket idles."""
        if self._recheck:
            self._recheck.cancel()
        loop = asyncio.get_running_loop()
        waits = bool(self._waiting)
        self._recheck = loop.call_later(_RECHECK_SECONDS, self._admit_waiting) if waits else None
