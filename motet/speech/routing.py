"""Chooses the checkpoint that speaks a request, and names one that could if none can."""

import re
from collections.abc import Sequence

from motet.engine.client import Checkpoint
from motet.errors import RequestError, invalid, unsupported
from motet.models import catalog
from motet.models.prompt import Capabilities
from motet.speech.request import Options
from motet.voices import names
from motet.voices.catalog import Voices
from motet.voices.kinds import advise, can_use, who_could
from motet.voices.store import VoiceStore
from motet.voices.voice import Voice

_QWEN_KINDS = {
    "customvoice": "qwen-1.7b",
    "base": "qwen-1.7b-base",
    "voicedesign": "qwen-1.7b-design",
}
"""This gives a published checkpoint for each `task_type`, which is in lower case here."""
_QWEN_NAME = re.compile(rf"qwen3-tts-[\w.-]*-({'|'.join(_QWEN_KINDS)})/?(@|$)")
_LONGEST_NAME = 256
_TAKEN_BY = {
    "ref_audio": "qwen-1.7b-base",
    "x_vector_only_mode": "qwen-1.7b-base",
    "instructions": "qwen-1.7b",
    "duration_tokens": "moss",
    "references": "moss-dialogue",
}
"""These fields ask for a feature. Each is listed with a published checkpoint that has it."""
# Not every model honours these fields. Each is listed with the value that asks for nothing.
_MODEL_DEPENDENT = {
    "instructions": None,
    "ref_audio": None,
    "x_vector_only_mode": None,
    "task_type": None,
    "non_streaming_mode": None,
    "duration_tokens": None,
    "repetition_penalty": 1,
    "subtalker_temperature": None,
    "subtalker_top_k": None,
    "subtalker_top_p": None,
}


class Router:
    def __init__(self, checkpoints: Sequence[Checkpoint], store: VoiceStore) -> None:
        self.checkpoints = checkpoints
        self._store = store
        self._by_name = {checkpoint.name.lower(): checkpoint for checkpoint in checkpoints}
        self._voices: dict[tuple[int, ...], Voices] = {}

    def named(self, model: str | None) -> Sequence[Checkpoint]:
        """List the checkpoints that a request's `model` leaves to choose from.

        Stock clients send their vendor's names, so an unknown name leaves them all. The name of a
        Qwen checkpoint that is not loaded leaves those of its kind: another kind would answer in
        the wrong voice.
        """
        if not model or len(model) > _LONGEST_NAME:
            return self.checkpoints
        entry = catalog.entry(model)
        full_name = (entry.hub_name if entry else model).lower()
        if checkpoint := self._by_name.get(model.lower()) or self._by_name.get(full_name):
            return [checkpoint]
        kind = _QWEN_NAME.search(full_name)
        if not kind or not any(each.capabilities.task_type for each in self.checkpoints):
            return self.checkpoints
        if found := _of_kind(self.checkpoints, kind[1]):
            return found
        loaded = ", ".join(each.name for each in self.checkpoints)
        message = f"'model' names another kind of checkpoint than is loaded ({loaded})."
        remedy = advise(entry.short_name if entry else _QWEN_KINDS[kind[1]])
        raise RequestError("invalid_value", f"{message} {remedy}", "model")

    def voices_of(self, checkpoints: Sequence[Checkpoint]) -> Voices:
        key = tuple(checkpoint.index for checkpoint in checkpoints)
        if key not in self._voices:
            self._voices[key] = Voices(self._store, *(each.capabilities for each in checkpoints))
        return self._voices[key]

    def designer(self) -> Checkpoint:
        """Return the first checkpoint that makes a speaker from a description."""
        for checkpoint in self.checkpoints:
            if checkpoint.capabilities.designs_voices:
                return checkpoint
        message = f"This model cannot make a voice from 'prompt'. {who_could('prompt')}"
        raise RequestError("unsupported_parameter", message, "prompt")

    async def choose(self, options: Options) -> tuple[Checkpoint, Voice | None]:
        """Return the checkpoint and the voice. An inline clip or a new speaker has no voice."""
        named = self.named(options.model)
        try:
            return await self._choose_among(named, options)
        except RequestError as error:
            raise await self._with_advice(error, named, options) from None

    async def _choose_among(
        self, checkpoints: Sequence[Checkpoint], options: Options
    ) -> tuple[Checkpoint, Voice | None]:
        """Take the first checkpoint that honours the request's fields, and can use its voice."""
        able = _honouring(checkpoints, options)
        if options.ref_audio is not None:
            return able[0], None
        key = names.to_key(options.voice)
        if options.instructions and key == "default":  # there is no voice to style, so design one
            designers = [each for each in able if each.capabilities.designs_voices]
            if designers:
                return designers[0], await self.voices_of(designers).find("default")
        if len(able) < len(checkpoints):
            # A field must never take a request away from its voice. It is refused instead.
            voice = await self.voices_of(checkpoints).resolve(options.voice)
            if voice and names.to_key(voice.id) in (key, "default"):
                return _honouring(_speaking(checkpoints, voice), options)[0], voice
        voice = await self.voices_of(able).resolve(options.voice)
        return (_speaking(able, voice) or able)[0], voice

    async def _with_advice(
        self, error: RequestError, tried: Sequence[Checkpoint], options: Options
    ) -> RequestError:
        """Name a loaded checkpoint that `model` has ruled out, or else a published one."""
        if len(tried) < len(self.checkpoints):
            try:
                other, _ = await self._choose_among(self.checkpoints, options)
            except RequestError:
                pass
            else:
                problem = f"'{tried[0].name}' cannot serve this request's '{error.param}'."
                remedy = f"'{other.name}' can: name it in 'model', or leave 'model' out."
                return RequestError(error.code, f"{problem} {remedy}", error.param)
        field = error.param or ""
        if field == "task_type":
            published = _QWEN_KINDS.get((options.task_type or "").lower())
        else:
            is_offered = any(field in each.capabilities.supports for each in self.checkpoints)
            published = None if is_offered else _TAKEN_BY.get(field)
        if published is None:
            return error
        return RequestError(error.code, f"{error} {advise(published)}", error.param)


