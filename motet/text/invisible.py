"""The first pass: it removes what cannot be seen, and leaves one kind of space and of line end."""

import re

import regex

from motet.text.rewriter import Rewriter

LOST_HALF = "\uffff"
"""Stands for half a character. Unicode keeps this code point for a program's own use."""

_SURROGATE = re.compile("[\ud800-\udfff]")
_SPECIAL = regex.compile(
    r"[[\p{Cc}\p{Co}\p{Z}\p{Default_Ignorable_Code_Point}\u20e3\u2800\ufffc-\uffff]--[ \n]]",
    regex.VERSION1,
)
_SPACE = regex.compile(r"[\t\p{Zs}\u2800]")
_LINE_ENDS = dict.fromkeys("\r\v\f\x85\u2028", "\n") | {"\u2029": "\n\n"}
_TERMINAL_CODE = regex.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\([A-Z]|\][^\a\x1b\n]*(?:\a|\x1b\\))")
_JOINERS = "\u200c\u200d\u180b\u180c\u180d\u180e\u180f"
# The scripts from Arabic to Sinhala, Myanmar, Khmer and Mongolian spell words with joiners.
_TAKES_JOINER = re.compile("[\u0620-\u0dff\u1000-\u109f\u1780-\u18af]")


def mark_lost_halves(text: str) -> str:
    """Make text valid Unicode, at the same length. JavaScript's `slice` can cut an emoji in two."""
    return text if text.isascii() else _SURROGATE.sub(LOST_HALF, text)


class InvisibleRemover(Rewriter):
    def _passes_unchanged(self, text: str) -> bool:
        return text.isprintable() and (text.isascii() or not _SPECIAL.search(text))

    def _step(self) -> None:
        text, at = self._text, self._at
        char, before = text[at], text[at - 1]
        special = _SPECIAL.search(text, at, self._end)
        if char == "\n" and before == "\r":
            self._replace(at + 1)
        elif special is None or special.start() > at:
            self._copy(special.start() if special else self._end)
        elif char in _JOINERS and _TAKES_JOINER.match(before):
            self._copy(at + 1)
        elif char == "\x1b" and (code := self._match(_TERMINAL_CODE)):
            self._replace(code.end(), is_tag=True)
        elif _SPACE.match(char):
            self._replace(at + 1, " ")
        else:
            self._replace(at + 1, _LINE_ENDS.get(char, ""), is_tag=char == LOST_HALF)
