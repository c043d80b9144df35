"""The unit of speech: what one generation says, and where that stands in the caller's text."""

import re
from dataclasses import dataclass

_WORD = re.compile(r"\S+")


@dataclass(frozen=True, slots=True)
class Word:
    """A run of the caller's text between white space, and what is spoken for it."""

    text: str
    """The caller's own spelling, with its punctuation."""
    start: int
    end: int
    """The word's span in the caller's text."""
    spoken: str
    """What the model is given for it."""


@dataclass(frozen=True, slots=True)
class Segment:
    text: str
    """What the model is given."""
    written: str
    """The caller's own text from `start` to `end`."""
    start: int
    end: int
    """The segment's span in the caller's text, counted from the start of the utterance."""
    pause_after: float = 0.0
    """The seconds of silence that follow it."""

    def words(self) -> list[Word]:
        """Map the spoken text back to the caller's words. This runs only when it is asked for."""
        return [
            Word(word[0], self.start + word.start(), self.start + word.end(), word[0])
            for word in _WORD.finditer(self.written)
        ]
