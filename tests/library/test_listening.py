"""Whisper listens to the demo model."""

import random
from pathlib import Path

import pytest

from tests.text.answers import ANSWERS
from tests.whisper import transcribe, transcribe_all, word_error_rate

pytestmark = pytest.mark.slow

LINES = (Path(__file__).parents[2] / "training/demo/sentences.txt").read_text().splitlines()
WORDS = 254


@pytest.fixture(scope="module")
def rate_one_by_one(demo):
    return rate(demo, seed=0)


def rate(demo, **options):
    # One at a time, since a batch's rounding can turn a near tie and with it the score.
    spoken = [demo.say(line, language="en", **options) for line in LINES]
    assert {speech.finish_reason for speech in spoken} == {"stop"}
    return word_error_rate(LINES, transcribe_all([speech.audio for speech in spoken]))


def test_greedy_speech_is_understood_as_well_as_the_model_card_says(demo):
    assert rate(demo, temperature=0) <= 1 / WORDS


def test_sampled_speech_is_within_the_model_card_s_range(rate_one_by_one):
    assert rate_one_by_one <= 3 / WORDS


def test_an_llms_answers_are_heard_as_well_as_their_plain_versions(demo):
    # Whisper's cost is the same for any audio up to 30 s, so it hears four answers at a time.
    groups = [slice(start, start + 4) for start in range(0, len(ANSWERS), 4)]
    said = [" ".join(plain for _, plain in ANSWERS[group]) for group in groups]
    rates = []
    for texts in zip(*ANSWERS, strict=True):
        spoken = [demo.say(text, language="en", seed=0) for text in texts]
        assert {speech.finish_reason for speech in spoken} == {"stop"}
        audio = [bytes(24_000).join(speech.audio for speech in spoken[group]) for group in groups]
        rates.append(word_error_rate(said, transcribe_all(audio)))
    print(f"word errors: {rates[0]:.2%} with markup, {rates[1]:.2%} plain")
    assert rates[0] <= rates[1] + 0.02


def test_two_thousand_words_are_read_as_clearly_as_their_sentences(demo, rate_one_by_one):
    rng = random.Random(0)
    text = "\n\n".join(" ".join(rng.sample(LINES, len(LINES))) for _ in range(8))
    assert len(text.split()) >= 2000
    speech = demo.say(text, language="en", seed=0)
    assert speech.finish_reason == "stop"
    whole = word_error_rate(text, transcribe(speech.audio))
    print(f"word errors: {whole:.2%} as one text, {rate_one_by_one:.2%} one by one")
    assert whole <= rate_one_by_one + 0.03
