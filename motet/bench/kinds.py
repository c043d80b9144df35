"""The kinds of request that a load can send, and how they are written: `@mp3@sse@speed=1.1`."""

import contextlib
import json
from dataclasses import dataclass, replace
from typing import Any, Literal, TypeAlias, get_args

from motet.audio.formats import FORMATS
from motet.errors import MotetError

Clone: TypeAlias = Literal["cached", "fresh"]
Transport: TypeAlias = Literal["http", "sse", "file", "socket", "realtime", "cartesia"]

SOCKETS: tuple[Transport, ...] = ("socket", "realtime", "cartesia")
_COUNTS = ("sentences", "characters", "words_per_second")


@dataclass(frozen=True, slots=True)
class Kind:
    """One kind of request. The default is one sentence over HTTP, as the workload describes it."""

    name: str = ""
    """The traits as they were written."""
    transport: Transport = "http"
    clone: Clone | None = None
    raw: bool = False
    """The length is forced with `raw`, whatever the workload says."""
    sentences: int = 1
    characters: int | None = None
    """The text is as many sentences as fit in this many characters."""
    by_sentence: bool = False
    """A socket gets one message for each sentence, instead of one for each word."""
    words_per_second: int | None = None
    """How fast a socket gets its text. With None, the messages are sent without a pause."""
    fields: tuple[tuple[str, Any], ...] = ()
    """More request fields."""

    @property
    def has_listener(self) -> bool:
        """Whether the audio is played as it arrives."""
        return self.transport != "file"


def parse_kind(text: str) -> Kind:
    """Read traits, each of which begins with `@`."""
    kind = Kind(text)
    for trait in text.split("@")[1:]:
        kind = _with_trait(kind, trait)
    if (kind.by_sentence or kind.words_per_second) and kind.transport not in SOCKETS:
        raise MotetError(
            f"The level traits {text!r} say how a socket gets its text. "
            "Add @socket, @realtime or @cartesia."
        )
    return kind


def _with_trait(kind: Kind, trait: str) -> Kind:
    name, has_value, value = trait.partition("=")
    change: dict[str, Any]
    if trait in FORMATS:
        change = {"fields": (*kind.fields, ("response_format", trait))}
    elif trait in get_args(Transport):
        change = {"transport": trait}
    elif trait in get_args(Clone):
        change = {"clone": trait}
    elif trait in ("raw", "by_sentence"):
        change = {trait: True}
    elif name in _COUNTS:
        if not value.isdecimal() or int(value) == 0:
            raise MotetError(f"The level trait @{trait} needs a whole number, as in @{name}=20.")
        change = {name: int(value)}
    elif name and has_value:
        change = {"fields": (*kind.fields, (name, _json_or_text(value)))}
    else:
        words = (*FORMATS, *get_args(Transport), *get_args(Clone), "raw", "by_sentence")
        known = ", ".join([*words, *(f"{count}=N" for count in _COUNTS)])
        raise MotetError(
            f"The level trait @{trait} is unknown. Use one of {known}, "
            "or FIELD=VALUE for a request field."
        )
    return replace(kind, **change)


def _json_or_text(value: str) -> object:
    with contextlib.suppress(ValueError):
        return json.loads(value)
    return value
