"""Validates the requests of every transport. It knows nothing about any model."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from motet.audio.formats import (
    SAMPLE_RATES,
    AudioSpec,
    Format,
    check_bit_rate,
    check_rate,
    default_rate,
)
from motet.errors import RequestError, explain, invalid
from motet.models.prompt import MOST_SPEAKERS
from motet.text.invisible import mark_lost_halves
from motet.text.tags import LONGEST_PAUSE
from motet.voices.settings import MAX_NOTE, Language, Note, Pronunciations, Speed, Volume

MAX_INPUT = 20_000
MAX_TURNS = 500

_ALIASES = {"speaker": "voice", "instruct": "instructions", "token_count": "duration_tokens"}
_CLIP_KEYS = ("audio_path", "audio", "ref_audio", "data")
# To drop one of these would change the result, so they are refused and not ignored.
_REFUSED = frozenset(
    {
        "speaker_embedding",
        "ref_audio_2",
        "vq_codes",
        "stage_params",
        "ambient_sound",
        "duration_seconds",
    }
)
_REFUSED_WHEN_TRUE = frozenset({"ignore_eos"})
_LARGEST_EXACT_FLOAT = 2**53
_AGENTS_SDK_PROMPT = "You will receive partial sentences."

_Temperature = Annotated[float, Field(ge=0, le=2)]
_TopK = Annotated[int, Field(ge=-1)]
_TopP = Annotated[float, Field(gt=0, le=1)]
_Count = Annotated[int, Field(ge=1)]


def _mend(text: object) -> object:
    return mark_lost_halves(text) if isinstance(text, str) else text


class Reference(BaseModel):
    """The clip of one speaker."""

    model_config = ConfigDict(strict=True, frozen=True, use_attribute_docstrings=True)

    audio_path: str
    """A clip of 1 to 30 s, as base64 or a `data:` URI."""
    text: Note | None = None
    """The clip's transcript."""


