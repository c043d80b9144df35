"""Guesses from a word's spelling how it sounds, and for how long. The aligner looks for that.

There is no dictionary. Each letter belongs to one of a few sound classes, which is enough to find
the edges of words in any language that is written in Latin or Cyrillic letters.
"""

import re
import unicodedata
from functools import lru_cache
from itertools import groupby
from typing import NamedTuple

import numpy as np

BAND_EDGES_HZ = (60, 400, 1000, 2500, 4000, 8000)

# A class has its letters, its relative length, and its mean level in each band, in standard
# deviations from the mean of all speech. The numbers were fitted on synthetic English speech.
# "C" and "V" stand for any consonant and any vowel, where the spelling does not tell which.
_CLASSES = (
    ("a", 1.3, (0.5, 0.8, 0.8, 0.7, 0.1)),
    ("o", 1.2, (0.6, 0.8, 0.6, 0.3, -0.2)),
    ("e", 0.7, (0.5, 0.4, 0.4, 0.5, 0.0)),
    ("iyj", 1.1, (0.6, 0.5, 0.5, 0.7, 0.0)),
    ("uw", 0.9, (0.5, 0.5, 0.3, -0.2, -0.5)),
    ("mn", 0.9, (0.4, -0.3, -0.6, -0.9, -1.0)),
    ("lr", 0.8, (0.2, 0.3, 0.1, -0.8, -0.9)),
    ("szx", 1.5, (-1.4, -1.3, -1.0, -0.1, 1.4)),
    ("fhv", 0.8, (-1.0, -1.1, -0.9, -0.7, 0.1)),
    ("ptkcq", 1.0, (-1.6, -1.2, -1.0, -0.8, -0.3)),
    ("bdg", 0.7, (-0.9, -1.3, -1.2, -1.2, -0.8)),
    ("C", 1.0, (-1.3, -1.2, -1.0, -0.6, 0.3)),
    ("V", 1.5, (0.5, 0.6, 0.5, 0.5, 0.0)),
)
CLASS_LEVELS = np.array([levels for _, _, levels in _CLASSES], np.float32)  # [class, band]
_CLASS_OF = {letter: i for i, (letters, _, _) in enumerate(_CLASSES) for letter in letters}

_REPEAT_WEIGHT = 0.3
"""A letter that follows another of its class only makes that sound longer, by this fraction."""
_SYLLABLE_WEIGHT = 1.6
"""A character of another script is read as a consonant and a vowel, each this much longer."""
_FINAL_WEIGHT, _FINAL_SOUNDS = 1.8, 3
"""Speakers stretch the last sounds before punctuation."""
_LETTER_SPREAD, _NUMBER_SPREAD = 0.5, 0.7
_SPOKEN_SYMBOLS = "$€£¥%&+=@"

_CYRILLIC = str.maketrans(
    dict(
        zip(
            "абвгдежзиклмнопрстуфхцчшщыэюяієґјљњ",
            "abvgdesziklmnoprstufhssssieuaiegjln",
            strict=True,
        )
    )
    | {"ъ": "", "ь": ""}
)
_HISSED = re.compile(r"sch|[scz]h|c(?=[eiy])")
_BREATHED = re.compile(r"[tp]h")
_ENDS_PHRASE = re.compile(r"[.,;:!?…—–。，、；：！？؟،।]\W*$")


class Sound(NamedTuple):
    sound_class: int
    """A row of `CLASS_LEVELS`."""
    weight: float
    """Its length, relative to other sounds."""
    spread: float
    """The standard deviation of the logarithm of its length."""


def ends_phrase(word: str) -> bool:
    """Tell whether punctuation invites a pause after the word."""
    return bool(_ENDS_PHRASE.search(word[-8:]))


@lru_cache(maxsize=8192)
def sounds_of(word: str) -> tuple[Sound, ...]:
    """Return the sounds of a word, in order. Punctuation alone has none."""
    sounds: list[Sound] = []
    for sound_class, run in groupby(_simplify(word), _CLASS_OF.get):
        if sound_class is None:
            sounds += [sound for character in run for sound in _unspelled_sounds(character)]
        else:
            weight = _CLASSES[sound_class][1] * (1 + _REPEAT_WEIGHT * (len(list(run)) - 1))
            sounds.append(Sound(sound_class, weight, _LETTER_SPREAD))
    if ends_phrase(word):
        final = sounds[-_FINAL_SOUNDS:]
        sounds[-_FINAL_SOUNDS:] = [s._replace(weight=s.weight * _FINAL_WEIGHT) for s in final]
    return tuple(sounds)


def _simplify(word: str) -> str:
    """Spell the word in small Latin letters with no accents, as far as its script allows."""
    decomposed = unicodedata.normalize("NFKD", word.casefold())
    bare = "".join(character for character in decomposed if not unicodedata.combining(character))
    latin = unicodedata.normalize("NFC", bare).translate(_CYRILLIC)  # NFC restores Hangul
    return _BREATHED.sub("f", _HISSED.sub("s", latin))


def _unspelled_sounds(character: str) -> list[Sound]:
    """Return as many plain syllables as a digit, a symbol or another script's character takes."""
    if character.isdigit():
        syllables, weight, spread = 2, 1.0, _NUMBER_SPREAD
    elif character in _SPOKEN_SYMBOLS:
        syllables, weight, spread = 4, 1.0, _NUMBER_SPREAD
    elif character.isalpha():
        syllables, weight, spread = 1, _SYLLABLE_WEIGHT, _LETTER_SPREAD
    else:
        return []
    classes = [_CLASS_OF["C"], _CLASS_OF["V"]] * syllables
    return [Sound(i, weight * _CLASSES[i][1], spread) for i in classes]
