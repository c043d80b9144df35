"""Each family's standard workload and loads. The rates are chosen for an H100."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self

from motet.bench.levels import Chain, Level, parse_levels
from motet.bench.summary import Summary
from motet.bench.texts import DURATION
from motet.bench.workload import Workload


@dataclass(frozen=True, slots=True)
class Suite:
    workload: Workload
    limit_ms: float
    full: str
    """About five minutes of load."""
    quick: str


# Real voices open with a silent frame that a listener never gets; random weights are loud at once.
_QWEN_WORKLOAD = Workload(
    {"language": "english", "non_streaming_mode": False}, frame_rate=12.5, discard=0.08
)
_QWEN = Suite(
    _QWEN_WORKLOAD,
    limit_ms=100,
    full="c1:1:10,c16:1:5,c64:2:10,c512:5:15,"
    "r1:1:60,r10:2:30,r20:2:20,r50:2:10,r100:2:15,r200:3:10,r300:3:10,r400:3:10,r500:3:10",
    quick="r1:0:30,r10:0.5:8,r20:0.5:6,r100:2.5:4,r300:2:3,c1:3:2.5,c64:1.5:4,c512:3:4",
)
_QWEN_BASE = Suite(
    _QWEN_WORKLOAD,
    limit_ms=100,
    full="c1@cached:1:10,c64@cached:2:10,c1@fresh:1:10,c64@fresh:3:10,"
    "r10@cached:2:30,r50@cached:2:15,r100@cached:2:15,r10@fresh:2:30,r20@fresh:2:15",
    quick="c1@cached:0.5:3,c64@cached:2:5,c1@fresh:0.5:3,c64@fresh:3:5,"
    "r10@cached:1:10,r10@fresh:1:10",
)

SUITES = {
    "qwen-1.7b": _QWEN,
    "qwen-0.6b": _QWEN,
    "qwen-1.7b-base": _QWEN_BASE,
    "qwen-0.6b-base": _QWEN_BASE,
    "higgs": Suite(
        Workload(frame_rate=25, extra_steps=7),
        limit_ms=200,
        full="c1:1:12,c16:2:6,c64:2:10,c512:6:15,c64@cached:2:8,c64@fresh:3:8,"
        "r1:1:30,r10:2:20,r20:2:15,r50:3:10,r100:3:10,r150:3:10,r200:4:10,r250:4:10,"
        "r10@cached:2:10,r10@fresh:2:10",
        quick="c1:0.5:2.5,r10:0.5:3,c64:1.5:3,c512:4:4,c1@cached:0.5:1,c1@fresh:0.3:1",
    ),
    "moss": Suite(
        Workload(frame_rate=12.5, extra_steps=32),
        limit_ms=500,
        full="c1:1:12,c16:2:8,c64:3:10,c512:8:16,c64@cached:3:8,c64@fresh:3:8,"
        "r1:1:30,r10:2:20,r20:2:15,r50:3:10,r75:3:10,r100:4:10,r125:4:10,"
        "r10@cached:2:10,r10@fresh:2:10",
        quick="c1:0.5:3,r10:0.5:3,c16:1:3,c512:6:6,c1@cached:0.7:1,c1@fresh:0.3:1",
    ),
}


@dataclass(frozen=True, slots=True)
class Schedule:
    """The levels of one run, some of which depend on how the earlier ones went."""

    chains: Sequence[Chain]
    stops_climbing: bool
    """Leave out rates above one at which the queue already grew or overflowed."""
    overload_seconds: float

    @classmethod
    def choose(cls, suite: Suite, quick: bool, levels: str | None, overload: bool | None) -> Self:
        chains = parse_levels(levels or (suite.quick if quick else suite.full))
        overloads = levels is None if overload is None else overload
        return cls(chains, levels is None, (5 if quick else 12) if overloads else 0)

    def follow(self, so_far: Sequence[Summary]) -> Iterator[Chain]:
        """`so_far` must have each chain's results before the next is asked for."""
        for chain in self.chains:
            if not (self.stops_climbing and any(_rules_out(each, chain[0]) for each in so_far)):
                yield chain
        best = max(so_far, key=lambda each: each.audio_seconds_per_second)
        if self.overload_seconds and best.audio_seconds_per_second:
            # The highest throughput is never below capacity, so this is at least three times that.
            peak = best.audio_seconds_per_second / DURATION.mean
            flood = Level(float(f"{3 * peak:.3g}"), 0, 0, self.overload_seconds, best.level.clone)
            yield flood, replace(flood, rate=min(10, flood.rate / 6), window=flood.window + 3)


def _rules_out(done: Summary, level: Level) -> bool:
    saturated = done.queue_grew or done.refused > 0
    return saturated and done.level.clone == level.clone and 0 < done.level.rate < level.rate
