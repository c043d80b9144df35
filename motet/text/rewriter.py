"""The base of every pass over the text. A pass edits text as it arrives, and records its edits.

A pass must give the same output however its input was divided into pieces. So a rule looks ahead
only through `_match` and `_peek`, which make the pass wait when the answer has not arrived yet.
"""

import re
from abc import ABC, abstractmethod
from collections import deque
from functools import cache
from typing import NamedTuple, TypeAlias

import regex

Match: TypeAlias = "regex.Match[str]"
Pattern: TypeAlias = "regex.Pattern[str]"

LOOKAHEAD = 200
"""The most characters that a rule reads before it decides, unless it names another limit."""
END = "\0"
"""What a rule sees after the last character before a flush."""


@cache
def as_pattern(pattern: re.Pattern[str]) -> Pattern:
    """Compile a pattern again with the `regex` module, which can match a text's beginning."""
    return regex.compile(pattern.pattern)


class Edit(NamedTuple):
    """`text` took the place of the pass's input from `start` to `end`."""

    start: int
    end: int
    text: str
    is_tag: bool = False
    """What was replaced is no part of any word."""


class Edits(NamedTuple):
    """All that one pass changed in the stretch of its input from `start` to `end`."""

    start: int
    end: int
    edits: tuple[Edit, ...]


class UndecidedError(Exception):
    """A rule needs text that has not arrived. It must raise this before it changes any state."""


class Rewriter(ABC):
    def __init__(self) -> None:
        self._text = "\n"  # The input starts as a new line does.
        self._at = 1
        """The index in `_text` of the first character that has not been handled."""
        self._end = 1
        """The index at which the input in `_text` ends."""
        self._offset = -1
        """The position of `_text[0]` in the whole input."""
        self._flushing = False
        self._output: list[str] = []
        self._edits: deque[Edit] = deque()
        self._traced = 0

    def feed(self, text: str, flush: bool = False) -> str:
        """Take more input, and return the output that is now certain. A flush holds nothing."""
        if self._at == self._end and not flush and self._passes_unchanged(text):
            self._restart(text[-1:] or self._text[-1], skip=len(text))
            return text
        done = self._at - 1  # A rule may look at the character before its own.
        self._text = self._text[done:] + text
        self._at, self._end, self._offset = self._at - done, len(self._text), self._offset + done
        self._flushing = flush
        if flush:
            self._text += END
        try:
            while self._at < self._end:
                self._step()
        except UndecidedError:
            pass
        if flush:
            self._finish()
            self._restart(" ")  # A flush ends a word.
        output = "".join(self._output)
        self._output.clear()
        return output

    def trace(self, length: int, with_trailing: bool) -> Edits:
        """Find the input that gave the next `length` characters of output.

        `with_trailing` includes the input that was dropped right after them.
        """
        start = position = self._traced
        edits = []
        while self._edits:
            edit = self._edits[0]
            copied = edit.start - position
            if copied > length or (copied == length and (edit.text or not with_trailing)):
                break
            self._edits.popleft()
            length -= copied
            if len(edit.text) > length:  # The first part of a replacement gets all of its input.
                self._edits.appendleft(Edit(edit.end, edit.end, edit.text[length:]))
                edit = edit._replace(text=edit.text[:length])
            edits.append(edit)
            position, length = edit.end, length - len(edit.text)
        self._traced = position + length
        return Edits(start, self._traced, tuple(edits))

    @abstractmethod
    def _step(self) -> None:
        """Handle the input at `_at`, with `_copy` or `_replace`."""

    def _passes_unchanged(self, text: str) -> bool:
        """Return whether `_step` would only copy this new text. That is the fast path."""
        return False

    def _finish(self) -> None:  # noqa: B027 (most passes have nothing to add)
        """Add what a flush calls for, after the last input has been handled."""

    def _restart(self, before: str, skip: int = 0) -> None:
        """Forget the input, all of which is handled. The next input is read as after `before`."""
        self._text, self._offset = before, self._offset + self._end - 1 + skip
        self._at = self._end = 1

    def _copy(self, end: int) -> None:
        self._output.append(self._text[self._at : end])
        self._at = end

    def _replace(self, end: int, text: str = "", is_tag: bool = False) -> None:
        self._edits.append(Edit(self._offset + self._at, self._offset + end, text, is_tag))
        self._output.append(text)
        self._at = end

    def _peek(self, index: int) -> str:
        if index >= len(self._text):
            raise UndecidedError
        return self._text[index]

    def _match(
        self, pattern: Pattern, at: int | None = None, limit: int = LOOKAHEAD
    ) -> "Match | None":
        """Match `pattern` at `at`, or at the present position.

        A complete match is returned at once, so the pattern must end with a character that settles
        it, and not with an optional part or a negative lookahead.
        """
        at = self._at if at is None else at
        more_may_come = not self._flushing and self._end < at + limit
        match = pattern.match(self._text, at, at + limit, partial=more_may_come)
        if match and match.partial:
            raise UndecidedError
        return match