class Options(BaseModel):
    """How a text is spoken. A field that is left out takes the checkpoint's default."""

    model_config = ConfigDict(
        strict=True, frozen=True, allow_inf_nan=False, extra="allow", use_attribute_docstrings=True
    )

    model: str | None = None
    """A checkpoint from `/v1/models`. With another name, such as `tts-1`, the voice decides."""
    voice: str = Field("default", max_length=MAX_NOTE)
    """A stored voice, a preset or one of OpenAI's names; also `speaker`, or `{"id": name}`."""
    instructions: Note | None = None
    """The style, which VoiceDesign adds to the voice's description; also `instruct`."""
    response_format: Format = "pcm"
    """The audio format."""
    sample_rate: int | None = Field(None, json_schema_extra={"enum": [*SAMPLE_RATES, None]})
    """In Hz: 24000 by default, and 8000 for `mulaw` and `alaw`."""
    bit_rate: int | None = None
    """In bit/s, for `mp3` (64000 by default), `opus` (48000) and `aac` (64000)."""
    channels: int = Field(1, ge=1, le=2)
    """Every supported model is mono, so 2 is refused."""
    speed: Speed = 1.0
    """The tempo. The pitch does not change."""
    volume: Volume = 1.0
    """A factor on the amplitude. A limiter keeps loud peaks from clipping."""
    language: Language = "auto"
    """`auto`, an English name or an ISO code."""
    text_format: Literal["markdown", "plain"] = "markdown"
    """`markdown` reads Markdown, SSML, pauses and emoji as markup. `plain` cleans nothing."""
    pronunciations: Pronunciations | None = None
    """Whole words, and what is said in their place, such as `{"nginx": "engine x"}`."""
    ref_audio: str | None = None
    """A clip of 1 to 30 s to clone, as base64 or a `data:` URI; also a list of one `references`."""
    ref_text: Note | None = None
    """The clip's transcript."""
    references: Annotated[list[Reference], Field(max_length=MOST_SPEAKERS)] | None = None
    """MOSS-TTSD takes one for each of `[S1]`, `[S2]` and so on. Other models take only one."""
    x_vector_only_mode: bool | None = None
    """Clone from the speaker embedding alone. True when there is no transcript."""
    task_type: str | None = Field(None, max_length=100)
    """`CustomVoice`, `VoiceDesign` or `Base`. It chooses a Qwen checkpoint of that kind."""
    non_streaming_mode: bool | None = None
    """Qwen's prompt layout. It has no effect on how audio is delivered."""
    duration_tokens: _Count | None = None
    """The target length in frames, before `speed`; also `token_count`. Turns splitting off."""
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    """Fixes every random choice."""
    temperature: _Temperature | None = None
    """How much sampling varies. 0 always takes the likeliest code, as `do_sample: false` does."""
    top_k: _TopK | None = None
    """Samples among this many of the likeliest codes. 0 and -1 turn that limit off."""
    top_p: _TopP | None = None
    """Samples among the likeliest codes up to this total probability. 1 turns that off."""
    repetition_penalty: Annotated[float, Field(gt=0, le=2)] | None = None
    """Makes codes that have been used less likely. 1 turns that off."""
    subtalker_temperature: _Temperature | None = None
    """`temperature` of Qwen's code predictor."""
    subtalker_top_k: _TopK | None = None
    """`top_k` of Qwen's code predictor."""
    subtalker_top_p: _TopP | None = None
    """`top_p` of Qwen's code predictor."""
    max_new_tokens: _Count | None = None
    """The most autoregressive steps, summed over segments."""
    frames_per_character: Annotated[float, Field(gt=0, le=10)] | None = None
    """Ends each segment after this many frames for each character. It is for load tests."""
    word_timestamps: bool = False
    """Report when each word is spoken. Over HTTP, this needs `stream_format: "sse"`."""
    raw: bool = False
    """Exactly one generation: no cleaning, splitting, trimming, padding, retry or guard."""

    @classmethod
    def parse(cls, body: object) -> Self:
        """Validate decoded JSON, in any spelling that clients use. Raises `RequestError`."""
        if not isinstance(body, Mapping):
            raise RequestError("invalid_json", "The request must be a JSON object.")
        try:
            options = cls.model_validate(_respell(body))
        except ValidationError as error:
            raise explain(error) from None
        options._check()
        return options

    @property
    def rate(self) -> int:
        """The sample rate of the response."""
        return self.sample_rate or default_rate(self.response_format)

    @property
    def audio_spec(self) -> AudioSpec:
        return AudioSpec(self.response_format, self.rate, self.speed, self.volume, self.bit_rate)

    @property
    def unknown_fields(self) -> tuple[str, ...]:
        return tuple(self.model_extra or ())

    def without_bulk(self) -> Self:
        """Drop the fields that may take megabytes. Nothing reads them after they are resolved."""
        is_bulky = self.ref_audio is not None or self.pronunciations or self.model_extra
        if not is_bulky and len(self.model or "") <= MAX_NOTE:
            return self
        kept = vars(self) | dict.fromkeys(("ref_audio", "references", "model", "pronunciations"))
        return self.model_construct(**kept)

    def _check(self) -> None:
        if self.sample_rate is not None:
            check_rate(self.response_format, self.sample_rate)
        if self.bit_rate is not None:
            check_bit_rate(self.response_format, self.rate, self.bit_rate)
        if self.ref_text and self.ref_audio is None:
            raise invalid("ref_text", "it is the transcript of 'ref_audio', which is missing")
        if len({each.text is None for each in self.references or ()}) > 1:
            raise invalid("references", "give 'text' for every clip, or for none")
        if self.raw and self.pronunciations:
            raise invalid(
                "pronunciations", "'raw' changes nothing in the text, so send only one of them"
            )


class Turn(BaseModel):
    """What one speaker of a dialogue says. A field that is left out is the request's."""

    model_config = ConfigDict(
        strict=True, frozen=True, allow_inf_nan=False, extra="forbid", use_attribute_docstrings=True
    )

    input: Annotated[str, Field(min_length=1, max_length=MAX_INPUT), BeforeValidator(_mend)]
    voice: Note | None = None
    instructions: Note | None = None
    pause_after: Annotated[float, Field(ge=0, le=LONGEST_PAUSE)] | None = None
    """Seconds of silence. The default is 0.3, and nothing after the last turn."""


