"""The aligner on synthetic speech, whose word edges are known exactly."""

import random
from itertools import pairwise

import numpy as np
import pytest

from motet.audio.alignment import align
from motet.audio.letters import sounds_of

RATE = 24_000
VOICES = {"a": (100, 3500, 6000), "m": (100, 350, 1500), "s": (4200, 8000, 1200)}
"""Each letter is noise between two frequencies, at an amplitude."""


def sound(letter, seconds, rate):
    low, high, amplitude = VOICES[letter]
    size = round(seconds * rate)
    spectrum = np.fft.rfft(np.random.default_rng(size).standard_normal(size))
    hertz = np.fft.rfftfreq(size, 1 / rate)
    wave = np.fft.irfft(spectrum * np.where((low < hertz) & (hertz < high), 1, 0.02), size)
    return amplitude * wave / wave.std()


def speak(words, rng, rate=RATE, pause=0.3):
    """Return the audio and each word's span. The pace varies, so an even spread would be wrong."""
    waves, spans = [np.zeros(rate // 10)], []
    for word in words:
        start, pace = sum(map(len, waves)) / rate, rng.uniform(0.05, 0.11)
        waves += [sound(letter, pace, rate) for letter in word.rstrip(",.")]
        spans.append((start, sum(map(len, waves)) / rate))
        if word[-1] in ",.":
            waves.append(np.zeros(round(pause * rate)))
    return np.concatenate(waves).astype(np.int16).tobytes(), spans


def some_words(rng, count):
    stems = ["sam", "sama", "samam", "sasa", "sma"]
    return [rng.choice(stems) + rng.choice(["", "", "", ","]) for _ in range(count)]


@pytest.mark.parametrize("rate", [16_000, 24_000, 44_100])
@pytest.mark.parametrize("count", [1, 8, 120])
def test_words_are_found_where_they_were_spoken(count, rate):
    rng = random.Random(count)
    words = some_words(rng, count)
    pcm, spans = speak(words, rng, rate)
    assert np.abs(np.subtract(align(pcm, rate, words), spans)).max() <= 0.045


def test_a_long_pause_belongs_to_no_word():
    words = ["sam", "sama.", "sasa", "sam."]
    pcm, spans = speak(words, random.Random(0), pause=12)
    assert np.abs(np.subtract(align(pcm, RATE, words), spans)).max() <= 0.045


@pytest.mark.parametrize("seed", range(10))
def test_audio_that_is_cut_gets_times_for_the_words_that_it_reached(seed):
    rng = random.Random(seed)
    words = some_words(rng, 30)
    pcm, spans = speak(words, rng)
    last = rng.randrange(25)
    found = align(pcm[: 2 * int(RATE * sum(spans[last]) / 2)], RATE, words, complete=False)
    assert abs(len(found) - (last + 1)) <= 1
    assert all(abs(a.start - b[0]) <= 0.1 for a, b in zip(found[:last], spans, strict=False))


def test_silence_reaches_no_word():
    assert align(bytes(RATE), RATE, ["sam", "sama"], complete=False) == []


@pytest.mark.parametrize("seed", range(60))
def test_any_text_and_any_audio_give_spans_in_order_and_inside_the_audio(seed):
    rng = random.Random(seed)
    pool = [
        "a",
        "—",
        "",
        "$40,",
        "Привет",
        "你好。",
        "안녕",
        "naïve",
        "x" * 300,
        "1" * 40,
        "😀",
        "q.",
    ]
    words = rng.choices(pool, k=rng.choice([0, 1, 2, 30]))
    samples = rng.choice([0, 100, 480, 1000, RATE, 9 * RATE])
    noise = np.random.default_rng(seed).integers(-32768, 32768, samples)
    pcm = (noise * rng.choice([0, 1e-4, 1])).astype(np.int16).tobytes()
    for complete in (True, False):
        spans = align(pcm, RATE, words, complete=complete)
        assert len(spans) == len(words) if complete else len(spans) <= len(words)
        times = [0, *(time for span in spans for time in span), samples / RATE]
        assert all(a <= b for a, b in pairwise(times))


@pytest.mark.parametrize(
    ("word", "alike"), [("Café", "kafe"), ("schön", "son"), ("Phil", "fil"), ("Москва", "moskva")]
)
def test_spellings_of_one_sound_are_read_alike(word, alike):
    assert sounds_of(word) == sounds_of(alike)
