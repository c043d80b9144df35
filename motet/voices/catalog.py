"""Finds the voices of checkpoints: their presets, and the stored voices that they can use."""

import asyncio
import difflib
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, TypeAlias

from pydantic import ConfigDict, ValidationError

from motet.audio import clips
from motet.errors import RequestError, explain, invalid
from motet.models.prompt import Capabilities
from motet.voices import names
from motet.voices.kinds import KNOWN_PRESETS, can_use, takes, who_could
from motet.voices.settings import MAX_NOTE, Note, VoiceSettings, find_problem
from motet.voices.store import VoiceStore
from motet.voices.voice import Voice

OPENAI_VOICES = frozenset(
    "alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse".split()  # noqa: SIM905
)
_LIVEKIT_VOICES = ("f786b574-daa5-4673-aa0c-cbe3e8534c02", "hpp4j3vqnfwauoo0d1us")
"""What LiveKit's Cartesia and ElevenLabs plugins send when their user has chosen no voice."""
_FAVOURITE_PRESET = "ryan"
_NAMES_SHOWN, _FILES_EXAMINED = 30, 200  # for an error's list of available voices
_CHECKING_RATE = 24_000
_TYPES = {"audio_sample": "audio_sample", "prompt": "prompt", "preset": "alias"}

SpeakOnce: TypeAlias = Callable[[str, str | None, str | None], Awaitable[tuple[bytes, str]]]
"""It takes a description and an optional text and language, and returns a clip and its text."""


class _Notes(VoiceSettings):
    """All that a new voice is given, except its name and its clip."""

    model_config = ConfigDict(strict=True)

    prompt: Note | None
    preset: Note | None
    ref_text: Note | None
    speaker_description: Note | None
    consent: Note | None
    display_name: Note | None