class SpeechRequest(Options):
    """A text, and how it is spoken. Unknown fields are ignored, and named in the response."""

    model_config = ConfigDict(
        json_schema_extra={"oneOf": [{"required": ["input"]}, {"required": ["turns"]}]}
    )

    input: Annotated[str, Field(max_length=MAX_INPUT), BeforeValidator(_mend)] = ""
    """The text to speak."""
    turns: Annotated[list[Turn], Field(min_length=1, max_length=MAX_TURNS)] | None = None
    """A dialogue, which takes the place of `input`."""
    response_format: Format = "mp3"
    """The audio format. `pcm` has the lowest delay."""
    stream: bool = True
    """If false, the reply is a whole file. That is the default for `flac` as plain bytes."""
    stream_format: Literal["audio", "sse"] = "audio"
    """Whether the audio comes as plain bytes or as server-sent events."""

    @property
    def text(self) -> str:
        """All that is to be spoken."""
        return "".join(turn.input for turn in self.turns) if self.turns else self.input

    @property
    def is_streamed(self) -> bool:
        """Whether the reply is a stream. FLAC is not by default, as readers need its length."""
        if self.response_format == "flac" and self.stream_format == "audio":
            return self.stream and "stream" in self.model_fields_set
        return self.stream

    def _check(self) -> None:
        super()._check()
        if self.turns:
            self._check_dialogue()
        elif "input" not in self.model_fields_set:
            raise RequestError("missing_parameter", "'input' is required.", "input")
        elif not self.input:
            raise invalid("input", "it is empty, so give a text to speak")
        if self.stream_format == "sse" and not self.stream:
            raise invalid("stream_format", "sse needs 'stream' to be true")
        if self.word_timestamps and self.stream_format != "sse":
            raise invalid("stream_format", "plain bytes cannot carry 'word_timestamps', so use sse")

    def _check_dialogue(self) -> None:
        if "input" in self.model_fields_set:
            raise invalid("turns", "it takes the place of 'input', so give only one of them")
        if self.raw or self.duration_tokens:
            raise invalid("turns", "a dialogue cannot have 'raw' or 'duration_tokens'")
        if self.references:
            raise invalid("references", "with 'turns', store each clip and name it in 'voice'")
        if len(self.text) > MAX_INPUT:
            message = f"'turns' has more than {MAX_INPUT:,} characters. Send it in parts."
            raise RequestError("input_too_long", message, "turns")


def _respell(body: Mapping[str, Any]) -> dict[str, Any]:
    """Give each field its one spelling, and drop the values that count as not given."""
    fields: dict[str, Any] = {}
    extra = body.get("extra_params")
    if extra is not None and not isinstance(extra, Mapping):
        raise invalid("extra_params", "it should be an object")
    for key, given in (*body.items(), *(extra or {}).items()):
        if given is None or key == "extra_params":
            continue
        for name, value in _meanings(key, given):
            if fields.setdefault(name, value) is not value and fields[name] != value:
                raise invalid(name, f"'{key}' gives it a second, different value, so send only one")
    if fields.pop("do_sample", True) is False:
        if fields.get("temperature", 0) != 0:
            raise invalid("temperature", "'do_sample: false' means a temperature of 0")
        fields["temperature"] = 0
    return fields


def _meanings(key: str, value: Any) -> list[tuple[str, Any]]:
    """Return the fields that one key of a request sets."""
    if key in _REFUSED or (key in _REFUSED_WHEN_TRUE and value):
        raise RequestError("unsupported_parameter", f"'{key}' is not supported. Leave it out.", key)
    name = _ALIASES.get(key, key)
    match name, value:
        case "voice", {"id": str(id)}:
            return [(name, id)]
        case "instructions" | "ref_text", str() if not value.strip():
            return []
        case "instructions", str() if value.startswith(_AGENTS_SDK_PROMPT):
            return []
        case _, float() if value.is_integer() and abs(value) <= _LARGEST_EXACT_FLOAT:
            value = int(value)  # JSON has one type of number, and many encoders write 1 as 1.0
        case "ssml", bool():
            return []  # SSML is always read.
        case "response_format", "ulaw":
            return [(name, "mulaw")]
        case "references", _:
            return _references(value)
        case "do_sample", _ if not isinstance(value, bool):
            raise invalid(name, "it should be a valid boolean")
    return [] if key in _REFUSED_WHEN_TRUE else [(name, value)]


def _references(references: object) -> list[tuple[str, Any]]:
    """Make the first item `ref_audio` and `ref_text`. Keep `references` only if it has several."""
    if not (
        isinstance(references, list | tuple)
        and len(references) <= MOST_SPEAKERS
        and all(isinstance(item, dict) for item in references)
    ):
        raise invalid("references", f"it should be a list of at most {MOST_SPEAKERS} objects")
    meanings = [_reference(item) for item in references]
    if len(meanings) < 2:
        return meanings[0] if meanings else []
    fields = [dict(each) for each in meanings]
    items = [{"audio_path": each["ref_audio"], "text": each.get("ref_text")} for each in fields]
    return [("references", items), *meanings[0]]


def _reference(item: dict[str, Any]) -> list[tuple[str, Any]]:
    given = {key: value for key, value in item.items() if value is not None}
    if "vq_codes" in given:
        raise RequestError(
            "unsupported_parameter",
            "'vq_codes' is not supported. Send the clip in 'audio_path'.",
            "references",
        )
    clips = [("ref_audio", given[key]) for key in _CLIP_KEYS if key in given]
    if not clips:
        raise invalid("references", "its item needs base64 or a data URI in 'audio_path'")
    return clips + _meanings("ref_text", given.get("text", ""))
