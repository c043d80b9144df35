import pytest

from motet.speech.clock import PlaybackClock


@pytest.mark.parametrize(
    ("script", "underran", "runs_dry_at"),
    [
        ([(5, 0.5), (5.4, 0.5), (5.9, 0.5)], False, 6.5),  # playback begins at the first audio
        ([(5, 0.5), (5.4, 0.5), (6.5, 0.5)], True, 7),
        ([(5, 0.5), (8, None), (9, 0.5)], False, 9.5),  # the client had sent no text
        ([(5, 0.5), (5.2, None), (9, 0.5)], True, 9.5),
    ],
)
def test_an_underrun_is_a_gap_that_the_server_caused(script, underran, runs_dry_at):
    clock = PlaybackClock()
    for now, seconds in script:
        clock.excuse_gap(now) if seconds is None else clock.advance(seconds, now)
    assert (clock.underran, clock.runs_dry_at) == (underran, runs_dry_at)


def test_audio_that_waits_behind_other_audio_is_due_later():
    clock = PlaybackClock()
    clock.start_at(20, now=10)
    clock.advance(1, now=11)
    assert clock.runs_dry_at == 21
    clock.start_at(12, now=12)
    assert (clock.runs_dry_at, clock.underran) == (13, False)
