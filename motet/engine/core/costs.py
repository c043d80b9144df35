"""How long work takes on this machine: measured at warm-up, and corrected as it is done."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Self

MAX_PREBUFFER_SECONDS = 0.8


@dataclass
class LinearCost:
    """Seconds for a batch of so many items."""

    fixed: float
    each: float
    drift: float = 1.0
    """How much slower than at warm-up it now is: long contexts, or a busy machine."""

    @classmethod
    def through(cls, one: float, many: float, count: int) -> Self:
        """From the seconds that one item took, and that `count` items took."""
        each = max((many - one) / max(count - 1, 1), one / 1000)
        return cls(one - each, each)

    def __call__(self, count: float) -> float:
        return (self.fixed + self.each * count) * self.drift

    def observe(self, count: int, seconds: float) -> None:
        self.drift *= 1 + 0.05 * (min(seconds / self(count), 2) - 1)

    def within(self, seconds: float) -> int:
        """How many items take so long, but no fewer than are worth the fixed cost."""
        return int(max(seconds / self.drift - self.fixed, self.fixed, self.each) / self.each)


@dataclass
class Costs:
    step: LinearCost
    codec: LinearCost
    buckets: list[tuple[int, float]] = field(default_factory=list)
    """Rows and seconds, in order, where a step is padded to one of a few sizes."""
    parallel: bool = False
    """The codec takes no time from the step."""

    def observe_codec(self, frames: int, seconds: float) -> None:
        """Where it takes turns with the step, a call's time is mostly waiting and says little."""
        if self.parallel:
            self.codec.observe(frames, seconds)
        else:
            self.codec.drift = self.step.drift

    def best_rows(self, rows: int) -> int:
        """`rows`, or the bucket below if that makes more of them a second."""
        index = bisect_left(self.buckets, (rows,))
        if not 0 < index < len(self.buckets):
            return rows
        (fewer, shorter), (_, seconds) = self.buckets[index - 1 : index + 1]
        return fewer if fewer / shorter > rows / seconds else rows

    def round(self, streams: float) -> float:
        """Seconds between one frame and the next, for each of so many streams."""
        if self.parallel:  # a codec that falls behind takes larger calls, so its fixed cost fades
            return max(self.step(streams), self.codec(streams) - self.codec(0))
        return self.step(streams) + self.codec(streams)

    def prebuffer(self, streams: int) -> float:
        """Audio that keeps a listener going while a frame waits its turn, is made and decoded."""
        return min(3 * (self.step(streams) + self.codec(streams)), MAX_PREBUFFER_SECONDS)
