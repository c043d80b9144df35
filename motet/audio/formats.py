"""The formats by name, with their rates and media types."""

from typing import Literal, TypeAlias, get_args

from motet.errors import RequestError

Format: TypeAlias = Literal["mp3", "opus", "aac", "flac", "wav", "pcm", "mulaw", "alaw"]

FORMATS: tuple[Format, ...] = get_args(Format)
SAMPLE_RATES = (8000, 16000, 22050, 24000, 32000, 44100, 48000)

_RATES: dict[Format, tuple[int, ...]] = {
    "opus": (8000, 16000, 24000, 48000),
    "mulaw": (8000,),
    "alaw": (8000,),
}
_MEDIA_TYPES: dict[Format, str] = {
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "wav": "audio/wav",
    "pcm": "audio/pcm;rate={};channels=1",
    "mulaw": "audio/pcmu;rate={}",
    "alaw": "audio/pcma;rate={}",
}


def default_rate(format: Format) -> int:
    """Not the model's own rate: clients take 24 kHz for granted."""
    return 8000 if format in ("mulaw", "alaw") else 24000


def check_rate(format: Format, sample_rate: int) -> None:
    rates = _RATES.get(format, SAMPLE_RATES)
    if sample_rate not in rates:
        choices = ", ".join(map(str, rates))
        message = f"'sample_rate' {sample_rate} is not offered for {format}. Available: {choices}."
        raise RequestError("invalid_value", message, "sample_rate")


def content_type(format: Format, sample_rate: int) -> str:
    return _MEDIA_TYPES[format].format(sample_rate)
