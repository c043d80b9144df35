"""The third pass: it replaces whole words by the spelling that makes a model say them right."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from itertools import accumulate

import regex

from motet.text.rewriter import END, Rewriter, as_pattern
from motet.text.spoken import GAP, UNSPACED

MAX_PRONUNCIATIONS = 10_000
MAX_WRITTEN, MAX_SPOKEN = 100, 200  # characters in one entry

_LETTER = rf"[\w--[{UNSPACED}\p{{Thai}}]]"
# A token is a word of a script that has spaces, a run of spaces, or any other character.
_TOKEN = regex.compile(rf"(?V1s){_LETTER}{{1,{2 * MAX_WRITTEN}}}|[ {GAP}]{{1,{MAX_WRITTEN}}}|.")
_SIMPLE_WORD = re.compile(r"([A-Za-z]{1,100}+) ")
_CONTRACTION = regex.compile(r"['’](?:t|d|m|re|ve|ll)(?=\W)")
_INSIDE_WORD = regex.compile(rf"(?V1){_LETTER}")


class Lexicon:
    """A table of pronunciations, in which a lookup costs the same however many entries it has.

    An entry in lower case matches in any case. One with a capital matches only as it is written,
    so that `US` leaves `us` alone.
    """

    def __init__(self, entries: Mapping[str, str]) -> None:
        self._spoken = {_normal(written): _normal(spoken) for written, spoken in entries.items()}
        self._beginnings: set[str] = set()
        self.first_tokens: set[str] = set()
        for written in map(str.lower, self._spoken):
            is_one_word = written.isascii() and written.isalnum()
            tokens = [written] if is_one_word else _TOKEN.findall(written)
            self.first_tokens.update(tokens[:1])
            self._beginnings.update(accumulate(tokens[:-1]))

    def find(self, written: str) -> str | None:
        return self._spoken.get(written, self._spoken.get(written.lower()))

    def has_longer(self, written: str) -> bool:
        """Return whether an entry begins with these tokens and has more."""
        return written.lower() in self._beginnings


class Pronouncer(Rewriter):
    """Applies lexicons to a text. The longest entry wins, and among equals the first lexicon's."""

    def __init__(self, lexicons: Sequence[Lexicon], model_tags: re.Pattern[str] | None) -> None:
        super().__init__()
        self._lexicons = lexicons
        self._model_tags = as_pattern(model_tags) if model_tags else None

    def _step(self) -> None:
        char = self._text[self._at]
        if (end := self._end_of_ordinary_words()) > self._at:
            self._copy(end)
        elif self._model_tags and char in "<[" and (tag := self._match(self._model_tags)):
            self._copy(tag.end())
        elif char.isspace():
            self._copy(self._at + 1)
        elif entry := self._longest_entry():
            self._replace(*entry)
        else:
            self._copy(self._token_end(self._at))

    def _end_of_ordinary_words(self) -> int:
        """The fast path: step over whole words with which no entry begins."""
        end = self._at
        while word := _SIMPLE_WORD.match(self._text, end):
            token = word[1].lower()
            for lexicon in self._lexicons:
                if token in lexicon.first_tokens:
                    return end
            end = word.end()
        return end

    def _longest_entry(self) -> tuple[int, str] | None:
        """Find the end of the longest entry that starts here, and what is spoken for it."""
        if _INSIDE_WORD.match(self._text[self._at - 1]) and self._text[self._at] == ".":
            return None  # `.NET` is not in `example.net`.
        longest, written, end = None, "", self._at
        while self._peek(end) != END:
            start, end = end, self._token_end(end)
            written += " " if self._text[start] in (" ", GAP) else self._text[start:end]
            written = unicodedata.normalize("NFC", written)
            for lexicon in reversed(self._lexicons):
                if (spoken := lexicon.find(written)) is not None:
                    longest = end, spoken
            if not any(lexicon.has_longer(written) for lexicon in self._lexicons):
                break
        return longest

    def _token_end(self, start: int) -> int:
        token = _TOKEN.match(self._text, start)
        assert token
        is_word = _INSIDE_WORD.match(token[0])
        if is_word or token[0][0] in (" ", GAP):
            after = self._peek(token.end())  # The token may go on in text that has not arrived.
            if is_word and after in "'’" and (ending := self._match(_CONTRACTION, token.end())):
                return ending.end()  # `don` is not in `don't`, but `nginx` is in `nginx's`.
        return token.end()


def _normal(text: str) -> str:
    return unicodedata.normalize("NFC", " ".join(text.split()))
