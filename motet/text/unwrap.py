"""Joins the lines of a text file that were broken only because they reached the margin.

Every other line end is kept, because it tells a list, a heading or a verse from running prose.
"""

import re
import unicodedata
from itertools import groupby, pairwise

import regex

from motet.text.invisible import InvisibleRemover
from motet.text.sentences import CLOSERS, STOPS
from motet.text.spoken import UNSPACED

_USUAL_MARGINS = range(40, 121)  # characters
_NEARLY_FULL = 0.75  # of the margin: people, and some programs, break a line early

_UNSPACED = regex.compile(rf"[{UNSPACED}\u3000-\u303f\uff00-\uff65]")
_ENDS_SENTENCE = regex.compile(rf"(?r)[{STOPS}:：]{CLOSERS}")
_HYPHEN = re.compile(r"\w-$")
_FENCE = re.compile(r"```|~~~")
_WHOLE_LINE = re.compile(r"#{1,6} |\||```|~~~|[-*_=| :]+$")
_ITEM = re.compile(r"[-*+] |[•‣⁃◦▪●○■]|\d{1,3}[.)] ")
_QUOTE = re.compile(r"(?:> ?)*")


def unwrap(text: str) -> str:
    text = unicodedata.normalize("NFC", InvisibleRemover().feed(text, flush=True))
    lines = [" ".join(line.split()) for line in text.strip().split("\n")]
    if _is_double_spaced(lines):
        lines = re.sub(r"\n\n(\n?)\n*", r"\n\1", "\n".join(lines)).split("\n")
    blocks = [list(group) for has_text, group in groupby(lines, key=bool) if has_text]
    # A file that is wrapped to an unusual width shows that in its longer paragraphs.
    widths = [_margin(block, _USUAL_MARGINS) for block in blocks]
    narrowest = min(filter(None, widths), default=_USUAL_MARGINS.start)
    margins = range(min(narrowest, _USUAL_MARGINS.start), _USUAL_MARGINS.stop)
    paragraphs, in_code = [], False
    for block in blocks:
        margin = _margin(block, margins)
        parts = [block[0]]
        in_code ^= bool(_FENCE.match(block[0]))
        for line, following in pairwise(block):
            wrapped = not in_code and margin and _is_wrapped(line, following, margin)
            parts += _joined(line, following) if wrapped else ("\n", following)
            in_code ^= bool(_FENCE.match(following))
        paragraphs.append("".join(parts))
    return "\n\n".join(paragraphs)


def _is_double_spaced(lines: list[str]) -> bool:
    """Return whether a blank line follows every line, as it does in some converted files."""
    if any(line and following for line, following in pairwise(lines)):
        return False
    pairs = list(pairwise(filter(None, lines)))
    return 2 * sum(_breaks_sentence(*pair) for pair in pairs) >= max(3, len(pairs) - 1)


def _margin(block: list[str], likely_margins: range) -> int | None:
    """Return the width to which a paragraph was wrapped, or None if it does not look wrapped."""
    widest = max(map(len, block))
    evidence = (
        widest in likely_margins,
        bool(_ENDS_SENTENCE.match(block[-1])),
        any(_breaks_sentence(*pair) or _breaks_item(*pair) for pair in pairwise(block)),
    )
    return widest if sum(evidence) >= 2 else None


def _breaks_sentence(line: str, following: str) -> bool:
    if _ENDS_SENTENCE.match(line):
        return False
    if _UNSPACED.match(line[-1]):
        return bool(_UNSPACED.match(following))
    return " " in line and _unquoted(following)[:1].islower()


def _breaks_item(line: str, following: str) -> bool:
    return bool(_ITEM.match(line)) and not _ITEM.match(following)


def _is_wrapped(line: str, following: str, margin: int) -> bool:
    """Return whether a line was wrapped. It was if the next word would not have fitted on it."""
    rest = _unquoted(following)
    if not rest or _WHOLE_LINE.match(_unquoted(line) or "-") or _WHOLE_LINE.match(rest):
        return False
    if _ITEM.match(rest) or (rest != following and not line.startswith(">")):
        return False
    next_word = 1 if _UNSPACED.match(rest) else 1 + len(rest.partition(" ")[0])
    is_full = len(line) + next_word > margin or len(line) >= _NEARLY_FULL * margin
    return is_full or (line.count(" ") >= 3 and _breaks_sentence(line, following))


def _joined(line: str, following: str) -> tuple[str, str]:
    rest = _unquoted(following)
    no_space = _HYPHEN.search(line[-2:]) or (_UNSPACED.match(line[-1]) and _UNSPACED.match(rest))
    return "" if no_space else " ", rest


def _unquoted(line: str) -> str:
    return _QUOTE.sub("", line, count=1)
