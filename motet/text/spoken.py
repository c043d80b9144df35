"""Defines the form of cleaned text, and tidies it once more before a model gets it."""

import re
import unicodedata

PAUSE = "\u2029"
"""Stands in cleaned text where there is to be silence."""
GAP = "\u2009"
"""Stands in cleaned text where something was dropped. It is a space, but not before punctuation.

Both are white space to the splitter. Neither can come from the caller, because the first pass
replaces them.
"""

UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}ー"
"""The letters of Chinese and Japanese, for a character class of the `regex` module."""

_LETTER_OR_DIGIT = re.compile(r"[^\W_]")
_WHITE_SPACE = re.compile(r"\s{2,}|[^\S ]")
_CLOSING_PUNCTUATION = frozenset(".,;:!?…)]”。，、；：！？）」』")
_ENDS_A_LINE = frozenset(".,;:!?…。，、；：！？")


def has_words(text: str, tags: re.Pattern[str] | None) -> bool:
    """Return whether the text has a letter or a digit outside the model's tags."""
    return bool(_LETTER_OR_DIGIT.search(tags.sub("", text) if tags else text))


def tidy_spaces(cleaned: str) -> str:
    """Make each run of white space one space or one break, and compose accents."""
    if "  " in cleaned or not cleaned.isprintable():
        cleaned = _WHITE_SPACE.sub(_one_space, cleaned)
    return unicodedata.normalize("NFC", cleaned)


def _one_space(run: re.Match[str]) -> str:
    before = run.string[run.start() - 1 : run.start()]
    after = run.string[run.end() : run.end() + 2]
    if (line_ends := run[0].count("\n")) > 1:
        return "\n\n"
    if line_ends:  # A line break matters only where no punctuation says the same.
        return " " if before in _ENDS_A_LINE else "\n"
    is_punctuation = after[:1] in _CLOSING_PUNCTUATION and not (
        after[0] == "." and after[1:].isalnum()  # .NET and .5 are words
    )
    return "" if is_punctuation and (GAP in run[0] or PAUSE in run[0]) else " "
