"""The text stage of an utterance: the caller's text goes in, and segments come out."""

import re
from collections import deque
from dataclasses import dataclass

from motet.text.segment import Segment
from motet.text.splitter import Granularity, Splitter

_LETTER_OR_DIGIT = re.compile(r"[^\W_]")


@dataclass(frozen=True, slots=True)
class TextRules:
    """How one request's text becomes segments."""

    size: int | None
    """The most weight in a segment. With None, the text is never split."""
    raw: bool = False
    """The model gets the text exactly as it was written."""
    tags: re.Pattern[str] | None = None
    """Matches the model's control tags."""
    lasting_tags: re.Pattern[str] | None = None
    """Matches the tags that apply to a whole generation, which each later segment repeats."""


@dataclass(frozen=True, slots=True)
class Flush:
    """All the text that was written before a call of `flush` has been taken."""


class Segmenter:
    """Call `write` and `flush` as text arrives, and `take` at any time.

    A segment with no `text` has nothing to say. With the granularity `token`, each segment is one
    word with the white space before it.
    """

    def __init__(self, rules: TextRules, granularity: Granularity) -> None:
        self._rules = rules
        self._granularity: Granularity = granularity
        self._passages = deque([self._new_passage()])
        self._position = 0
        self._lasting_tags: dict[str, str] = {}

    @property
    def waiting(self) -> int:
        """The number of characters that have been written and not taken."""
        return sum(map(len, self._passages))

    def write(self, text: str) -> None:
        self._passages[-1].write(text)

    def flush(self) -> None:
        """Release all that has been written, even if it ends within a sentence."""
        self._passages[-1].close()
        self._passages.append(self._new_passage())

    def take(self) -> Segment | Flush | None:
        """Return what comes next, or None if that depends on text that is yet to be written."""
        if (text := self._passages[0].take()) is not None:
            return self._segment(text)
        if self._passages[0].closed:
            self._passages.popleft()
            return Flush()
        return None

    def _new_passage(self) -> Splitter:
        return Splitter(self._granularity, self._rules.size, self._rules.tags)

    def _segment(self, text: str) -> Segment:
        rules, start = self._rules, self._position
        self._position = end = start + len(text)
        if self._granularity == "token" or (rules.raw and text.strip()):
            return Segment(text, text, start, end)
        if not has_speech(text, rules.tags):
            return Segment("", text, start, end)
        start, end = end - len(text.lstrip()), start + len(text.rstrip())
        return Segment(self._with_lasting_tags(text.strip()), text.strip(), start, end)

    def _with_lasting_tags(self, text: str) -> str:
        """A lasting tag holds until another tag of its kind is written."""
        if (pattern := self._rules.lasting_tags) is None:
            return text
        own = {_kind(match.group()): match.group() for match in pattern.finditer(text)}
        carried = [tag for kind, tag in self._lasting_tags.items() if kind not in own]
        self._lasting_tags |= own
        return "".join(carried) + text


def has_speech(text: str, tags: re.Pattern[str] | None) -> bool:
    return bool(_LETTER_OR_DIGIT.search(text) or (tags and tags.search(text)))


def _kind(tag: str) -> str:
    """`<|emotion:awe|>` is an emotion, and `<|prosody:speed_slow|>` is a speed."""
    return re.sub(r":([^_]*_)?.*", r":\1", tag)
