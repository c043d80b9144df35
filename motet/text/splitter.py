"""Cuts cleaned text into segments as it arrives.

Every cut is decided by the text alone, never by how it was divided into pieces: where the next
character could change the answer, the splitter waits for it. Sentence libraries always need the
next word, which would delay every sentence, so only Unicode's tables are borrowed.
"""

import re
from contextlib import suppress
from functools import cache
from typing import Literal, TypeAlias

import regex

from motet.text.abbreviations import ends_in_abbreviation
from motet.text.rewriter import Match, Pattern, UndecidedError
from motet.text.sentences import CLOSERS, STOPS, SentenceEnds, open_quote
from motet.text.spoken import UNSPACED

Granularity: TypeAlias = Literal["sentence", "clause", "none", "token"]

SEGMENT_SIZE = 600
"""The most `weight` in a segment: about 40 s of speech."""
SHORTEST_CLAUSE = 20

_WIDE = regex.compile(rf"[{UNSPACED}\p{{Hangul}}]")
_WIDE_WEIGHT = 3
_LONGEST_TAG = 64
_LONGEST_CLAUSE_END = 9  # a mark and its closing quotes

_STOP = rf"(?P<stop>[{STOPS}])(?<![.!?…]{{2}})"
_CLAUSE = rf"[,;:،؛]{CLOSERS}(?=\s)|[，、；：]"
_FIRST_ITEM = re.compile(r"\s*(\d{1,2})(\.?\)) ")

# Where a segment may end as soon as its text is there.
_CANDIDATES = {
    "sentence": regex.compile(rf"{_STOP}|\n|(?P<item>\))"),
    "clause": regex.compile(rf"{_STOP}|\n|(?P<item>\))|(?P<clause>{_CLAUSE})"),
    "token": regex.compile(r"\S(?=\s)|[。！？，、；：]"),
}
# Where a segment that is too long may end, from the best place to the worst.
_LAST_RESORTS = [
    regex.compile(pattern)
    for pattern in (
        r"\n[^\S\n]*\n|\u2029",
        _STOP,
        rf"{_CLAUSE}|\n|[—–](?![\d—–])|\s-(?=\s)",
        r"\S(?=[^\S\xa0\u202f])",
        r"\X(?<![!-~\d])|\X(?![!-~\d])",  # text with no spaces, but for the Latin runs in it
        r"\X",
    )
]
# What reads as one thing although it holds a space or a mark: No. 5, 1 000, 12：30, 9 a.m.
_PHRASES = r"\bNo\. \d|\d \d{3}\b|\d[，：]\d|\d [apAP]\.?[mM]\b"
_STARTS_UNBREAKABLE = re.compile(r"[\d<\[]|No\.")


def weight(text: str) -> int:
    """Return the text's length. A CJK character counts for more, since it takes longer to say."""
    wide = 0 if text.isascii() else len(_WIDE.findall(text))
    return len(text) + wide * (_WIDE_WEIGHT - 1)


