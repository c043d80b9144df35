"""The voices of one model: its presets, and those in the store that it can use."""

import asyncio
import time
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from motet.audio import clips
from motet.errors import RequestError, explain, invalid
from motet.models.prompt import Capabilities
from motet.voices.store import MAX_NOTE, NAME, Voice, VoiceStore

OPENAI_VOICES = frozenset(
    "alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse".split()  # noqa: SIM905
)
_FAVOURITE_PRESET = "ryan"
_NAMES_SHOWN = 30
_TYPES = {"audio_sample": "audio_sample", "prompt": "prompt", "preset": "alias"}

_Note = Annotated[str, Field(max_length=MAX_NOTE)]


class _Notes(BaseModel):
    model_config = ConfigDict(strict=True)

    prompt: _Note | None
    preset: _Note | None
    ref_text: _Note | None
    speaker_description: _Note | None
    consent: _Note | None


class Voices:
    """Names are matched in any case. With no card, no model has a say: all stored voices count."""

    def __init__(self, store: VoiceStore, capabilities: Capabilities | None) -> None:
        self._store = store
        self._capabilities = capabilities
        names = capabilities.voices if capabilities else ()
        self._presets = {name: Voice(id=name, type="preset", preset=name) for name in names}
        self._fallback = self._presets.get(_FAVOURITE_PRESET) or next(
            iter(self._presets.values()), None
        )

    async def resolve(self, name: str) -> Voice | None:
        """The voice that a request means. None: it leaves the speaker to the model."""
        id = name.lower()
        if voice := await self._find(id):
            return voice
        if id != "default" and id not in OPENAI_VOICES:
            raise await self._not_found(name)
        return await self._find("default") or self._fallback

    async def default(self) -> str | None:
        voice = await self.resolve("default")
        return voice.id if voice else None

    async def get(self, name: str) -> Voice:
        if voice := await self._find(name.lower()):
            return voice
        raise await self._not_found(name)

    async def with_clip(self, name: str) -> tuple[Voice, bytes]:
        """A cloned voice as it is now, and its file."""
        found = await asyncio.to_thread(self._store.read, name)
        if found is None or found[0].type != "audio_sample":
            message = f"The clip of the voice '{name}' is gone or damaged."
            raise RequestError("voice_not_found", message, "voice")
        return found

    async def list(self, stored: bool = True) -> list[Voice]:
        found = await asyncio.to_thread(self._store.all) if stored else []
        voices = self._presets | {voice.id: voice for voice in found if self._usable(voice)}
        return [voices[id] for id in sorted(voices)]

    async def add(
        self,
        name: str | None,
        *,
        audio_sample: bytes | None = None,
        prompt: str | None = None,
        preset: str | None = None,
        ref_text: str | None = None,
        speaker_description: str | None = None,
        consent: str | None = None,
        type: str | None = None,
    ) -> Voice:
        """Store a voice from exactly one source, in place of any other of that name."""
        self._store.writable_folder()
        id = self._own_id(name)
        try:
            notes = _Notes(
                prompt=_given(prompt),
                preset=_given(preset and preset.lower()),
                ref_text=_given(ref_text),
                speaker_description=_given(speaker_description),
                consent=_given(consent),
            )
        except ValidationError as error:
            raise explain(error) from None
        source = self._source(audio_sample, notes)
        if _given(type) not in (None, source, _TYPES[source]):
            raise invalid("type", f"the source is '{source}'")
        fields = notes.model_dump() | {"type": _TYPES[source], "created_at": int(time.time())}
        return await asyncio.to_thread(self._write, {"id": id, **fields}, audio_sample)

    async def delete(self, name: str) -> str:
        id = name.lower()
        valid = bool(NAME.fullmatch(name))
        if id in self._presets and not await self._stored(id):
            raise _is_preset(id)
        if not (valid and await asyncio.to_thread(self._store.delete, id)):
            raise await self._not_found(name)
        return id

    def _write(self, fields: dict[str, object], clip: bytes | None) -> Voice:
        if clip is not None:
            rate = 24_000
            samples = clips.load(clip, rate, "audio_sample")
            fields |= {"clip_sha256": clips.digest(clip), "duration": round(len(samples) / rate, 2)}
        voice = Voice.model_validate(fields)
        self._store.write(voice, clip)
        return voice

    def _own_id(self, name: str | None) -> str:
        if name is None:
            raise RequestError("missing_parameter", "'name' is required.", "name")
        if not NAME.fullmatch(name):
            why = "use 1 to 64 of A-Z, a-z, 0-9, '.', '_' and '-', starting with a letter or digit"
            raise invalid("name", why)
        if name.lower() in self._presets:
            raise _is_preset(name.lower())
        return name.lower()

    def _source(self, clip: bytes | None, notes: _Notes) -> str:
        values = {"audio_sample": clip, "prompt": notes.prompt, "preset": notes.preset}
        given = [source for source, value in values.items() if value is not None]
        if len(given) != 1:
            code = "invalid_value" if given else "missing_parameter"
            message = "Give exactly one of 'audio_sample', 'prompt' and 'preset'."
            raise RequestError(code, message, given[-1] if given else "audio_sample")
        source = given[0]
        if self._capabilities and not self._takes(_TYPES[source]):
            message = f"This model cannot make a voice from '{source}'."
            raise RequestError("unsupported_parameter", message, source)
        if self._capabilities and notes.preset and notes.preset not in self._presets:
            message = f"Unknown preset. Available: {', '.join(sorted(self._presets))}."
            raise RequestError("voice_not_found", message, "preset")
        return source

    def _takes(self, type: str) -> bool:
        assert self._capabilities
        if type == "audio_sample":
            return "ref_audio" in self._capabilities.supports
        return self._capabilities.designs_voices if type == "prompt" else bool(self._presets)

    def _usable(self, voice: Voice) -> bool:
        if self._capabilities is None:
            return True
        return self._takes(voice.type) and (not voice.preset or voice.preset in self._presets)

    async def _stored(self, id: str) -> Voice | None:
        if self._store.folder is None or not NAME.fullmatch(id):
            return None
        if self._store.is_current(id):
            return self._store.find(id)
        return await asyncio.to_thread(self._store.find, id)

    async def _find(self, id: str) -> Voice | None:
        stored = await self._stored(id)
        return stored if stored and self._usable(stored) else self._presets.get(id)

    async def _not_found(self, name: str) -> RequestError:
        ids = [voice.id for voice in await self.list()]
        shown = ", ".join(ids[:_NAMES_SHOWN]) or "none"
        more = f" and {len(ids) - _NAMES_SHOWN:,} more" if len(ids) > _NAMES_SHOWN else ""
        problem = f"Unknown voice {name[:64]!r}."
        if stored := await self._stored(name.lower()):
            problem = f"This model cannot use the stored voice '{stored.id}' ({stored.type})."
        return RequestError("voice_not_found", f"{problem} Available: {shown}{more}.", "voice")


def _given(text: str | None) -> str | None:
    """A form sends its empty boxes too."""
    return text if text and text.strip() else None


def _is_preset(id: str) -> RequestError:
    return RequestError("voice_is_preset", f"'{id}' is one of the model's own voices.", "name")
