"""Decides what a voice may be called, and when two names are the same."""

import unicodedata

MAX_LENGTH = 64
RULE = (
    f"use 1 to {MAX_LENGTH} letters or digits of any script. "
    "After the first one, spaces and . _ - ' ( ) are allowed too"
)

_MAX_BYTES = 240  # with its suffix, a name must fit a file name of 255 bytes
_PUNCTUATION = frozenset(" ._-'’()·・\u200c\u200d")  # the last two join letters, as in Persian


def to_id(name: str) -> str:
    """Return the form in which a name is shown: in lower case, with single spaces."""
    return " ".join(_normalize(_normalize(name).lower()).split())


def to_key(name: str) -> str:
    """Return the form in which names are compared. It is also the stem of the voice's file."""
    return _normalize(to_id(name).casefold())


def is_valid(name: str) -> bool:
    """Return whether a voice may have this name. No valid name is a path or a hidden file."""
    key = to_key(name)
    return (
        key[:1].isalnum()
        and len(to_id(name)) <= MAX_LENGTH
        and all(c in _PUNCTUATION or unicodedata.category(c)[0] in "LMN" for c in key)
        and len(key.encode()) <= _MAX_BYTES
    )


def _normalize(text: str) -> str:
    return unicodedata.normalize("NFKC", text)