def _of_kind(checkpoints: Sequence[Checkpoint], kind: str) -> list[Checkpoint]:
    return [each for each in checkpoints if (each.capabilities.task_type or "").lower() == kind]


def _honouring(checkpoints: Sequence[Checkpoint], options: Options) -> list[Checkpoint]:
    """Keep the checkpoints that honour every field. If none does, raise the likeliest cause."""
    able, errors = [], []
    for checkpoint in checkpoints:
        try:
            _check_support(options, checkpoint.capabilities)
        except RequestError as error:
            errors.append(error)
        else:
            able.append(checkpoint)
    if not able:  # a checkpoint that takes the clip is the one that the request was meant for
        raise next((error for error in errors if error.param != "ref_audio"), errors[0])
    return able


def _check_support(options: Options, capabilities: Capabilities) -> None:
    if options.references and not capabilities.reads_speaker_tags:
        raise invalid("references", "this model clones one clip, so send only one")
    values = dict(vars(options))
    for name in options.model_fields_set & _MODEL_DEPENDENT.keys():
        if name not in capabilities.supports and values[name] != _MODEL_DEPENDENT[name]:
            raise unsupported(name)
    if options.channels != 1:
        message = "This model is mono. Leave 'channels' out, or set it to 1."
        raise RequestError("unsupported_parameter", message, "channels")
    if options.task_type and options.task_type.lower() != (capabilities.task_type or "").lower():
        raise invalid("task_type", f"the checkpoint is {capabilities.task_type}, so leave it out")


def _speaking(checkpoints: Sequence[Checkpoint], voice: Voice | None) -> list[Checkpoint]:
    """Keep the checkpoints that can use the voice, or that need none if it is None."""
    if voice:
        return [each for each in checkpoints if can_use(each.capabilities, voice)]
    return [
        each
        for each in checkpoints
        if not (each.capabilities.needs_clip or each.capabilities.needs_description)
    ]
