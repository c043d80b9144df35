"""The events of an utterance, in the order in which its listener should get them."""

from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from motet.text.segment import Segment

FinishReason: TypeAlias = Literal["stop", "length", "guard"]
GuardReason: TypeAlias = Literal["silence", "overrun", "early_stop"]


@dataclass(frozen=True, slots=True)
class SegmentStart:
    """The model has made the first sound of a segment."""

    index: int
    segment: Segment


@dataclass(frozen=True, slots=True)
class SegmentEnd:
    index: int
    finish_reason: FinishReason


@dataclass(frozen=True, slots=True)
class Flushed:
    """All the text that was written before a flush has been spoken."""


@dataclass(frozen=True, slots=True)
class Silence:
    """A pause that the text asks for. The request's `speed` does not change its length."""

    seconds: float


@dataclass(frozen=True, slots=True)
class Audio:
    """A piece of audio in the caller's format. It is never empty."""

    data: bytes
    offset: float
    """The seconds of audio that came before these bytes."""
    seconds: float


@dataclass(frozen=True, slots=True)
class WordTime:
    """When a word is heard. The times are approximate."""

    word: str
    """The caller's own spelling, with its punctuation and without tags."""
    start: float
    end: float
    """Seconds from the start of the audio."""
    position: int
    """The index of the word's first character in the caller's text."""
    written: str = field(repr=False)
    """The caller's text from there to the word's end. It differs if a tag is inside the word."""
    ends_run: bool = field(repr=False)
    """This is false if the segment's next word follows with no space, as in Chinese."""


@dataclass(frozen=True, slots=True)
class Words:
    """The times of the next words. They follow those words' audio, unless that is a whole file."""

    words: list[WordTime]
    until: float
    """All the words that start before this time have now been given."""

    def as_dicts(self) -> list[dict[str, object]]:
        return [
            {"word": w.word, "start_ms": round(1000 * w.start), "end_ms": round(1000 * w.end)}
            for w in self.words
        ]


@dataclass(frozen=True, slots=True)
class Usage:
    input_tokens: int
    """The number of positions in all prompts."""
    output_tokens: int
    """The number of autoregressive steps."""

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.input_tokens + other.input_tokens, self.output_tokens + other.output_tokens
        )

    def as_dict(self) -> dict[str, int]:
        spent, made = self.input_tokens, self.output_tokens
        return {"input_tokens": spent, "output_tokens": made, "total_tokens": spent + made}


@dataclass(frozen=True, slots=True)
class Done:
    """The last event, unless the utterance fails or is cancelled."""

    finish_reason: FinishReason
    usage: Usage


UtteranceEvent: TypeAlias = SegmentStart | bytes | Silence | SegmentEnd | Flushed
"""What an utterance gives the output stage. Bytes are 16-bit mono PCM at the model's rate."""
Event: TypeAlias = SegmentStart | Audio | Words | SegmentEnd | Flushed | Done
"""What the output stage gives a protocol."""
