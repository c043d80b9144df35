"""The demo model's word times, against forced alignment by wav2vec2."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from tests.forced_alignment import word_starts

pytestmark = pytest.mark.slow

# The aligner's numbers were not fitted on these texts.
SENTENCES = [
    "Your order left our warehouse this morning and should arrive on Thursday.",
    "I can move the appointment to next week, if that suits you better.",
    "Would you like me to send the receipt to the same address?",
    "The museum opens late on Fridays, but the garden closes at sunset.",
    "We found 12 flights that leave before noon.",
    "A narrow path follows the coast as far as the old lighthouse.",
    "Thanks for waiting, I have your account in front of me now.",
    "Stir the sauce gently until it begins to thicken.",
    "Nobody on the team expected the final match to last so long.",
    "Turn left at the bakery, then cross the square.",
    "The doctor will see you in about 15 minutes.",
    "Is there anything else that I can help you with today?",
    "Her grandfather repaired clocks in a little shop near the harbor.",
    "Strong winds may delay some ferries during the afternoon.",
    "That sounds frustrating, and I am sorry that it happened.",
    "Most of the seats in the balcony have already been taken.",
    "Keep the battery away from water and direct sunlight.",
    "The library bought 30 new computers last spring.",
    "Before we continue, could you confirm your date of birth?",
    "Every evening the farmer counted his sheep and locked the gate.",
]
PARAGRAPHS = [
    "The night train left the capital a little after ten. Most of the passengers were asleep "
    "before it reached the hills, but one woman stayed by the window with a notebook on her knees. "
    "She wrote down the name of every station, and whether its lamps were lit. By morning she had "
    "filled 11 pages.",
    "To reset the router, hold the small button on the back until the light starts to blink. Wait "
    "for about a minute, and do not unplug the cable. When the light turns green, join the network "
    "again with the password on the label. If nothing happens, call us, and we will send someone "
    "to look at the line.",
    "Bees find their way home by the position of the sun. A worker that has found good flowers "
    "returns to the hive and dances, and the others learn the direction from her steps. On cloudy "
    "days they rely on familiar trees and fences instead. Scientists took many years to understand "
    "this simple language.",
]
NUMBERS = {"11": "eleven", "12": "twelve", "15": "fifteen", "30": "thirty"}


@pytest.mark.parametrize("texts", [SENTENCES, PARAGRAPHS], ids=["sentences", "paragraphs"])
def test_word_starts_are_close_to_forced_alignment(demo, texts):
    with ThreadPoolExecutor(len(texts)) as pool:  # calls that overlap are batched
        speeches = pool.map(partial(demo.say, language="en", seed=0, word_timestamps=True), texts)
    errors = []
    for text, speech in zip(texts, speeches, strict=True):
        assert [word.word for word in speech.words] == text.split()
        reference = word_starts(speech.audio, [NUMBERS.get(word, word) for word in text.split()])
        errors += list(1000 * np.abs([word.start for word in speech.words] - reference))
    mean, p95 = np.mean(errors), np.percentile(errors, 95)
    print(f"{len(errors)} words are off by {mean:.0f} ms on average, and {p95:.0f} ms at p95")
    assert mean <= 50 and p95 <= 200
