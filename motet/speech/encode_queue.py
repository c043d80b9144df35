"""Runs a worker's encoding on its event loop, nearest playback deadline first.

Threads would not help, because they share one interpreter lock. More cores are used by more
worker processes.
"""

import asyncio
import heapq
import itertools
import time
from collections import deque
from collections.abc import Callable
from typing import Any, TypeAlias, TypeVar

T = TypeVar("T")
_Work: TypeAlias = tuple[Callable[[], Any], asyncio.Future[Any]]

URGENT_SECONDS = 0.2
"""A listener with less audio than this in hand goes before one who has none yet."""
SHORTEST_BURST_SECONDS, LONGEST_BURST_SECONDS = 0.001, 0.02
"""How long the queue runs before it lets the event loop read and send."""
IDLE_SECONDS = 0.5
"""After so long without work, earlier turns of the event loop say nothing about the next one."""


class EncodeQueue:
    """The engine runs far ahead of playback, so most of the waiting audio is not needed yet.

    In order of arrival, that audio would hold up a listener who is about to run dry.
    """

    def __init__(self) -> None:
        self._turn_seconds = self._measured_at = 0.0
        self._playing: list[tuple[float, int, _Work]] = []
        self._starting: deque[_Work] = deque()
        self._order = itertools.count()
        self._scheduled_at: float | None = None

    @property
    def turn_seconds(self) -> float:
        """How long one turn of the event loop has recently taken while there was work here."""
        return self._turn_seconds if time.monotonic() - self._measured_at < IDLE_SECONDS else 0.0

    def run(self, work: Callable[[], T], deadline: float | None) -> asyncio.Future[T]:
        """Queue a millisecond or two of work. With no deadline, playback has not begun."""
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        if deadline is None:
            self._starting.append((work, future))
        else:
            heapq.heappush(self._playing, (deadline, next(self._order), (work, future)))
        self._schedule()
        return future

    def _schedule(self) -> None:
        if self._scheduled_at is None:
            self._scheduled_at = time.monotonic()
            asyncio.get_running_loop().call_soon(self._burst)

    def _burst(self) -> None:
        """Run for twice as long as the rest of the loop took, so a flood cannot starve the work."""
        assert self._scheduled_at is not None
        scheduled_at, self._scheduled_at = self._scheduled_at, None
        now = time.monotonic()
        length = min(max(2 * (now - scheduled_at), SHORTEST_BURST_SECONDS), LONGEST_BURST_SECONDS)
        end = now + length
        while now < end and (chosen := self._choose(now)):
            work, future = chosen
            if not future.cancelled():
                try:
                    future.set_result(work())
                except Exception as error:  # it belongs to the request that queued the work
                    future.set_exception(error)
            now = time.monotonic()
        average = self._turn_seconds if scheduled_at - self._measured_at < IDLE_SECONDS else 0.0
        self._turn_seconds = average + 0.2 * (now - scheduled_at - average)
        self._measured_at = now
        if self._playing or self._starting:
            self._schedule()

    def _choose(self, now: float) -> _Work | None:
        is_urgent = self._playing and self._playing[0][0] < now + URGENT_SECONDS
        if self._starting and not is_urgent:
            return self._starting.popleft()
        return heapq.heappop(self._playing)[2] if self._playing else None
