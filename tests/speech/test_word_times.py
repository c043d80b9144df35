"""Word times out of the output stage, on synthetic speech whose word edges are known."""

import asyncio
import random
from types import SimpleNamespace

import numpy as np
import pytest

from motet.speech.events import Silence, Words
from motet.speech.word_times import WordTimer
from motet.text.segment import Word
from tests.audio.synthetic import RATE, some_words, speak
from tests.speech.scripted import Heard, resolve_for, scripted, seconds, settle


def take(text):
    """Return the samples of a generation, as whole frames, and each word's span after trimming."""
    pcm, spans = speak(text.lower().split(), random.Random(0))
    samples = np.frombuffer(pcm, np.int16)
    return np.pad(samples, (0, -len(samples) % 1920)), np.array(spans) - 0.08


async def listen(service, text, **fields):
    utterance = service.speak(await resolve_for(service, word_timestamps=True, **fields), text)
    return Heard(utterance, service.output(utterance))


def words_in(heard):
    return [word for event in heard.events if isinstance(event, Words) for word in event.words]


def edges(words):
    return np.array([(word.start, word.end) for word in words])


@pytest.mark.parametrize("step", [0.7, 2, 8])
def test_words_that_are_taken_early_come_once_and_on_time(step):
    rng = random.Random(0)
    spoken = some_words(rng, 50)
    words = [Word(f"w{i}", 9 * i, 9 * i + 2, said, f"w{i}") for i, said in enumerate(spoken)]
    pcm, spans = speak(spoken, rng)
    cut = 2 * round(RATE * spans[20][0])
    timer, times, size = WordTimer(RATE, speed=2.0), [], 2 * int(step * RATE)
    for part, pause in ((pcm[:cut], 3.0), (pcm[cut:], 60.0)):
        timer.add(Silence(pause))
        for start in range(0, len(part), size):
            timer.add(part[start : start + size])
            times += timer.take_settled(words).words
    assert len(times) >= 45
    times += timer.take_rest(words, complete=True).words
    assert [(time.word, time.position) for time in times] == [(f"w{i}", 9 * i) for i in range(50)]
    expected = np.array(spans) / 2 + np.where(np.arange(50) < 20, 3.0, 63.0)[:, None]
    assert np.abs(edges(times) - expected).max() <= 0.03


@pytest.mark.parametrize("speed", [1, 0.5, 2])
async def test_times_follow_trimming_pauses_and_speed_and_keep_the_caller_s_spelling(speed):
    (first, first_spans), (second, second_spans) = take("sam sama sasa."), take("sma samam.")
    text = '<break time="1s"/>Sam <sub alias="sama">#1</sub> sasa. <break time="2s"/> Sma samam.'
    heard = await listen(scripted(first, second), text, speed=speed)
    await heard.task
    words = words_in(heard)
    assert [word.word for word in words] == ["Sam", "#1", "sasa.", "Sma", "samam."]
    assert all(text.startswith(word.written, word.position) for word in words)
    second_start = 3 + (len(first) / RATE - 0.08) / speed
    expected = np.vstack([1 + first_spans / speed, second_start + second_spans / speed])
    assert np.abs(edges(words) - expected).max() <= 0.045 / speed
    assert words[-1].end <= seconds(heard.pcm)


async def test_nothing_is_aligned_unless_it_is_asked_for(monkeypatch):
    monkeypatch.setattr("motet.speech.word_times.align", pytest.fail)
    service = scripted(take("sam sama " * 20)[0])
    utterance = service.speak(await resolve_for(service), "sam sama " * 20)
    heard = Heard(utterance, service.output(utterance))
    await heard.task
    assert seconds(heard.pcm) > 8 and not words_in(heard)


async def test_a_segment_that_is_cut_short_gets_times_for_the_words_that_it_reached():
    text = "sam sama sasa sma samam sam sama sasa sma samam."
    samples, spans = take(text)
    heard = await listen(scripted(samples), text, max_new_tokens=round(spans[4].mean() / 0.08) + 1)
    await heard.task
    assert [word.word for word in words_in(heard)] == text.split()[:5]


async def test_a_listener_who_catches_up_gets_times_before_the_segment_ends(monkeypatch):
    monkeypatch.setattr("motet.speech.word_times.FIRST_EARLY_SECONDS", 0)
    monkeypatch.setattr("motet.speech.output.BUSY_TURN_SECONDS", np.inf)
    text = "sam sama sasa sma samam sam sama sasa sma samam."
    samples, spans = take(text)
    service = scripted(None)
    heard = await listen(service, text)
    await settle()
    service.engine.play(0, samples[: 1920 * (round(spans[7].mean() / 0.08) + 1)])
    while seconds(heard.pcm) < spans[7][0]:
        await settle()
    await settle()
    early = words_in(heard)
    heard.output.cancel()
    await asyncio.wait([heard.task])
    assert early
    reached = early + heard.output.words_reached().words
    assert [word.word for word in reached] == text.split()[:8]


async def test_words_that_are_fed_one_by_one_are_timed_as_one_segment():
    samples, spans = take("sam sama sasa.")
    service = scripted(samples)
    utterance = service.open(await resolve_for(service, word_timestamps=True), "token")
    heard = Heard(utterance, service.output(utterance))
    for piece in ("Sa", "m sa", "ma sasa."):
        utterance.write(piece)
        await settle()
    utterance.end()
    await heard.task
    assert [word.word for word in words_in(heard)] == ["Sam", "sama", "sasa."]
    assert np.abs(edges(words_in(heard)) - spans).max() <= 0.045


@pytest.mark.parametrize("pace", [0.5, 1.0, 1.3])
async def test_on_a_slow_engine_times_keep_within_a_word_of_the_listener(pace, monkeypatch):
    """An interrupted agent records only the words that have times. The clock is the test's own."""
    now = 1000.0
    monkeypatch.setattr("motet.speech.output.time", SimpleNamespace(monotonic=lambda: now))
    monkeypatch.setattr("motet.speech.output.BUSY_TURN_SECONDS", np.inf)
    text = " ".join(["sam sama sasa sma samam"] * 3) + "."
    samples, spans = take(text)
    service = scripted(None)
    heard = await listen(service, text)
    await settle()
    clock, behind = heard.utterance.clock, []
    for start in range(0, len(samples), 3840):
        service.engine.play(0, samples[start : start + 3840])
        await settle()
        now += 0.16 / pace
        played = clock.seconds_sent - max(0, (clock.runs_dry_at or now) - now)
        if played > 1:
            behind.append((spans[:, 1] <= played).sum() - len(words_in(heard)))
    service.engine.finish(0)
    await heard.task
    assert max(behind) <= 1
    assert np.abs(edges(words_in(heard)) - spans).mean() <= 0.03