class Splitter:
    """Write text, `close`, and `take` segments at any time. Joined, they are the text.

    With `none`, text is cut only where it outgrows `size`. With `token`, it is cut into words.
    """

    def __init__(
        self,
        granularity: Granularity,
        size: int | None,
        tags: re.Pattern[str] | None = None,
        language: str | None = None,
    ) -> None:
        self.closed = False
        self.text = ""
        """What has been written and not taken."""
        self.may_cut = False
        """When this is false, `take` would return None."""
        self._candidates = _CANDIDATES.get(granularity)
        self._size = size
        self._language = language
        self._unbreakable = _unbreakable(tags)
        self._searched = 0
        """No segment ends at a mark before this index."""
        self._open_quote = ""

    def write(self, text: str) -> None:
        self.text += text
        self.may_cut = True

    def close(self) -> None:
        self.closed = self.may_cut = True

    def take(self) -> str | None:
        """Return the next segment, or None until more is written or the text is closed."""
        view, overflows = self._view()
        cut = self._first_cut(view, overflows, self._candidates) if self._candidates else None
        if cut is None and overflows:
            cut = self._last_cut(view)
        if cut is None and not (self.closed and view):
            self.may_cut = False
            return None
        segment = view[:cut]
        self.text, self._searched = self.text[len(segment) :], 0
        self.may_cut = bool(self.text)
        if not segment.isascii() or '"' in segment or self._open_quote:
            self._open_quote = open_quote(segment, self._open_quote)
        return segment

    def _view(self) -> tuple[str, bool]:
        """Return what fits in a segment and one more character, and whether there is one more."""
        if self._size is None or len(self.text) * _WIDE_WEIGHT <= self._size:
            return self.text, False
        view, end = self.text[: self._size + 1], self._size
        if not view.isascii():
            for wide in _WIDE.finditer(view):
                if wide.start() >= end:
                    break
                end = max(wide.start(), end - (_WIDE_WEIGHT - 1))
        return view[: end + 1], len(view) > end

    def _first_cut(self, view: str, overflows: bool, candidates: Pattern) -> int | None:
        complete = self.closed and not overflows
        while candidate := candidates.search(view, self._searched):
            try:
                cut = self._cut_at(candidate, complete)
            except UndecidedError:
                return None
            if cut is not None:
                return None if overflows and cut == len(view) else cut
            self._searched = candidate.end()
        # A clause or a word is found only with the white space after it, which may come later.
        self._searched = max(self._searched, len(view) - _LONGEST_CLAUSE_END)
        return None

    def _last_cut(self, view: str) -> int:
        first = len(view) - len(view.lstrip())
        for pattern in _LAST_RESORTS:
            for candidate in reversed(list(pattern.finditer(view, first))):
                with suppress(UndecidedError):
                    cut = self._cut_at(candidate, complete=False)
                    is_sentence = candidate.lastgroup == "stop"
                    if (
                        cut
                        and cut < len(view)
                        and (is_sentence or not ends_in_abbreviation(view, cut))
                    ):
                        return cut
        return max(1, len(view) - 1)

    def _cut_at(self, candidate: Match, complete: bool) -> int | None:
        """Return where the segment ends, if it can end at this candidate."""
        view = candidate.string
        cut: int | None = candidate.end()
        if candidate.lastgroup == "stop":
            ends = SentenceEnds(view, complete, self._open_quote, self._language)
            cut = ends.after(candidate.start())
        elif candidate.lastgroup == "item":
            cut = _start_of_next_item(view[:cut])
        elif candidate.lastgroup == "clause" and weight(view[:cut].lstrip()) < SHORTEST_CLAUSE:
            return None
        return None if cut is None or self._is_inside(view, cut, complete) else cut

    def _is_inside(self, view: str, cut: int, complete: bool) -> bool:
        """Return whether a cut would break a tag or a phrase."""
        start, end = max(0, cut - _LONGEST_TAG), cut + _LONGEST_TAG
        if not _STARTS_UNBREAKABLE.search(view, start, cut):
            return False
        found = self._unbreakable.finditer(view, start, end, partial=not complete, overlapped=True)
        for match in found:
            if match.start() >= cut:
                break
            if match.partial:
                raise UndecidedError
            if match.end() > cut:
                return True
        return False


def _start_of_next_item(text: str) -> int | None:
    """Find the cut in a list on one line, such as `1) Mix it 2)`."""
    if (first := _FIRST_ITEM.match(text)) is None or "(" in text:
        return None
    second = f" {int(first[1]) + 1}{first[2]}"
    return len(text) - len(second) if text.endswith(second) else None


@cache
def _unbreakable(tags: re.Pattern[str] | None) -> Pattern:
    return regex.compile(f"{tags.pattern}|{_PHRASES}" if tags else _PHRASES)
