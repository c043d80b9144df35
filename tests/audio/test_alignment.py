"""The aligner on synthetic speech, whose word edges are known exactly."""

import random
from itertools import pairwise

import numpy as np
import pytest

from motet.audio.alignment import align
from motet.audio.letters import sounds_of
from tests.audio.synthetic import RATE, some_words, speak


@pytest.mark.parametrize("rate", [16_000, 24_000, 44_100])
@pytest.mark.parametrize("count", [1, 8, 60])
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


@pytest.mark.parametrize("seed", range(40))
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
