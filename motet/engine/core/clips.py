"""The queue of clips that wait to be encoded, and the cache of results that front ends share."""

import logging
import math
from collections import OrderedDict
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, field

from motet.engine.core.clip_runner import ClipRunner
from motet.engine.core.policy import Policy
from motet.engine.messages import Encode, Encoded, Event, Failed
from motet.errors import FULL
from motet.models.prompt import EncodedClip, Samples

logger = logging.getLogger(__name__)

CACHED_CLIPS = 4096
"""The encoding of the longest clip takes about 50 kB."""


@dataclass
class _Request:
    """One clip to encode, and the ids of all who have asked for it."""

    key: Hashable
    checkpoint: int
    samples: Samples
    arrived: float
    ids: list[int] = field(default_factory=list)


class ClipQueue:
    """Clips wait here in order. Each is encoded once, however many front ends ask for it.

    `runners` has the encoder of each checkpoint that clones.
    """

    def __init__(
        self,
        runners: Mapping[int, ClipRunner],
        max_queue: int | None,
        policy: Policy,
        clock: Callable[[], float],
        capacity: int = CACHED_CLIPS,
    ) -> None:
        self.runner = next(iter(runners.values()))
        """The runner of the latest clip."""
        self._runners = runners
        self._max_queue = max_queue
        self._policy = policy
        self._clock = clock
        self._capacity = capacity
        self._cache: OrderedDict[Hashable, EncodedClip] = OrderedDict()
        self._waiting: OrderedDict[Hashable, _Request] = OrderedDict()
        self._running: OrderedDict[Hashable, _Request] = OrderedDict()
        self._by_id: dict[int, _Request] = {}
        self._events: list[Event] = []
        self._started = -math.inf
        self._last_seconds = 0.0

    @property
    def waiting(self) -> int:
        return len(self._waiting)

    @property
    def busy(self) -> bool:
        return bool(self._running or self._waiting)

    @property
    def seconds_in_flight(self) -> float:
        return self._clock() - self._started if self._running else 0.0

    def submit(self, command: Encode) -> None:
        key = command.checkpoint, command.key
        if clip := self._cache.get(key):
            self._cache.move_to_end(key)
            self._events.append(Encoded(command.id, clip, cached=True))
            return
        if key in self._running:
            request = self._running[key]
        else:
            new = _Request(key, command.checkpoint, command.samples, self._clock())
            request = self._waiting.setdefault(key, new)
        request.ids.append(command.id)
        self._by_id[command.id] = request

    def cancel(self, id: int) -> None:
        if request := self._by_id.pop(id, None):
            request.ids.remove(id)
            if not request.ids:
                self._waiting.pop(request.key, None)

    def advance(self, device_share: Callable[[], float]) -> list[Event]:
        """Collect a finished clip, start the next, and return the events since the last call.

        Clips are spaced out so that they take at most `device_share` of the GPU's time.
        """
        now = self._clock()
        if self._running and self.runner.done():
            self._collect(self._running.popitem(last=False)[1])
        can_start = self._waiting and self._has_room_for(next(iter(self._waiting.values())))
        if can_start and now >= self._started + self._last_seconds / device_share():
            self._launch(self._waiting.popitem(last=False)[1], now)
        if self._waiting and self._max_queue is not None:
            self._refuse(now, self._max_queue)
        events, self._events = self._events, []
        return events

    def _has_room_for(self, request: _Request) -> bool:
        """A second graph may queue behind the first, or the encoder would idle between clips."""
        if len(self._running) == 1:
            return self._last_seconds > 0 and self._runners[request.checkpoint] is self.runner
        return not self._running

    def _launch(self, request: _Request, now: float) -> None:
        self.runner = self._runners[request.checkpoint]
        try:
            self._last_seconds = self.runner.launch(request.samples)
        except Exception as error:
            self._report_failure(request, error)
        else:
            self._running[request.key], self._started = request, now

    def _collect(self, request: _Request) -> None:
        try:
            clip = self._cache[request.key] = self.runner.result()
        except Exception as error:  # above all, a lack of memory: it must cost no other request
            self._report_failure(request, error)
            return
        if len(self._cache) > self._capacity:
            self._cache.popitem(last=False)
        for place, id in enumerate(request.ids):
            del self._by_id[id]
            self._events.append(Encoded(id, clip, cached=place > 0))

    def _refuse(self, now: float, max_queue: int) -> None:
        """Refuse the clips that have waited too long, or for which the queue has no place."""
        while len(self._waiting) > max_queue:
            self._fail(self._waiting.popitem()[1], "overloaded", FULL)
        overdue = now - self._policy.queue_seconds
        while self._waiting and next(iter(self._waiting.values())).arrived < overdue:
            self._fail(self._waiting.popitem(last=False)[1], "overloaded", FULL)

    def _report_failure(self, request: _Request, error: Exception) -> None:
        logger.error("A clip could not be encoded", exc_info=error)
        message = f"The clip could not be encoded ({type(error).__name__})."
        self._fail(request, "generation_failed", message)

    def _fail(self, request: _Request, code: str, message: str) -> None:
        for id in request.ids:
            del self._by_id[id]
            self._events.append(Failed(id, code, message))
