"""Handles the tags `[S1]`, `[S2]` and so on, which choose the speaker on a dialogue model."""

import re

from motet.errors import invalid
from motet.models.prompt import MOST_SPEAKERS, SPEAKER_TAG
from motet.text.spoken import has_words

_NUMBERS = {f"[S{number}]": number for number in range(1, MOST_SPEAKERS + 1)}
_SOUND_OR_BRACKET = re.compile(r"\[[^\W\d]+\]|[\[\]]")
_AS_PARENTHESES = {"[": "(", "]": ")"}


def speakers_in(text: str) -> set[int]:
    """Return the numbers in a text's tags. Raise `RequestError` if the model does not know one."""
    tags = SPEAKER_TAG.findall(text)
    if unknown := next((tag for tag in tags if tag not in _NUMBERS), None):
        raise invalid("input", f"the speakers are [S1] to [S{MOST_SPEAKERS}], not {unknown[:12]}")
    return {_NUMBERS[tag] for tag in tags}


def highest_speaker(text: str) -> int:
    return max(speakers_in(text), default=1)


def disarm(text: str) -> str:
    """Turn square brackets into parentheses, so that nothing in the text can switch the speaker.

    The model's normaliser would make a tag even of `[2]` or `[S-2]`. Sounds such as `[laugh]` stay.
    """
    return _SOUND_OR_BRACKET.sub(lambda found: _AS_PARENTHESES.get(found[0], found[0]), text)


def disarm_transcript(transcript: str) -> str:
    """Disarm a clip's transcript. A tag that opens it is dropped, since it is not said."""
    transcript = transcript.strip()
    opening = SPEAKER_TAG.match(transcript)
    return disarm(transcript[opening.end() :] if opening else transcript)


class CarriedSpeaker:
    """Opens each segment with the tag in force, or its first words would go to `[S1]`."""

    has_sounds = False

    def __init__(self) -> None:
        self._tag = "[S1]"

    def apply(self, text: str, is_last: bool) -> tuple[str, str]:
        """Return the tag to put first, and the text. A tag with no words after it is left out."""
        speakers_in(text)  # refuses an unknown tag
        opening, *rest = SPEAKER_TAG.split(text)
        carried, kept = (self._tag, disarm(opening)) if has_words(opening, None) else ("", "")
        for tag, words in zip(SPEAKER_TAG.findall(text), rest, strict=True):
            self._tag = tag
            if has_words(words, None):
                kept += tag + disarm(words)
        return carried, kept.strip()
