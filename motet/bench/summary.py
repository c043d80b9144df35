"""Turns the outcomes of a level into its figures."""

import math
import statistics
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import astuple, dataclass, replace

import numpy as np

from motet.bench.levels import Level
from motet.bench.listener import REFUSED, Outcome
from motet.bench.usage import Usage


@dataclass(frozen=True, slots=True)
class Spread:
    """Percentiles, in milliseconds."""

    p50: float
    p95: float
    p99: float
    max: float

    @classmethod
    def of(cls, seconds: Iterable[float | None]) -> "Spread | None":
        known = [1000 * value for value in seconds if value is not None]
        return cls(*np.percentile(known, [50, 95, 99, 100]).round(2).tolist()) if known else None

    @classmethod
    def median(cls, spreads: Iterable["Spread | None"]) -> "Spread | None":
        known = [astuple(spread) for spread in spreads if spread]
        return cls(*np.median(known, axis=0).round(2).tolist()) if known else None


@dataclass(frozen=True, slots=True)
class Second:
    """The requests that were due in one second of a window."""

    requests: int
    refused: int
    underruns: int
    first_audio_p95_ms: float | None


@dataclass(frozen=True, slots=True)
class Summary:
    """A level's figures. All but the throughput are of the requests that were due in its window."""

    name: str
    level: Level
    requests: int
    completed: int
    cut: int
    """How many were still running when the load ended. Each is judged on what had come by then."""
    unanswered: int
    """How many listeners were cut before any audio. Their wait counts as their first audio."""
    refused: int
    """How many got a 503, or on a socket the error `overloaded`."""
    refused_after_ms: Spread | None
    failures: dict[str, int]
    """Every other failure, counted by kind."""
    failure_details: dict[str, str]
    """An example of each kind."""
    first_audio_ms: Spread | None
    first_byte_ms: Spread | None
    underruns: int
    """How many streams had a gap, however short."""
    warmup_underruns: int
    """The same for the requests that were due in the warm-up."""
    longest_gap_ms: float
    """The longest gap of all, the warm-up's included."""
    first_gap_at_ms: Spread | None
    """How far into its audio a stream with an underrun had the first one."""
    real_time_factor: float | None
    mean_audio_seconds: float | None
    forced_length_ratio: float | None
    """The audio that came, divided by the forced length. A guard's stop would lower it."""
    audio_seconds_per_second: float
    """All the audio that came inside the window counts, whenever it was asked for."""
    queue_grew: bool
    client_lag_ms: Spread | None
    """The time from due to sent. This is the client's own delay, and every time above includes
    it."""
    usage: Usage | None
    """The cost of the whole mix that the level was part of."""
    seconds: list[Second]

    @property
    def passed(self) -> bool | None:
        """Whether the level passed. It is None if no file was finished in time to be judged."""
        if self.underruns or self.queue_grew:
            return False
        if self.completed + self.cut - self.unanswered < self.requests:
            return False
        if self.level.kind.has_listener:
            return self.requests > 0
        return True if self.completed or self.audio_seconds_per_second else None


