"""Tells when a model has stopped before the end of its text, and what it did not say."""

import re
from dataclasses import replace
from itertools import accumulate

from motet.text.segment import Segment
from motet.text.segmenter import Segmenter, TextRules
from motet.text.splitter import weight

FASTEST_PACE = 30
"""Nobody says this many letters a second. It is about 380 words a minute in English."""
USUAL_PACE = 15
"""Brisk, ordinary speech has this many letters a second."""
SPARE_LETTERS = 12
"""A short text says too little about the pace, so this many letters may always be missing."""

_NOT_LETTERS = re.compile(r"[\W_]+")


def is_too_short(seconds: float, text: str, rules: TextRules) -> bool:
    """Return whether even the fastest speaker could not say the text in this time."""
    most = FASTEST_PACE * seconds + SPARE_LETTERS
    could_be = 2 * len(text) > most  # This spares most segments the count.
    return could_be and _letters(text, rules) > most


def sentences(text: str, rules: TextRules) -> list[str]:
    """Split a segment's text. Each sentence gets the model's tags that apply to it."""
    plain = replace(rules, size=max(1, weight(text)), raw=False, plain=True, lexicons=())
    segmenter = Segmenter(plain, "sentence")
    segmenter.write(text)
    segmenter.flush()
    parts = iter(segmenter.take, None)
    return [part.text for part in parts if isinstance(part, Segment) and part.text] or [text]


def count_reached(seconds: float, sentences: list[str], rules: TextRules) -> int:
    """Count the sentences that were begun. A later one counts only if its middle was reached.

    In doubt a sentence is taken as not reached, since to repeat it is better than to lose it.
    """
    if not seconds:
        return 0
    lengths = [_letters(sentence, rules) for sentence in sentences]
    middles = [end - length / 2 for end, length in zip(accumulate(lengths), lengths, strict=True)]
    return 1 + sum(middle <= USUAL_PACE * seconds for middle in middles[1:])


def _letters(text: str, rules: TextRules) -> float:
    """Count the letters. A CJK character counts as 2, since fast Japanese has over ten a second."""
    letters = _NOT_LETTERS.sub("", rules.tags.sub("", text) if rules.tags else text)
    return (len(letters) + weight(letters)) / 2
