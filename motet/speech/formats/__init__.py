"""Audio formats: 16-bit mono PCM goes in, and the bytes of one response or file come out."""

from motet.speech.formats.catalog import (
    FORMATS,
    SAMPLE_RATES,
    Format,
    check_rate,
    content_type,
    default_rate,
)
from motet.speech.formats.encoder import Encoder

__all__ = [
    "FORMATS",
    "SAMPLE_RATES",
    "Encoder",
    "Format",
    "check_rate",
    "content_type",
    "default_rate",
]
