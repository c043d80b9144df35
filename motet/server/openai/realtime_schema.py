"""What Realtime's clients send, and what it means to a server that only reads aloud."""

import re
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from motet.errors import RequestError, invalid
from motet.speech.request import MAX_INPUT, Options

MAX_METADATA_BYTES = 16 << 10

_FORMATS = {
    "audio/pcm": ("pcm", 24000),
    "audio/pcmu": ("mulaw", 8000),
    "audio/pcma": ("alaw", 8000),
}
# Clients tell a chat model to read verbatim, which would corrupt a style. The style follows one of
# these: Pipecat's, wyoming-openai's and the Agents SDK's.
_STYLE = re.compile(r"(?:Delivery instructions:|Delivery style:|add any other words\.)(.*)", re.S)
_REALTIME_NAMES = {
    "voice": "audio.output.voice",
    "speed": "audio.output.speed",
    "response_format": "audio.output.format",
    "sample_rate": "audio.output.format",
    "max_new_tokens": "max_output_tokens",
}
_ID = Field(default=None, max_length=512)


class _Object(BaseModel):
    """Unknown keys are dropped. Fields of type `Any` are checked by `Options`."""

    model_config = ConfigDict(strict=True)

    @classmethod
    def parse(cls, message: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(message)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            path = ".".join(map(str, first["loc"]))
            if first["type"] == "missing":
                raise RequestError("missing_parameter", f"'{path}' is required.", path) from None
            why = "it should be an object" if first["type"] == "model_type" else first["msg"]
            raise invalid(path, why.replace("Input should", "it should", 1)) from None


class _Format(_Object):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] | None = None
    rate: float | None = None


class _Output(_Object):
    format: _Format | None = None
    voice: Any = None
    speed: Any = None


class _Audio(_Object):
    output: _Output | None = None


class _Changes(_Object):
    instructions: str | None = Field(default=None, max_length=MAX_INPUT)
    output_modalities: list[str] | None = None
    max_output_tokens: Any = None
    audio: _Audio | None = None
    motet: dict[str, Any] | None = None


class _Session(_Changes):
    type: Literal["realtime"] | None = None


class _Part(_Object):
    type: Literal["input_text", "output_text", "text"]
    text: str


class Item(_Object):
    id: str | None = _ID
    role: str | None = None
    content: list[_Part] | None = None

    @property
    def texts(self) -> list[str]:
        parts = self.content if self.role == "user" else None
        return [part.text for part in parts or () if part.type == "input_text"]


class ResponseFields(_Changes):
    input: list[Item] | None = None
    metadata: dict[str, Any] | None = None

    def check_metadata(self) -> None:
        if len(pydantic_core.to_json(self.metadata)) > MAX_METADATA_BYTES:
            raise invalid("response.metadata", f"it is over {MAX_METADATA_BYTES >> 10} KiB")


class SessionUpdate(_Object):
    session: _Session


class ItemCreate(_Object):
    item: Item


class ResponseCreate(_Object):
    response: ResponseFields | None = None


class ItemTruncate(_Object):
    item_id: str = Field(max_length=512)
    content_index: Literal[0] = 0
    audio_end_ms: int = Field(ge=0)


class ResponseCancel(_Object):
    response_id: str | None = _ID


@dataclass(frozen=True, slots=True)
class Settings:
    """The settings of a session or a response. They are valid only once `options` accepts them."""

    instructions: str = ""
    max_output_tokens: Any = "inf"
    voice: Any = "default"
    speed: Any = None
    """With None, the voice's own speed applies."""
    format: str = "audio/pcm"
    motet: dict[str, Any] = field(default_factory=dict)
    model: str | None = None
    """This comes from the URL, and `motet.model` overrides it."""

    def merged(self, changes: _Changes, root: str) -> Self:
        if changes.output_modalities is not None and "audio" not in changes.output_modalities:
            raise invalid(
                f"{root}.output_modalities", "this server makes only audio, so include 'audio'"
            )
        output = (changes.audio and changes.audio.output) or _Output()
        format = (output.format and output.format.type) or self.format
        rate = _FORMATS[format][1]
        if output.format and output.format.rate not in (None, rate):
            raise invalid(f"{root}.audio.output.format.rate", f"{format} needs a rate of {rate}")
        for name in _REALTIME_NAMES.keys() & (changes.motet or {}):
            raise invalid(f"{root}.motet.{name}", f"set '{_REALTIME_NAMES[name]}' instead")
        given: dict[str, Any] = {
            "instructions": changes.instructions,
            "max_output_tokens": changes.max_output_tokens,
            "voice": output.voice,
            "speed": output.speed,
            "format": format,
            "motet": _without_nulls(self.motet | (changes.motet or {})),
        }
        return replace(self, **_without_nulls(given))

    def options(self) -> Options:
        style = _STYLE.search(self.instructions)
        limit = self.max_output_tokens
        return Options.parse(
            {
                "model": self.model,
                "instructions": style[1].strip() if style else None,
                **self.motet,
                "voice": self.voice,
                "speed": self.speed,
                "response_format": _FORMATS[self.format][0],
                "sample_rate": _FORMATS[self.format][1],
                "max_new_tokens": None if limit == "inf" else limit,
            }
        )

    def without_unknown(self, options: Options) -> Self:
        """Drop the unknown fields, so that what a session remembers stays bounded."""
        unknown = set(options.unknown_fields)
        return replace(self, motet={k: v for k, v in self.motet.items() if k not in unknown})

    def locate(self, error: RequestError, root: str) -> RequestError:
        """Return the same error, with `param` as the path to the field in the client's event."""
        if not (name := error.param):
            return error
        if name in _REALTIME_NAMES:
            name = _REALTIME_NAMES[name]
        elif name in self.motet or name not in ("instructions", "input"):
            name = f"motet.{name}"
        return RequestError(error.code, error.message, f"{root}.{name}")

    def describe(self) -> dict[str, Any]:
        format: dict[str, Any] = {"type": self.format}
        if self.format == "audio/pcm":  # G.711 has no choice of rate, and so no such field
            format["rate"] = _FORMATS[self.format][1]
        speed = 1.0 if self.speed is None else self.speed
        return {
            "output_modalities": ["audio"],
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "audio": {"output": {"format": format, "voice": self.voice, "speed": speed}},
            "motet": self.motet,
        }


def _without_nulls(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if value is not None}
