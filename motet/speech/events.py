"""What an utterance yields. A *sentence* is one generation in it, however long its text."""

from dataclasses import dataclass
from typing import Literal, TypeAlias

FinishReason: TypeAlias = Literal["stop", "length", "guard"]
GuardReason: TypeAlias = Literal["silence", "overrun"]


@dataclass(frozen=True, slots=True)
class SegmentStart:
    """Its first audio follows at once."""

    index: int
    text: str


@dataclass(frozen=True, slots=True)
class SegmentEnd:
    index: int
    finish_reason: FinishReason


@dataclass(frozen=True, slots=True)
class Flushed:
    """All that was written before a flush has been spoken."""


Event: TypeAlias = bytes | SegmentStart | SegmentEnd | Flushed
"""Bytes are signed 16-bit mono PCM at the model's rate, and never empty."""