def summarize(
    level: Level, start: float, outcomes: Sequence[Outcome], usage: Usage | None = None
) -> Summary:
    opens = start + level.warmup
    measured = sorted((each for each in outcomes if each.due >= opens), key=lambda each: each.due)
    completed = [each for each in measured if each.failure is None and not each.cut]
    cut = [each for each in measured if each.failure is None and each.cut]
    unanswered = [each for each in cut if each.first_audio is None and level.kind.has_listener]
    refused = [each for each in measured if each.failure == REFUSED]
    failed = [each for each in measured if each.failure not in (None, REFUSED)]
    audio = sum(each.audio_seconds for each in completed)
    forced = sum(each.forced_seconds or 0 for each in completed)
    by_second: list[list[Outcome]] = [[] for _ in range(math.ceil(level.window))]
    for each in measured:
        by_second[min(int(each.due - opens), len(by_second) - 1)].append(each)
    return Summary(
        name=level.name,
        level=level,
        requests=len(measured),
        completed=len(completed),
        cut=len(cut),
        unanswered=len(unanswered),
        refused=len(refused),
        refused_after_ms=Spread.of(each.ended for each in refused),
        failures=dict(Counter(str(each.failure) for each in failed)),
        failure_details={str(each.failure): each.detail for each in failed},
        first_audio_ms=Spread.of(
            [*(each.first_audio for each in measured), *(each.ended for each in unanswered)]
        ),
        first_byte_ms=Spread.of(each.first_byte for each in measured),
        underruns=_underruns(measured),
        warmup_underruns=_underruns(outcomes) - _underruns(measured),
        longest_gap_ms=round(1000 * max((each.longest_gap for each in outcomes), default=0), 2),
        first_gap_at_ms=Spread.of(each.first_gap_at for each in outcomes),
        real_time_factor=sum(each.ended for each in completed) / audio if audio else None,
        mean_audio_seconds=audio / len(completed) if audio else None,
        forced_length_ratio=audio / forced if forced else None,
        audio_seconds_per_second=sum(each.audio_in_window for each in outcomes) / level.window,
        queue_grew=_queue_grew(completed),
        client_lag_ms=Spread.of(each.sent for each in measured),
        usage=usage,
        seconds=[_second(each) for each in by_second],
    )


def combine(runs: Sequence[Summary], typical: Summary) -> Summary:
    """Merge the runs of one level. Times and rates become medians, but no fault is lost.

    The cores, each second's figures and the other details are those of the `typical` run.
    """
    factors = [each.real_time_factor for each in runs if each.real_time_factor]
    worst_gap = max(runs, key=lambda each: each.longest_gap_ms)
    return replace(
        typical,
        requests=sum(each.requests for each in runs),
        completed=sum(each.completed for each in runs),
        cut=sum(each.cut for each in runs),
        unanswered=sum(each.unanswered for each in runs),
        refused=sum(each.refused for each in runs),
        refused_after_ms=Spread.median(each.refused_after_ms for each in runs),
        failures=dict(sum((Counter(each.failures) for each in runs), Counter())),
        failure_details=dict(item for each in runs for item in each.failure_details.items()),
        first_audio_ms=Spread.median(each.first_audio_ms for each in runs),
        first_byte_ms=Spread.median(each.first_byte_ms for each in runs),
        underruns=sum(each.underruns for each in runs),
        warmup_underruns=sum(each.warmup_underruns for each in runs),
        longest_gap_ms=worst_gap.longest_gap_ms,
        first_gap_at_ms=worst_gap.first_gap_at_ms,
        real_time_factor=statistics.median(factors) if factors else None,
        audio_seconds_per_second=statistics.median(each.audio_seconds_per_second for each in runs),
        queue_grew=any(each.queue_grew for each in runs),
    )


def capacity(summaries: Iterable[Summary], limit_ms: float) -> float | None:
    """Return the highest rate that passed with p95 first audio under the limit.

    Levels that clone, or that have no listener, are left out.
    """
    rates = [
        each.level.rate
        for each in summaries
        if each.level.rate and each.passed
        if each.level.kind.has_listener and not each.level.kind.clone
        if each.first_audio_ms and each.first_audio_ms.p95 < limit_ms
    ]
    return max(rates, default=None)


def _first_audio(outcomes: Sequence[Outcome]) -> Spread | None:
    return Spread.of(each.first_audio for each in outcomes)


def _underruns(outcomes: Sequence[Outcome]) -> int:
    return sum(each.longest_gap > 0 for each in outcomes)


def _second(outcomes: Sequence[Outcome]) -> Second:
    spread = _first_audio(outcomes)
    refused = sum(each.failure == REFUSED for each in outcomes)
    return Second(len(outcomes), refused, _underruns(outcomes), spread.p95 if spread else None)


def _queue_grew(outcomes: Sequence[Outcome]) -> bool:
    """Whether the last quarter waited more than twice as long as the first, plus 20 ms."""
    quarter = len(outcomes) // 4
    early = _first_audio(outcomes[:quarter])
    late = _first_audio(outcomes[len(outcomes) - quarter :])
    return early is not None and late is not None and late.p50 > 2 * early.p50 + 20
