"""Turns word times into the times of single characters, which ElevenLabs calls an alignment.

A word's characters share its time evenly, and the space after it fills the gap to the next word.
An alignment covers its audio to the very end, because Pipecat adds up their lengths as its clock.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from motet.speech.events import Audio, Done, Event, Words, WordTime

Alignment: TypeAlias = dict[str, list[str] | list[int] | list[float]]

_SPACES = re.compile(r"\s*")


class _Character(NamedTuple):
    text: str
    start_ms: int
    end_ms: int


class TextAlignment:
    """Times the characters of an HTTP request's text, counting from the start of the audio."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._end = 0.0
        self._position = 0
        self._characters: list[_Character] = []

    def add(self, event: Event) -> None:
        match event:
            case Audio():
                self._end = event.offset + event.seconds
            case Words():
                self._add_words(event)
            case Done():  # what is left of the text was not spoken
                self._characters += _spread(self._text[self._position :], self._end, self._end)

    def _add_words(self, event: Words) -> None:
        for word, until in _with_limits(event):
            end = word.position + len(word.written)
            space = _SPACES.match(self._text, end)
            assert space
            skipped = self._text[self._position : word.position]  # such as a tag
            self._characters += _spread(skipped, word.start, word.start)
            self._characters += _word_and_space(word, word.written, space[0], until)
            self._position = space.end()

    def take(self) -> Alignment | None:
        """Return the characters that have been added since the last call, if there are any."""
        characters, self._characters = self._characters, []
        if not characters:
            return None
        return {
            "characters": [each.text for each in characters],
            "character_start_times_seconds": [each.start_ms / 1000 for each in characters],
            "character_end_times_seconds": [each.end_ms / 1000 for each in characters],
        }


class SocketAlignment:
    """Times the characters of one context on a socket. Pipecat needs a space after each word.

    LiveKit counts from the start of the context, and asks for that with `sync_alignment`. Pipecat
    counts each alignment from the end of the previous one.
    """

    def __init__(self, from_start: bool) -> None:
        self._from_start = from_start
        self._origin_ms = 0

    def of(self, event: Words) -> Alignment:
        characters = [
            character
            for word, until in _with_limits(event)
            for character in _word_and_space(word, word.word, " " * word.ends_run, until)
        ]
        origin = self._origin_ms
        if not self._from_start:
            self._origin_ms = characters[-1].end_ms
        return {
            "chars": [each.text for each in characters],
            "charStartTimesMs": [each.start_ms - origin for each in characters],
            "charDurationsMs": [each.end_ms - each.start_ms for each in characters],
        }


def _with_limits(event: Words) -> Iterator[tuple[WordTime, float]]:
    """Pair each word with the time at which the next one starts, or the event's audio ends."""
    return zip(event.words, [*(word.start for word in event.words[1:]), event.until], strict=True)


def _word_and_space(word: WordTime, spelling: str, space: str, until: float) -> list[_Character]:
    end = word.end if space else until
    return _spread(spelling, word.start, end) + _spread(space, end, until)


def _spread(text: str, start: float, end: float) -> list[_Character]:
    step = (end - start) / max(1, len(text))
    edges = [round(1000 * (start + index * step)) for index in range(len(text))]
    return list(map(_Character, text, edges, [*edges[1:], round(1000 * end)]))
