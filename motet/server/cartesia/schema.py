"""What Cartesia's clients send, and what it means to motet."""

from typing import Any, Literal

from pydantic import Field, field_validator

from motet.audio.formats import AudioSpec, Encoding, check_bit_rate, check_rate
from motet.errors import RequestError, invalid
from motet.models.prompt import Capabilities
from motet.server.dialects import Fields, Translation, renaming
from motet.server.sockets.contexts import MAX_ID_LENGTH
from motet.speech.service import SpeechService

_ENCODINGS: dict[str, Encoding] = {
    "pcm_s16le": "s16",
    "pcm_f32le": "f32",
    "pcm_mulaw": "mulaw",
    "pcm_alaw": "alaw",
}
_SPEEDS = {"slow": 0.8, "normal": 1.0, "fast": 1.25}
_SILENT_TAGS = frozenset({"emotion", "speed", "volume", "laughter"})
_NAMES = {
    "model": "model_id",
    "input": "transcript",
    "speed": "generation_config.speed",
    "volume": "generation_config.volume",
}


class GenerationConfig(Fields):
    speed: float | None = None
    volume: float | None = None
    emotion: str | None = Field(default=None, max_length=100)

    def style(self, capabilities: Capabilities) -> dict[str, Any]:
        """Return motet's fields. On a model with no presets, instructions change who speaks."""
        takes_mood = "instructions" in capabilities.supports and capabilities.voices
        instructions = f"Sound {self.emotion}." if self.emotion and takes_mood else None
        return {"speed": self.speed, "volume": self.volume, "instructions": instructions}


class Input(Fields):
    """The fields that count in every message of a context."""

    context_id: str | None = Field(default=None, max_length=MAX_ID_LENGTH)
    transcript: str | None = None
    more: bool | None = Field(None, alias="continue")
    flush: bool | None = None
    cancel: bool | None = None
    max_buffer_delay_ms: float | None = Field(None, ge=0, le=60_000)
    generation_config: GenerationConfig | None = None


class _Voice(Fields):
    mode: str | None = None
    id: str | None = None


class _OutputFormat(Fields):
    container: Literal["raw", "wav", "mp3"]
    encoding: Literal["pcm_s16le", "pcm_f32le", "pcm_mulaw", "pcm_alaw"] | None = None
    sample_rate: int
    bit_rate: int | None = None

    def spec(self) -> AudioSpec:
        with renaming(sample_rate="output_format.sample_rate", bit_rate="output_format.bit_rate"):
            check_rate("pcm", self.sample_rate)
            if self.container == "mp3":
                if self.bit_rate is not None:
                    check_bit_rate("mp3", self.sample_rate, self.bit_rate)
                return AudioSpec("mp3", self.sample_rate, bit_rate=self.bit_rate)
        encoding = _ENCODINGS[self.encoding or "pcm_s16le"]
        return AudioSpec(
            "wav" if self.container == "wav" else "pcm", self.sample_rate, encoding=encoding
        )


class Generation(Input):
    """A request over HTTP, or the first message of a context."""

    model_id: Any = None
    voice: _Voice
    output_format: _OutputFormat
    language: str | None = None
    speed: Literal["slow", "normal", "fast"] | None = None
    add_timestamps: bool | None = None
    add_phoneme_timestamps: bool | None = None
    motet: dict[str, Any] | None = None
    """The fields of motet's own speech request."""

    @field_validator("voice", mode="before")
    @classmethod
    def _take_bare_id(cls, voice: object) -> object:
        return {"id": voice} if isinstance(voice, str) else voice

    async def translate(self, service: SpeechService, in_messages: bool) -> Translation:
        """Translate the request. Only a reply `in_messages` has word times, and it must be raw."""
        self._check(in_messages)
        config = self.generation_config or GenerationConfig()
        ignored = [*self.unknown, *self.voice.unknown, *config.unknown]
        model = self.model_id if isinstance(self.model_id, str) else None
        choice = {"model": model, **(self.motet or {}), "voice": self.voice.id}
        style = config.style(await service.capabilities_for(choice))
        if config.speed is None and self.speed:
            style["speed"] = _SPEEDS[self.speed]
        if config.emotion and not style["instructions"]:
            ignored.append("emotion")
        if self.add_timestamps and not in_messages:
            ignored.append("add_timestamps")
        fields = {
            "language": self.language,
            **style,
            **choice,
            "word_timestamps": bool(self.add_timestamps and in_messages),
        }
        return Translation(fields, self.output_format.spec(), ignored, _NAMES, _SILENT_TAGS)

    def _check(self, in_messages: bool) -> None:
        if self.voice.mode not in (None, "id"):
            message = "A voice is chosen only by its id. Store a clip with POST /voices/clone."
            raise RequestError("unsupported_parameter", message, "voice")
        if self.voice.id is None:
            raise RequestError("missing_parameter", "'voice.id' is required.", "voice.id")
        if self.add_phoneme_timestamps:
            message = "Only words are timed, not phonemes. Use 'add_timestamps'."
            raise RequestError("unsupported_parameter", message, "add_phoneme_timestamps")
        if in_messages and self.output_format.container != "raw":
            raise invalid(
                "output_format.container", "use raw, because only /tts/bytes takes the others"
            )
