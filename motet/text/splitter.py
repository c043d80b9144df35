"""Cuts text into segments as it arrives.

Every cut is decided by the text alone, never by how it was divided into pieces: where the next
character could change the answer, the splitter waits for it. Sentence libraries cannot promise
that, since they look at the next word, so only Unicode's tables are borrowed.
"""

import re
from functools import cache
from typing import Literal, TypeAlias

import regex

from motet.text.abbreviations import ends_in_abbreviation

Granularity: TypeAlias = Literal["sentence", "clause", "none", "token"]

SEGMENT_SIZE = 600
"""The most `weight` in a segment: about 40 s of speech."""
SHORTEST_CLAUSE = 20

_WIDE = regex.compile(r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Hangul}ー]")
_WIDE_WEIGHT = 3
_LONGEST_TAG = 64

_CLOSERS = r"""[\p{Pe}\p{Quotation_Mark}*_]*+"""
_WIDE_CLOSERS = r"""[\p{Pe}\p{Pf}"]*+"""
_STOP = rf"[\p{{Sentence_Terminal}}…](?<![。！？]){_CLOSERS}(?=\s)"
_WIDE_STOP = rf"[。！？]++{_WIDE_CLOSERS}(?=[\s\S])"
_CLAUSE = rf"[,;:،؛]{_CLOSERS}(?=\s)|[，、；：]"
_QUOTES = regex.compile(r'[「『“‘（《【」』”’）》】"\n]')

# Where a segment may end, from the best place to the worst. A cut is at the end of a match.
_LAST_RESORTS = [
    regex.compile(pattern)
    for pattern in (
        r"\n[^\S\n]*\n|\u2029",
        rf"{_STOP}|{_WIDE_STOP}",
        rf"{_CLAUSE}|\n|[—–](?![\d—–])|\s-(?=\s)",
        r"\S(?=[^\S\xa0\u202f])",
        r"\X(?<![!-~\d])|\X(?![!-~\d])",  # text with no spaces, but for the Latin runs in it
        r"\X",
    )
]
_EAGER = {
    "sentence": regex.compile(rf"{_STOP}|(?P<wide>[。！？])|\n"),
    "clause": regex.compile(rf"{_STOP}|(?P<wide>[。！？])|\n|(?P<clause>{_CLAUSE})"),
    "token": regex.compile(r"\S(?=\s)|[。！？，、；：]"),
}
_AFTER_WIDE_STOP = regex.compile(rf"[。！？]*+{_WIDE_CLOSERS}")
# What reads as one thing although it holds a space or a mark: No. 5, 1 000, 12：30, 9 a.m.
_PHRASES = r"\bNo\. \d|\d \d{3}\b|\d[，：]\d|\d [apAP]\.?[mM]\b"


def weight(text: str) -> int:
    """The text's length, in which a CJK character counts for what it takes to say."""
    wide = 0 if text.isascii() else len(_WIDE.findall(text))
    return len(text) + wide * (_WIDE_WEIGHT - 1)


class Splitter:
    """Write text, `close`, and `take` segments at any time. Joined, they are the text.

    With `none`, text is cut only where it outgrows `size`. With `token`, into words.
    """

    def __init__(
        self, granularity: Granularity, size: int | None, tags: re.Pattern[str] | None = None
    ) -> None:
        self.closed = False
        self._granularity = granularity
        self._size = size
        self._unbreakable = _unbreakable(tags)
        self._text = ""
        self._start = 0
        self._quoting = False

    def __len__(self) -> int:
        """Characters not yet taken."""
        return len(self._text) - self._start

    def write(self, text: str) -> None:
        self._text, self._start = self._text[self._start :] + text, 0

    def close(self) -> None:
        self.closed = True

    def take(self) -> str | None:
        """The next segment, or None until more is written or the text is closed."""
        view, overflows = self._view()
        cut = None
        if self._granularity != "none":
            cut = self._first_cut(view, overflows)
        if cut is None and overflows:
            cut = self._last_cut(view)
        if cut is None and not (self.closed and view):
            return None
        segment = view[:cut]
        self._start += len(segment)
        if self._granularity != "none":
            self._quoting = self._in_quotes(segment)
        return segment

    def _view(self) -> tuple[str, bool]:
        """What fits in a segment, and then one character more if there is one."""
        if self._size is None:
            return self._text[self._start :], False
        view, end = self._text[self._start : self._start + self._size + 1], self._size
        if not view.isascii():
            for wide in _WIDE.finditer(view):
                if wide.start() >= end:
                    break
                end = max(wide.start(), end - (_WIDE_WEIGHT - 1))
        return view[: end + 1], len(view) > end

    def _first_cut(self, view: str, overflows: bool) -> int | None:
        whole = self.closed and not overflows
        for match in _EAGER[self._granularity].finditer(view):
            cut = match.end()
            if match.lastgroup == "clause" and weight(view[:cut].lstrip()) < SHORTEST_CLAUSE:
                continue
            if match.lastgroup == "wide" and self._in_quotes(view[:cut]):
                marks = _AFTER_WIDE_STOP.match(view, cut)
                assert marks
                cut = marks.end()
                if cut == len(view):  # a closing quote may follow
                    return None
            if overflows and cut == len(view):
                return None
            if self._granularity == "token" or not ends_in_abbreviation(view, cut):
                inside = self._inside(view, cut, whole)
                if inside is None and not overflows:
                    return None
                if inside is False:
                    return cut
        return None

    def _last_cut(self, view: str) -> int:
        first = len(view) - len(view.lstrip())
        for pattern in _LAST_RESORTS:
            for cut in reversed([match.end() for match in pattern.finditer(view, first)]):
                free = cut < len(view) and not ends_in_abbreviation(view, cut)
                if free and self._inside(view, cut, whole=False) is False:
                    return cut
        return max(1, len(view) - 1)

    def _inside(self, view: str, cut: int, whole: bool) -> bool | None:
        """Whether a cut would break a tag or a phrase. None: text that is yet to come decides."""
        start = max(0, cut - _LONGEST_TAG)
        for match in self._unbreakable.finditer(view, start, partial=not whole, overlapped=True):
            if match.start() >= cut:
                break
            if match.partial:
                return None
            if match.end() > cut:
                return True
        return False

    def _in_quotes(self, text: str) -> bool:
        quoting = self._quoting
        for mark in _QUOTES.findall(text):
            quoting = not quoting if mark == '"' else mark in "「『“‘（《【"
        return quoting


@cache
def _unbreakable(tags: re.Pattern[str] | None) -> "regex.Pattern[str]":
    return regex.compile(f"{tags.pattern}|{_PHRASES}" if tags else _PHRASES)
