"""How long work takes on this machine: measured at warm-up, and corrected by every step."""

from bisect import bisect_left
from dataclasses import dataclass, field
from typing import Self


@dataclass(frozen=True)
class Line:
    fixed: float
    each: float

    @classmethod
    def through(cls, one: float, many: float, count: int) -> Self:
        """From the seconds that one item took, and that `count` items took."""
        each = max((many - one) / max(count - 1, 1), one / 1000)
        return cls(one - each, each)

    def __call__(self, count: float) -> float:
        return self.fixed + self.each * count

    def within(self, seconds: float) -> int:
        """How many items take so long, but no fewer than are worth the fixed cost."""
        return int(max(seconds - self.fixed, self.fixed, self.each) / self.each)


@dataclass
class Costs:
    step: Line
    codec: Line
    buckets: list[tuple[int, float]] = field(default_factory=list)
    """Rows and seconds, in order, where a step is padded to one of a few sizes."""
    parallel: bool = False
    """The codec takes no time from the step."""
    drift: float = 1.0
    """How much slower than at warm-up work now is: long contexts, or a busy machine."""

    def observe(self, rows: int, seconds: float) -> None:
        self.drift += 0.02 * (min(seconds / self.step(rows), 2 * self.drift) - self.drift)

    def rows_within(self, seconds: float) -> int:
        return self.step.within(seconds / self.drift)

    def best_rows(self, rows: int) -> int:
        """`rows`, or the bucket below if that makes more of them a second."""
        index = bisect_left(self.buckets, (rows,))
        if not 0 < index < len(self.buckets):
            return rows
        (fewer, shorter), (_, seconds) = self.buckets[index - 1 : index + 1]
        return fewer if fewer / shorter > rows / seconds else rows

    def frames_within(self, seconds: float) -> int:
        return self.codec.within(seconds / self.drift)

    def round(self, streams: float) -> float:
        """Seconds to make and decode one frame for each of so many streams."""
        times = self.step(streams), self.codec(streams)
        return (max(times) if self.parallel else sum(times)) * self.drift
