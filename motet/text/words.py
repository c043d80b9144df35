"""Finds the caller's own words in a segment, and what is spoken for each. Word times need this."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import regex

from motet.text.rewriter import Edits
from motet.text.spoken import PAUSE, UNSPACED, tidy_spaces

_TAG = "\0"  # masks the characters of a tag
_OWN_WORD = rf"[{UNSPACED}\p{{Thai}}]"
"""A character of these scripts is a word by itself, with its accents and its punctuation."""
_WORD = regex.compile(
    rf"(?V1)(?=[^\s\0])(?:[^\w\s]*+(?={_OWN_WORD})\X[^\w\s\p{{Ps}}\p{{Pi}}]*+"
    rf"|(?:(?![\p{{Ps}}\p{{Pi}}]{_OWN_WORD})[^\s{_OWN_WORD}])++)"
)


@dataclass(frozen=True, slots=True)
class Word:
    """A run of the caller's text between white space, and what is spoken for it."""

    text: str
    """The caller's own spelling, with its punctuation. Only a tag inside the word is part of it."""
    start: int
    end: int
    """The word's span in the caller's text."""
    spoken: str
    """What the model is given for it. It is empty if several words were replaced by fewer."""
    untagged: str = ""
    """The same as `text`, but without any tag."""
    pause_before: float = 0.0
    """The seconds of silence that belong before it, within the segment."""


class Trace(NamedTuple):
    """How a stretch of the caller's text was cleaned."""

    written: str
    start: int
    cleaned: str
    passes: tuple[Edits, ...] = ()
    model_tags: re.Pattern[str] | None = None

    @classmethod
    def join(cls, traces: Sequence[Self]) -> Self:
        passes = tuple(
            Edits(parts[0].start, parts[-1].end, tuple(e for part in parts for e in part.edits))
            for parts in zip(*(trace.passes for trace in traces), strict=True)
        )
        written = "".join(trace.written for trace in traces)
        cleaned = "".join(trace.cleaned for trace in traces)
        return cls(written, traces[0].start, cleaned, passes, traces[0].model_tags)

    def words(self, pauses: Iterable[float]) -> list[Word]:
        """List the words. One for which nothing is said, such as a bullet, is left out."""
        origins, masked, replaced = self._follow_edits()
        spans = [
            (word.start(), word.start() + len(word[0].rstrip(_TAG)))
            for word in _WORD.finditer(masked)
        ]
        if not spans:
            return []
        starts, lengths = [start for start, _ in spans], iter(pauses)
        spoken, pause_before = [""] * len(spans), [0.0] * (len(spans) + 1)
        for char, origin in zip(self._mask_model_tags(self.cleaned), origins, strict=True):
            after = bisect_right(starts, origin)
            if char == PAUSE:
                pause_before[after] += next(lengths, 0.0)
            spoken[max(0, after - 1)] += char.replace(_TAG, "")

        words: list[Word] = []
        pause = 0.0
        for (start, end), said, seconds in zip(spans, spoken, pause_before, strict=False):
            said, pause = tidy_spaces(said).strip(), pause + seconds
            text = self.written[start:end]
            if words and len(said) == 1 and said in ".,。，" and said not in text:
                # An item's full stop was added after something silent, such as an emoji.
                words[-1] = replace(words[-1], spoken=words[-1].spoken + said)
            elif said or start in replaced:
                untagged = "".join(c for i, c in enumerate(text, start) if masked[i] != _TAG)
                start, end = self.start + start, self.start + end
                words.append(Word(text, start, end, said, untagged, pause))
                pause = 0.0
        return words

    def _follow_edits(self) -> tuple[list[int], str, set[int]]:
        """Replay the passes on the indexes of `written`.

        Return the index that each cleaned character came from, `written` with its tags masked, and
        the indexes of the words that were replaced by others.
        """
        origins = list(range(len(self.written)))
        masked = list(self._mask_model_tags(self.written))
        replaced: set[int] = set()
        for offset, _, edits in self.passes:
            edited: list[int] = []
            position = 0
            for edit in edits:
                start, end = edit.start - offset, edit.end - offset
                edited += origins[position:start]
                source, position = origins[start:end], end
                if edit.is_tag and source:  # A tag that leaves a space also separates two words.
                    for index in range(source[0], source[-1] + 1):
                        masked[index] = " " if edit.text else _TAG
                elif edit.text.strip():
                    replaced.update(source)
                # Added text, such as an item's full stop, belongs to the character before it.
                edited += _spread(edit.text, source or edited[-1:] or [0], masked)
            origins = edited + origins[position:]
        return origins, "".join(masked), replaced

    def _mask_model_tags(self, text: str) -> str:
        if self.model_tags is None:
            return text
        return self.model_tags.sub(lambda tag: _TAG * len(tag[0]), text)


def _spread(text: str, source: list[int], masked: list[str]) -> list[int]:
    """Share the words of a replacement evenly among the words that it replaced."""
    origins = [source[0]] * len(text)
    if len(text) > 1 and len(source) > 1:
        old = [word.start() for word in _WORD.finditer("".join(masked[i] for i in source))] or [0]
        new = [word.start() for word in _WORD.finditer(text)]
        for number, start in enumerate(new):
            origins[start:] = [source[old[number * len(old) // len(new)]]] * (len(text) - start)
    return origins
