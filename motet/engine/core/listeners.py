"""Keeps the listeners who have been admitted, and the share of real time that they need.

A listener outlives a stream. Speech comes to them segment by segment, and between two segments
they may have nothing running. If admission counted only streams, it would give their place away,
and the device would be overbooked when they came back.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

from motet.engine.core.costs import DeviceCosts
from motet.engine.core.policy import Policy
from motet.engine.core.stream import GENERATING, Status, Stream


class Demand(NamedTuple):
    """What some listeners need from one checkpoint."""

    speed: float
    """The seconds of audio that they use up in a second."""
    extra_rows: float
    """The rows that the prompts and opening steps of later segments add to each round."""
    listeners: int = 1


@dataclass(eq=False, slots=True)
class Listener:
    utterance: int | None
    demand: Demand
    checkpoints: tuple[int, ...]
    """The checkpoints that speak to them. A dialogue may use just one for a long time, so each
    counts the listener in full."""
    expects_more: bool
    """Whether another job may come for them."""
    streams: list[Stream] = field(default_factory=list)
    """Their streams in the engine, waiting ones too, in the order in which they are heard."""
    plays_until: float = -math.inf
    """When the audio of their ended streams runs out."""
    forget_at: float = math.inf
    """When their place is given up, if no stream comes before that."""

    @property
    def has_slot(self) -> bool:
        return any(stream.status is not Status.WAITING for stream in self.streams)

    def buffer(self, now: float) -> float:
        """Give the seconds of audio that they can hear before they need another frame."""
        if not self.streams:
            return self.plays_until - now
        first = self.streams[0]
        return (first.deadline(first.frames) or now) - now

    def line_up(self, soonest: float) -> None:
        """Start each stream at the end of what the one before it has made so far.

        The front end can only guess when a later segment starts. With too early a guess, it would
        compete with the segment that is being heard. For the same reason, it does not start before
        `soonest` while the earlier one is still being generated.
        """
        for earlier, later in pairwise(self.streams):
            if (end := earlier.deadline(earlier.frames)) is not None:
                later.starts_at = max(end, soonest) if earlier.status in GENERATING else end


class Listeners:
    def __init__(self, costs: DeviceCosts, policy: Policy) -> None:
        self._costs = costs
        self._policy = policy
        self._by_stream: dict[Stream, Listener] = {}
        self._by_utterance: dict[int | None, Listener] = {}
        """This holds only the listeners who have, or may have, more than one job."""
        self._count = 0
        self._demands: dict[int, Demand] = {}
        """The sum over the listeners of each checkpoint that has any."""

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, stream: Stream) -> Listener:
        return self._by_stream[stream]

    def knows(self, stream: Stream) -> bool:
        """Whether this stream is a later segment for someone who has been admitted."""
        return stream.job.utterance in self._by_utterance

    def has_time_for(self, stream: Stream) -> bool:
        """Whether the device can keep this stream's listener fed, beside all the others."""
        if not self._count or self.knows(stream):
            return True
        demands = self._demands_with(self._listener_of(stream), 1)
        if self._share(demands) <= self._policy.listener_share:
            return True
        # A machine that cannot feed even one of these listeners has nobody to protect.
        return all(map(self._costs.is_too_slow, self._demands))

    def unpromised_share(self) -> float:
        """Give the share of real time that could still be promised."""
        return self._policy.listener_share - self._share(self._demands) if self._count else 1.0

    def add(self, stream: Stream) -> None:
        """Count a stream's listener as admitted, unless they are already."""
        job = stream.job
        expects_more = job.utterance is not None and not job.last
        listener = self._by_utterance.get(job.utterance)
        if listener is None:
            listener = self._listener_of(stream)
            self._count += 1
            self._demands = self._demands_with(listener, 1)
            if expects_more:
                self._by_utterance[job.utterance] = listener
        listener.expects_more &= expects_more
        listener.streams.append(stream)
        listener.forget_at = math.inf
        self._by_stream[stream] = listener

    def remove(self, stream: Stream, now: float) -> None:
        """Take away a stream that has ended. Its listener stays if another job may come."""
        if (listener := self._by_stream.pop(stream, None)) is None:
            return
        listener.line_up(soonest=-math.inf)
        listener.streams.remove(stream)
        listener.plays_until = max(listener.plays_until, stream.deadline(stream.frames) or now)
        if listener.streams:
            return
        if listener.expects_more:
            silent_at = max(listener.plays_until, now) + self._policy.silence_seconds
            listener.forget_at = min(silent_at, now + self._policy.absence_seconds)
        else:
            self._forget(listener)

    def release(self, utterance: int) -> None:
        """Expect no more jobs for this utterance."""
        if listener := self._by_utterance.get(utterance):
            listener.expects_more = False
            if not listener.streams:
                self._forget(listener)

    def update(self, now: float) -> None:
        """Line up each listener's streams, and forget those who have been silent for too long."""
        for listener in list(self._by_utterance.values()):
            if len(listener.streams) > 1:
                listener.line_up(soonest=now + 2 * self._policy.urgent_seconds)
            elif listener.forget_at < now:
                self._forget(listener)

    def reserved_slots(self, now: float) -> int:
        """Count the listeners who have no slot now, and will soon need one for their next segment.

        Those with a long buffer need no reservation, because they have the time to wait for one.
        """
        soon = now + self._policy.relaxed_seconds
        return sum(
            not listener.streams and listener.plays_until < soon
            for listener in self._by_utterance.values()
        )

    def second_slots(self, now: float) -> int:
        """Count the listeners whose next segment will need a slot beside their present one."""
        return sum(
            listener.expects_more
            and len(listener.streams) == 1
            and self.must_overlap(listener.streams[0], listener.buffer(now))
            for listener in self._by_utterance.values()
        )

    def must_overlap(self, stream: Stream, buffer: float) -> bool:
        """Whether a segment that started only after this one ended might open too late."""
        opening = stream.spec.opening_seconds
        return not stream.job.last and opening > max(buffer, self._policy.long_opening_seconds)

    def _listener_of(self, stream: Stream) -> Listener:
        job = stream.job
        demand = Demand(job.speed, self._extra_rows_of(stream))
        checkpoints = (job.checkpoint, *job.other_checkpoints)
        return Listener(job.utterance, demand, checkpoints, job.utterance is not None)

    def _demands_with(self, listener: Listener, sign: int) -> dict[int, Demand]:
        """Give the sums with this listener added to them, or for a `sign` of -1 taken away."""
        demands, own = dict(self._demands), listener.demand
        for checkpoint in listener.checkpoints:
            speed, rows, count = demands.pop(checkpoint, (0.0, 0.0, 0))
            if count := count + sign:
                speed, rows = speed + sign * own.speed, rows + sign * own.extra_rows
                demands[checkpoint] = Demand(speed, rows, count)
        return demands

    def _share(self, demands: Mapping[int, Demand]) -> float:
        """Add up the shares of real time. Each checkpoint in use pays its own fixed costs."""
        costs, share = self._costs, 0.0
        for checkpoint, (speed, extra_rows, _) in demands.items():
            share += costs.of[checkpoint].round(speed, extra_rows) / costs.frame_seconds[checkpoint]
        return share

    def _extra_rows_of(self, stream: Stream) -> float:
        """Estimate the rows that later segments' prompts and opening steps add to each round.

        The first segment's are not counted, because they run before playback starts.
        """
        if stream.job.last:
            return 0.0
        rows = stream.prompt_length + stream.spec.opening_steps
        frames = self._policy.segment_seconds / stream.spec.frame_seconds
        return stream.job.speed * rows / frames

    def _forget(self, listener: Listener) -> None:
        if self._by_utterance.get(listener.utterance) is listener:
            del self._by_utterance[listener.utterance]
        self._count -= 1
        self._demands = self._demands_with(listener, -1)