class Voices:
    """Without `capabilities`, there are no presets, and every stored voice counts as usable.

    With `speak_once`, a new description is stored as a clip, so that its speaker stays the same.
    """

    def __init__(
        self, store: VoiceStore, *capabilities: Capabilities, speak_once: SpeakOnce | None = None
    ) -> None:
        self._store = store
        self._capabilities = capabilities
        self._speak_once = speak_once
        self._presets = {
            names.to_key(name): Voice(id=name, type="preset", preset=name)
            for each in capabilities
            for name in each.voices
        }
        self._fallback = self._presets.get(_FAVOURITE_PRESET) or next(
            iter(self._presets.values()), None
        )

    async def resolve(self, name: str) -> Voice | None:
        """Return the voice that a request means, or None if the model is to choose a speaker."""
        if voice := await self.find(name):
            return voice
        key = names.to_key(name)
        is_stock_name = key in OPENAI_VOICES or key in _LIVEKIT_VOICES
        # A name under which a voice is stored means that voice, even if it cannot be used.
        if key != "default" and (not is_stock_name or await self._stored(name)):
            raise await self._not_found(name)
        stored = await self._stored("default")
        if stored and not self._usable(stored):
            raise await self._not_found("default")
        return stored or self._presets.get("default") or self._fallback

    async def default(self) -> str | None:
        """Return the id of the default voice, if there is one and it can be read."""
        try:
            voice = await self.resolve("default")
        except RequestError:
            return None
        return voice.id if voice else None

    async def get(self, name: str) -> Voice:
        if voice := await self.find(name):
            return voice
        raise await self._not_found(name)

    async def with_clip(self, name: str) -> tuple[Voice, bytes]:
        """Return a cloned voice as it is now, and its clip."""
        found = await asyncio.to_thread(self._store.read, name)
        if found is None or found[0].type != "audio_sample":
            message = f"The voice '{name}' has just been deleted or replaced. Try again."
            raise RequestError("voice_not_found", message, "voice")
        return found

    async def list(self, stored: bool = True, limit: int | None = None) -> list[Voice]:
        """Return the presets, and the usable voices among the first `limit` stored ones."""
        found = await asyncio.to_thread(self._store.all, limit) if stored else []
        usable = {names.to_key(voice.id): voice for voice in found if self._usable(voice)}
        return sorted((self._presets | usable).values(), key=lambda voice: voice.id)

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
        display_name: str | None = None,
        type: str | None = None,
        settings: Mapping[str, Any] | None = None,
        replace: bool = False,
    ) -> Voice:
        """Store a voice from exactly one source. Only `replace` overwrites a different voice."""
        self._store.writable_folder()
        id = self._new_id(name)
        try:
            notes = _Notes(
                prompt=_given(prompt),
                preset=_given(preset and preset.strip().lower()),
                ref_text=_given(ref_text),
                speaker_description=_given(speaker_description),
                consent=_given(consent),
                display_name=_given(display_name),
                **(settings or {}),
            )
        except ValidationError as error:
            raise explain(error) from None
        source = self._source(audio_sample, notes)
        if _given(type) not in (None, source, _TYPES[source]):
            raise invalid("type", f"the source is '{source}', so send that or leave it out")
        for setting, value in notes.given_settings().items():
            problems = [find_problem(setting, value, each) for each in self._capabilities]
            if problems and problems[0] and all(problems):
                raise problems[0]
        fields = notes.model_dump() | {"type": _TYPES[source], "created_at": int(time.time())}
        if audio_sample is not None:
            fields |= await _examine(audio_sample)
        elif designed := await self._design(id, notes, replace):
            audio_sample, changed = designed
            fields |= changed
        voice = Voice.model_validate({"id": id, **fields})
        return await asyncio.to_thread(self._store.write, voice, audio_sample, replace=replace)

    async def delete(self, name: str) -> str:
        """Delete a stored voice, and return its id."""
        if names.to_key(name) in self._presets and not await self._stored(name):
            raise _is_preset(name)
        if not await asyncio.to_thread(self._store.delete, name):
            raise await self._not_found(name)
        return names.to_id(name)

    async def _design(
        self, id: str, notes: _Notes, replace: bool
    ) -> tuple[bytes, dict[str, object]] | None:
        """Return the clip that stands for a description and its fields, or None to keep the words.

        Each generation is a new speaker. So a voice that is stored again keeps what it has.
        """
        if not (notes.prompt and self._speak_once):
            return None
        earlier = None if replace else await self._stored(id)
        if earlier is None:
            clip, transcript = await self._speak_once(notes.prompt, notes.ref_text, notes.language)
        elif earlier.designed_from == notes.prompt:
            earlier, clip = await self.with_clip(id)
            transcript = notes.ref_text or earlier.ref_text or ""
        else:
            return None  # the store will find that it is the same description, or refuse the name
        try:
            measured = await _examine(clip)
        except RequestError as error:
            message = f"The sample that the model spoke cannot be cloned. {error}"
            raise RequestError("generation_failed", message, "prompt") from None
        return clip, measured | {
            "type": "audio_sample",
            "prompt": None,
            "designed_from": notes.prompt,
            "ref_text": transcript,
            "speaker_description": notes.speaker_description or notes.prompt,
        }

    def _new_id(self, name: str | None) -> str:
        if name is None:
            raise RequestError("missing_parameter", "'name' is required.", "name")
        if len(name) > MAX_NOTE or not names.is_valid(name):
            raise invalid("name", names.RULE)
        if names.to_key(name) in self._presets:
            raise _is_preset(name)
        return names.to_id(name)

    def _source(self, clip: bytes | None, notes: _Notes) -> str:
        values = {"audio_sample": clip, "prompt": notes.prompt, "preset": notes.preset}
        given = [source for source, value in values.items() if value is not None]
        if len(given) != 1:
            code = "invalid_value" if given else "missing_parameter"
            message = "Give exactly one of 'audio_sample', 'prompt' and 'preset'."
            raise RequestError(code, message, given[-1] if given else "audio_sample")
        source = given[0]
        if self._capabilities and not any(
            takes(each, _TYPES[source]) for each in self._capabilities
        ):
            message = f"This model cannot make a voice from '{source}'. {who_could(_TYPES[source])}"
            raise RequestError("unsupported_parameter", message, source)
        if self._capabilities and notes.preset and notes.preset not in self._presets:
            meant = nearest(notes.preset, self._presets)
            hint = f" Did you mean '{meant}'?" if meant else ""
            message = f"Unknown preset.{hint} Available: {', '.join(sorted(self._presets))}."
            raise RequestError("voice_not_found", message, "preset")
        return source

    def _usable(self, voice: Voice) -> bool:
        return not self._capabilities or any(can_use(each, voice) for each in self._capabilities)

    async def _stored(self, name: str) -> Voice | None:
        if self._store.is_cached(name):
            return self._store.find(name)
        return await asyncio.to_thread(self._store.find, name)

    async def find(self, name: str) -> Voice | None:
        """Return the usable voice with exactly this name. A stored one goes before a preset."""
        preset = self._presets.get(names.to_key(name))
        try:
            stored = await self._stored(name)
        except RequestError as error:
            if preset and error.code == "voices_unreadable":
                return preset  # the model's own voices need no folder
            raise
        return stored if stored and self._usable(stored) else preset

    async def _not_found(self, name: str) -> RequestError:
        """Build the error from the first few voices only, so that a wrong name costs little."""
        problem = f"Unknown voice {name[: names.MAX_LENGTH]!r}."
        if stored := await self._stored(name):
            problem = f"This model cannot use the stored voice '{stored.id}' ({stored.type})."
            if not stored.preset or stored.preset in KNOWN_PRESETS:
                problem += f" {who_could(stored.type, stored.preset)}"
            problem += " With this model, name another voice."
        elif (key := names.to_key(name)) in KNOWN_PRESETS:
            problem += f" {who_could('preset', key)}"
        ids = [voice.id for voice in await self.list(limit=_FILES_EXAMINED)]
        shown = ", ".join(ids[:_NAMES_SHOWN]) or "none"
        more = " and more" if len(ids) > _NAMES_SHOWN else ""
        return RequestError("voice_not_found", f"{problem} Available: {shown}{more}.", "voice")


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Return the known name of which `name` is probably a misspelling."""
    return next(iter(difflib.get_close_matches(name.lower(), known, n=1, cutoff=0.7)), None)


async def _examine(clip: bytes) -> dict[str, object]:
    """Check that a clip can be cloned, and return the fields that describe it."""
    samples = await clips.load_async(clip, _CHECKING_RATE, "audio_sample")
    seconds = round(len(samples) / _CHECKING_RATE, 2)
    return {"duration": seconds, "clip_sha256": await asyncio.to_thread(clips.digest, clip)}


def _given(text: str | None) -> str | None:
    """Treat blank text as not given, because a form sends its empty boxes too."""
    return text if text and text.strip() else None


def _is_preset(name: str) -> RequestError:
    message = f"'{names.to_id(name)}' is one of the model's own voices, and cannot be changed."
    return RequestError("voice_is_preset", message, "name")
