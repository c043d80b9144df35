"""Lists the audio formats, with their sample rates, bit rates and media types."""

from dataclasses import dataclass
from typing import Literal, TypeAlias, get_args

from motet.errors import RequestError, invalid

Format: TypeAlias = Literal["mp3", "opus", "aac", "flac", "wav", "pcm", "mulaw", "alaw"]
Encoding: TypeAlias = Literal["s16", "f32", "mulaw", "alaw"]
"""How one sample is written in a format without compression."""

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
_DEFAULT_BIT_RATES: dict[Format, int] = {"mp3": 64_000, "opus": 48_000, "aac": 64_000}
# In kbit/s. MP3 has one list for each version of MPEG, and the sample rate decides the version.
_MPEG_1 = (32, 40, 48, 56, 64, 80, 96, 112, 128, 160, 192, 224, 256, 320)
_MPEG_2 = (8, 16, 24, 32, 40, 48, 56, 64, 80, 96, 112, 128, 144, 160)
_MPEG_2_5 = _MPEG_2[:8]


@dataclass(frozen=True, slots=True)
class AudioSpec:
    """The audio that a caller wants to receive."""

    format: Format = "pcm"
    sample_rate: int = 24_000
    speed: float = 1.0
    volume: float = 1.0
    bit_rate: int | None = None
    """The bit/s of `mp3`, `opus` or `aac`. With None, the format's default applies."""
    encoding: Encoding = "s16"
    """How `pcm` and `wav` write each sample."""

    @property
    def content_type(self) -> str:
        return content_type(self.format, self.sample_rate)

    @property
    def is_compressed(self) -> bool:
        return self.format in ("mp3", "opus", "aac", "flac")


def default_rate(format: Format) -> int:
    """Return the format's default rate. It is not the model's, because clients assume 24 kHz."""
    return 8000 if format in ("mulaw", "alaw") else 24000


def default_bit_rate(format: Format, sample_rate: int) -> int:
    """Return 0 for a format that has no bit rate to choose."""
    return min(_DEFAULT_BIT_RATES.get(format, 0), 4 * sample_rate)


def check_rate(format: Format, sample_rate: int) -> None:
    rates = _RATES.get(format, SAMPLE_RATES)
    if sample_rate not in rates:
        choices = ", ".join(map(str, rates))
        message = f"'sample_rate' {sample_rate} is not offered for {format}. Available: {choices}."
        raise RequestError("invalid_value", message, "sample_rate")


def check_bit_rate(format: Format, sample_rate: int, bit_rate: int) -> None:
    """Refuse a bit rate that the codec would replace with another, or fail on."""
    if format not in _DEFAULT_BIT_RATES:
        raise invalid("bit_rate", f"only mp3, opus and aac have one, and the format is {format}")
    if format == "mp3":
        kilobits = _MPEG_1 if sample_rate > 24000 else _MPEG_2 if sample_rate > 8000 else _MPEG_2_5
        rates = [1000 * rate for rate in kilobits]
        if bit_rate not in rates:
            choices = ", ".join(map(str, rates))
            raise invalid("bit_rate", f"mp3 at {sample_rate} Hz takes one of {choices} bit/s")
        return
    most = 256_000 if format == "opus" else 6 * sample_rate
    if not 8000 <= bit_rate <= most:
        raise invalid("bit_rate", f"{format} at {sample_rate} Hz takes 8000 to {most} bit/s")


def content_type(format: Format, sample_rate: int) -> str:
    return _MEDIA_TYPES[format].format(sample_rate)
