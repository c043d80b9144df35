import random

import numpy as np
import pytest

from motet.speech.word_times import WordTimer
from motet.text.segment import Word
from tests.audio.synthetic import RATE, some_words, speak


def written(words):
    """The caller's spelling differs from what is spoken."""
    return [Word(f"w{i}", 10 * i, 10 * i + 2, spoken) for i, spoken in enumerate(words)]


@pytest.mark.parametrize("seconds", [0.7, 2, 8])
def test_words_that_are_taken_early_come_once_and_on_time(seconds):
    rng = random.Random(0)
    words = some_words(rng, 50)
    pcm, spans = speak(words, rng)
    timer, times, size = WordTimer(written(words), RATE, 3.0, 2.0), [], 2 * int(seconds * RATE)
    for start in range(0, len(pcm), size):
        timer.add(pcm[start : start + size])
        times += timer.take_settled()
    assert len(times) >= 45
    times += timer.take_rest(complete=True)
    assert [(time.word, time.position) for time in times] == [(f"w{i}", 10 * i) for i in range(50)]
    expected = (np.array(spans) + 3.0) / 2.0
    assert np.abs([(time.start, time.end) for time in times] - expected).max() <= 0.03


@pytest.mark.parametrize(
    ("text", "pieces"),
    [
        ("他说：“你好。”", ["他", "说：", "“你", "好。”"]),
        ("用iPhone付40元", ["用", "iPhone", "付", "40", "元"]),
        ("コーヒーです", ["コー", "ヒー", "で", "す"]),
        ("ที่นี่", ["ที่", "นี่"]),
        ("안녕하세요.", ["안녕하세요."]),
    ],
)
def test_scripts_without_spaces_are_timed_by_character(text, pieces):
    timer = WordTimer([Word(text, 5, 5 + len(text), text)], RATE, 0, 1)
    timer.add(speak(["samasama"], random.Random(0))[0])
    times = timer.take_rest(complete=True)
    assert [time.word for time in times] == pieces
    assert all(text.startswith(time.word, time.position - 5) for time in times)
