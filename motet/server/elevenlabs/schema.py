"""What ElevenLabs' clients send, and what it means to motet."""

import re
from typing import Any

from pydantic import ConfigDict, Field

from motet.audio.formats import AudioSpec, Format, check_bit_rate, check_rate
from motet.errors import invalid
from motet.server.dialects import Fields, Translation, renaming
from motet.server.sockets.contexts import MAX_ID_LENGTH

PREFIX = "/v1/text-to-speech/{voice}"

_FORMATS: dict[str, Format] = {
    "mp3": "mp3",
    "opus": "opus",
    "pcm": "pcm",
    "wav": "wav",
    "ulaw": "mulaw",
    "alaw": "alaw",
}
_OUTPUT_FORMAT = re.compile(rf"({'|'.join(_FORMATS)})_([0-9]{{4,5}})(?:_([0-9]{{1,3}}))?")
_NAMES = {
    "model": "model_id",
    "input": "text",
    "language": "language_code",
    "speed": "voice_settings.speed",
    "voice": "voice_id",
}


class Query(Fields):
    """The query of a route. Only the sockets use more than `output_format`."""

    model_config = ConfigDict(strict=False)  # every value is a string

    output_format: str = "mp3_44100_128"
    model_id: str | None = None
    language_code: str | None = None
    seed: int | None = None
    auto_mode: bool = False
    sync_alignment: bool = False

    def spec(self) -> AudioSpec:
        if not (parts := _OUTPUT_FORMAT.fullmatch(self.output_format)):
            examples = "mp3_44100_128, opus_48000_64, pcm_24000, wav_24000 or ulaw_8000"
            raise invalid("output_format", f"it should be like {examples}")
        format, rate, bit_rate = _FORMATS[parts[1]], int(parts[2]), None
        with renaming(sample_rate="output_format", bit_rate="output_format"):
            check_rate(format, rate)
            if parts[3]:
                check_bit_rate(format, rate, bit_rate := 1000 * int(parts[3]))
        return AudioSpec(format, rate, bit_rate=bit_rate)


class _VoiceSettings(Fields):
    speed: float | None = None


class Body(Fields):
    """A request over HTTP, or a message on a socket."""

    text: str | None = None
    model_id: Any = None
    language_code: str | None = None
    seed: int | None = None
    voice_settings: _VoiceSettings | None = None
    motet: dict[str, Any] | None = None
    """The fields of motet's own speech request."""

    def translate(self, voice: str, query: Query, timed: bool) -> Translation:
        settings = self.voice_settings or _VoiceSettings()
        fields = {
            "model": self.model_id if isinstance(self.model_id, str) else query.model_id,
            "language": self.language_code or query.language_code,
            "seed": query.seed if self.seed is None else self.seed,
            "speed": settings.speed,
            **(self.motet or {}),
            "voice": voice,
            "word_timestamps": timed,
        }
        ignored = [*query.unknown, *self.unknown, *settings.unknown]
        return Translation(fields, query.spec(), ignored, _NAMES)


class SocketMessage(Body):
    context_id: str | None = Field(None, max_length=MAX_ID_LENGTH)
    flush: bool | None = None
    close_context: bool | None = None
    close_socket: bool | None = None
