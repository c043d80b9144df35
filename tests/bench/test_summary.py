import pytest

from motet.bench.kinds import Kind
from motet.bench.levels import Level
from motet.bench.listener import Outcome
from motet.bench.report import Result
from motet.bench.summary import capacity, summarize


def served(due, wait=0.02, **changes):
    fields = {"first_audio": wait, "ended": 0.4, "audio_seconds": 4.0, "audio_in_window": 4.0}
    return Outcome(due, **(fields | changes))


def level_of(rate, waits, *others, clone=None):
    outcomes = [served(10 * n / len(waits), wait) for n, wait in enumerate(waits)]
    return summarize(Level(rate, 0, 0, 10, Kind(clone=clone)), 0, [*outcomes, *others])


def test_the_warm_up_counts_only_through_the_audio_that_it_sends_into_the_window():
    warm = served(100.5, wait=9.0, longest_gap=1.0, audio_in_window=1.0)
    outcomes = [served(101 + n / 101, wait=n / 1000) for n in range(101)]
    summary = summarize(Level(50, 0, warmup=1, window=2), 100, [warm, *outcomes])
    spread = summary.first_audio_ms
    assert (summary.requests, summary.underruns, summary.warmup_underruns) == (101, 0, 1)
    assert (spread.p50, spread.p95, spread.p99, spread.max) == (50, 95, 99, 100)
    assert summary.audio_seconds_per_second == (101 * 4 + 1) / 2
    assert summary.real_time_factor == pytest.approx(0.1)
    assert [second.requests for second in summary.seconds] == [101, 0]


def test_refusals_stand_apart_from_failures_and_say_how_soon_they_came():
    refused, broken = Outcome(3.5, ended=0.003, failure="503"), Outcome(1, failure="broken")
    summary = level_of(1, [0.02] * 4, refused, broken)
    assert (summary.completed, summary.refused, summary.failures) == (4, 1, {"broken": 1})
    assert summary.refused_after_ms.max == 3
    assert summary.seconds[3].refused == 1


def test_several_seeds_give_medians_and_a_fault_in_any_of_them_fails_the_load():
    gap, broken = served(1, 0.01, longest_gap=0.005), Outcome(1, failure="broken")
    runs = [level_of(1, [0.01] * 3, gap), level_of(1, [0.09] * 9), level_of(1, [0.02] * 2, broken)]
    (summary,) = Result.median([Result("r1", [run]) for run in runs]).summaries
    assert (summary.first_audio_ms.p95, summary.audio_seconds_per_second) == (20, 1.6)
    assert (summary.requests, summary.underruns, summary.failures) == (16, 1, {"broken": 1})
    assert (summary.longest_gap_ms, summary.passed) == (5, False)


@pytest.mark.parametrize(
    "higher",
    [
        level_of(20, [0.15] * 20),
        level_of(20, [0.02] * 20, served(1, longest_gap=1e-4)),
        level_of(20, [0.02] * 20, Outcome(1, failure="503")),
        level_of(20, [0.02] * 20, Outcome(1, failure="500")),
        level_of(20, [0.005 * n for n in range(20)]),
        level_of(20, [0.02] * 20, clone="cached"),
    ],
    ids=["slow", "underrun", "refusal", "failure", "growing queue", "cloning"],
)
def test_capacity_is_the_highest_rate_with_nothing_wrong(higher):
    assert capacity([level_of(5, [0.02] * 9), level_of(10, [0.09] * 9), higher], 100) == 10
    assert capacity([higher], 100) is None
