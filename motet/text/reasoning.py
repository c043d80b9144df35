"""Skips the reasoning with which an LLM may open its answer. None of it is kept in memory."""

import regex

CLOSING_TAG = regex.compile(r"</think(?:ing)?>", regex.IGNORECASE)

_OPENING_TAG = regex.compile(r"<think(?:ing)?>", regex.IGNORECASE)
_BLANK = regex.compile(r"[\s\p{Default_Ignorable_Code_Point}]*")


class OpeningReasoning:
    """Drops the reasoning up to its closing tag, however long it is. A flush does not end it."""

    def __init__(self) -> None:
        self.is_over = False
        """The answer has begun."""
        self.skipped = 0
        """How many characters came before the answer."""
        self.is_open = False
        """An opening tag has been read, and its closing tag has not."""
        self._held = ""
        """The end of the text so far, which may be the start of a tag."""

    def feed(self, text: str, flush: bool = False) -> str:
        """Return the part of the text that belongs to the answer."""
        text, at = self._held + text, 0
        while True:
            if self.is_open:
                tag = CLOSING_TAG.search(text, at, partial=True)
                at = tag.start() if tag else len(text)
            else:
                blank = _BLANK.match(text, at)
                at = blank.end() if blank else at
                tag = _OPENING_TAG.match(text, at, partial=True)
            if tag is None or tag.partial:
                break
            at, self.is_open = tag.end(), not self.is_open
        self.skipped += at
        self.is_over = not self.is_open and at < len(text) and (tag is None or flush)
        self._held = "" if self.is_over else text[at:]
        return text[at:] if self.is_over else ""
