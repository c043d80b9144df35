"""Turns the outcomes of a level into its figures."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from motet.bench.levels import Level
from motet.bench.listener import Outcome

REFUSED = "503"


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
    refused: int
    """Answered with 503."""
    refused_after_ms: Spread | None
    failures: dict[str, int]
    """Every other failure, counted by kind."""
    failure_details: dict[str, str]
    """An example of each kind."""
    first_audio_ms: Spread | None
    first_byte_ms: Spread | None
    underruns: int
    """Streams with a gap, however short."""
    longest_gap_ms: float
    real_time_factor: float | None
    mean_audio_seconds: float | None
    audio_seconds_per_second: float
    """Of all the audio that came inside the window, whenever it was asked for."""
    queue_grew: bool
    client_lag_ms: Spread | None
    """From due to sent. It is part of every time above, and is the load generator's own fault."""
    seconds: list[Second]

    @property
    def passed(self) -> bool:
        return 0 < self.completed == self.requests and not (self.underruns or self.queue_grew)


def summarize(level: Level, start: float, outcomes: Sequence[Outcome]) -> Summary:
    opens = start + level.warmup
    measured = sorted((each for each in outcomes if each.due >= opens), key=lambda each: each.due)
    completed = [each for each in measured if each.failure is None]
    refused = [each for each in measured if each.failure == REFUSED]
    failed = [each for each in measured if each.failure not in (None, REFUSED)]
    audio = sum(each.audio_seconds for each in completed)
    by_second: list[list[Outcome]] = [[] for _ in range(math.ceil(level.window))]
    for each in measured:
        by_second[int(each.due - opens)].append(each)
    return Summary(
        name=level.name,
        level=level,
        requests=len(measured),
        completed=len(completed),
        refused=len(refused),
        refused_after_ms=Spread.of(each.ended for each in refused),
        failures=dict(Counter(str(each.failure) for each in failed)),
        failure_details={str(each.failure): each.detail for each in failed},
        first_audio_ms=_first_audio(measured),
        first_byte_ms=Spread.of(each.first_byte for each in measured),
        underruns=_underruns(measured),
        longest_gap_ms=round(1000 * max((each.longest_gap for each in measured), default=0), 2),
        real_time_factor=sum(each.ended for each in completed) / audio if audio else None,
        mean_audio_seconds=audio / len(completed) if audio else None,
        audio_seconds_per_second=sum(each.audio_in_window for each in outcomes) / level.window,
        queue_grew=_queue_grew(completed),
        client_lag_ms=Spread.of(each.sent for each in measured),
        seconds=[_second(each) for each in by_second],
    )


def capacity(summaries: Iterable[Summary], limit_ms: float) -> float | None:
    """The highest rate that passed with p95 first audio under the limit. Cloning is left out."""
    rates = [
        each.level.rate
        for each in summaries
        if each.level.rate and not each.level.clone and each.passed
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
    """The last quarter waited over twice as long as the first, and 20 ms more."""
    quarter = len(outcomes) // 4
    early = _first_audio(outcomes[:quarter])
    late = _first_audio(outcomes[len(outcomes) - quarter :])
    return early is not None and late is not None and late.p50 > 2 * early.p50 + 20
