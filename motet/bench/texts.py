"""What the load test asks for: generated English sentences, each with a duration to force."""

import random
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist

COUNT = 1088
MEAN_CHARACTERS = 63
DURATION = NormalDist(mu=4.5, sigma=1.3)  # seconds
SHORTEST, LONGEST = 2.0, 9.0

_SUBJECTS = (
    "she, he, we, they, the captain, a young doctor, my sister, the old farmer, our neighbor, "
    "the teacher, his brother, a stranger, the children, her father, the pilot, two students, "
    "the mayor, a tall woman, the council, your friend, the driver, an artist, the crew, nobody"
)
_VERBS = (
    "found, painted, carried, opened, sold, repaired, described, lost, borrowed, ordered, moved, "
    "cleaned, remembered, noticed, bought, hid, measured, kept, returned, wanted, left, saw"
)
_OBJECTS = (
    "it, them, a letter, the blue door, an empty box, the last ticket, a wooden boat, the map, "
    "some fresh bread, the broken clock, a small garden, the heavy table, an old photograph, "
    "the keys, a silver ring, the first edition, a warm coat, the engine, several books"
)
_ADVERBIALS = (
    "today, again, at last, last night, before dawn, near the river, after the storm, in silence, "
    "on the way home, without a word, behind the station, during the winter, with great care, "
    "as the sun went down, for the second time, while it was raining, at the end of the road, "
    "because it was late, just before the meeting, in the middle of town, against all advice"
)


@dataclass(frozen=True, slots=True)
class TimedText:
    text: str
    seconds: float


@cache
def lines() -> tuple[TimedText, ...]:
    """Return the same distinct sentences in every run. A longer duration gets a longer text."""
    rng = random.Random(0)
    durations: dict[str, float] = {}
    for index in range(COUNT):
        seconds = min(max(DURATION.inv_cdf((index + 0.5) / COUNT), SHORTEST), LONGEST)
        characters = round(seconds * MEAN_CHARACTERS / DURATION.mean)
        text = _sentence(rng, characters)
        while abs(len(text) - characters) > 3 or text in durations:
            text = _sentence(rng, characters)
        durations[text] = seconds
    return tuple(TimedText(*item) for item in rng.sample(list(durations.items()), COUNT))


def _sentence(rng: random.Random, characters: int) -> str:
    text = " ".join(rng.choice(part.split(", ")) for part in (_SUBJECTS, _VERBS, _OBJECTS))
    adverbials = _ADVERBIALS.split(", ")
    while len(text) < characters - 4:
        text += ", " + adverbials.pop(rng.randrange(len(adverbials)))
    return text.capitalize() + "."
