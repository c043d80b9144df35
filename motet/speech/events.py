"""The events of an utterance, in the order in which its listener should get them."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

from motet.text.segment import Segment

FinishReason: TypeAlias = Literal["stop", "length", "guard"]
GuardReason: TypeAlias = Literal["silence", "overrun"]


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
    """Bytes in the caller's format. They are never empty."""

    data: bytes
    offset: float
    """The seconds of audio that came before these bytes."""
    seconds: float


@dataclass(frozen=True, slots=True)
class Usage:
    input_tokens: int
    """The positions of all prompts."""
    output_tokens: int
    """The autoregressive steps."""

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
Event: TypeAlias = SegmentStart | Audio | SegmentEnd | Flushed | Done
"""What the output stage gives a protocol."""
