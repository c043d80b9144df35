"""How long work takes on this machine: measured at warm-up, and corrected as it is done."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Self

from motet.engine.core.policy import Policy


@dataclass
class LinearCost:
    """The seconds that a batch takes, as a line through its number of items."""

    fixed: float
    each: float
    drift: float = 1.0
    """How much slower the work is now than at warm-up, from long contexts or a busy machine."""

    @classmethod
    def through(cls, one: float, many: float, count: int) -> Self:
        """Fit the line to the seconds that one item took, and that `count` items took."""
        each = max((many - one) / max(count - 1, 1), one / 1000)
        return cls(one - each, each)

    def __call__(self, count: float) -> float:
        return (self.fixed + self.each * count) * self.drift

    def observe(self, count: int, seconds: float) -> None:
        """Move the drift a twentieth of the way to a measurement, and distrust long stalls."""
        self.drift *= 1 + 0.05 * (min(seconds / self(count), 2) - 1)

    def within(self, seconds: float) -> int:
        """Count the items that fit in this time, but no fewer than are worth the fixed cost."""
        return int(max(seconds / self.drift - self.fixed, self.fixed, self.each) / self.each)


@dataclass(frozen=True)
class HostCosts:
    """The seconds that the host needs to get a step onto a device that runs beside it."""

    launch: float = 0.0
    row: float = 0.0
    """Added for each row."""
    join: float = 0.0
    """Added for each stream that joins in the step."""

    def lead(self, rows: int, joining: int, policy: Policy) -> float:
        """Say how long before the running step ends the host must start on the next one."""
        return (
            self.launch * policy.launch_margin
            + self.row * policy.row_margin * rows
            + self.join * policy.join_margin * joining
        )


@dataclass
class Costs:
    """The costs of one checkpoint."""

    step: LinearCost
    """By rows."""
    codec: LinearCost
    """By frames."""
    buckets: list[tuple[int, float]] = field(default_factory=list)
    """Rows and seconds of each size, in rising order, where steps are padded to a few sizes."""
    parallel: bool = False
    """Whether the codec runs on a core of its own, and so takes no time from the step."""
    host: HostCosts = HostCosts()

    def observe_codec(self, frames: int, seconds: float) -> None:
        """Learn from a codec call. One that shares the device mostly waits, which says little."""
        if self.parallel:
            self.codec.observe(frames, seconds)
        else:
            self.codec.drift = self.step.drift

    def best_rows(self, rows: int) -> int:
        """Return `rows`, or the size of the bucket below if that makes more rows a second."""
        index = bisect_left(self.buckets, (rows,))
        if not 0 < index < len(self.buckets):
            return rows
        (fewer, shorter), (_, seconds) = self.buckets[index - 1 : index + 1]
        return fewer if fewer / shorter > rows / seconds else rows

    def round(self, streams: float, extra_rows: float = 0.0) -> float:
        """Give the seconds in which each of these streams gets one frame made and decoded.

        `extra_rows` ride in the same step, and bring no frame.
        """
        step = self.step(streams + extra_rows)
        if self.parallel:  # a codec that falls behind takes larger calls, so its fixed cost fades
            return max(step, self.codec(streams) - self.codec(0))
        return step + self.codec(streams)


class DeviceCosts:
    """The costs of every checkpoint. They take turns on the device, so their times add up."""

    def __init__(self, checkpoints: Sequence[Costs], frame_seconds: Sequence[float]) -> None:
        self.of = list(checkpoints)
        self.frame_seconds = list(frame_seconds)
        self._streams: dict[int, int] = {}  # of each checkpoint that has a stream with a slot

    @property
    def is_shared(self) -> bool:
        """Whether more than one checkpoint has streams now."""
        return len(self._streams) > 1

    def count_streams(self, checkpoint: int, change: int) -> None:
        """Note that streams of this checkpoint have got a slot, or have given one up."""
        if count := self._streams.pop(checkpoint, 0) + change:
            self._streams[checkpoint] = count

    def round(self) -> float:
        """Give the seconds in which every stream gets one frame made and decoded."""
        seconds = 0.0
        for checkpoint, count in self._streams.items():
            seconds += self.of[checkpoint].round(count)
        return seconds

    def prebuffer(self, policy: Policy) -> float:
        """Give the seconds of audio that last while a frame waits its turn, is made and decoded."""
        seconds = 0.0
        for checkpoint, count in self._streams.items():
            costs = self.of[checkpoint]
            seconds += costs.step(count) + costs.codec(count)
            if count > 1:  # `codec_share` limits a call while someone has only a frame in hand.
                longest = policy.codec_share * self.frame_seconds[checkpoint]
                seconds += min(costs.codec.each * policy.neighbour_frames, longest)
        return min(policy.prebuffer_rounds * seconds, policy.max_prebuffer_seconds)

    def is_too_slow(self, checkpoint: int) -> bool:
        """Whether this machine cannot feed even one of the checkpoint's listeners."""
        return self.of[checkpoint].round(1) >= self.frame_seconds[checkpoint]
