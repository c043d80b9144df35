"""The entry point of every protocol and the library: it resolves requests and opens utterances."""

import asyncio
from dataclasses import replace
from functools import cached_property

from motet.audio import clips
from motet.audio.formats import AudioSpec
from motet.engine.client import Engine
from motet.errors import FULL, RequestError, invalid, unsupported
from motet.models.prompt import Capabilities, Script
from motet.speech.admission import EncodingAdmission
from motet.speech.clip_cache import ClipCache
from motet.speech.encode_queue import EncodeQueue
from motet.speech.output import Output, Packaging
from motet.speech.request import Options, SpeechRequest
from motet.speech.resolved import ResolvedRequest, check_fit, check_support, choose_sampling
from motet.speech.utterance import Utterance
from motet.text.languages import find_language
from motet.text.segmenter import TextRules
from motet.text.splitter import SEGMENT_SIZE, Granularity
from motet.voices.catalog import Voices
from motet.voices.store import VoiceStore
from motet.voices.voice import Voice

CLIP_PADDING_SECONDS = 0.5
"""Silence after a clip that the model will continue, so that it does not finish the last word."""
ANCHOR_SECONDS = 15.0

_CHARACTERS_A_SECOND = 12  # of slow speech
_TOKENS_A_CHARACTER = 0.5
_TEMPLATE_POSITIONS = 64
_SMALLEST_SEGMENT = 60
_MOST_AT_ONCE = 16


class SpeechService:
    def __init__(self, engine: Engine, store: VoiceStore) -> None:
        self.engine = engine
        self.clips = ClipCache(engine)
        self._admission = EncodingAdmission(engine.settings.max_queue)
        self._encode_queue = EncodeQueue()
        self._store = store

    @property
    def capabilities(self) -> Capabilities:
        return self.engine.prompter.capabilities

    @cached_property
    def voices(self) -> Voices:
        return Voices(self._store, self.capabilities)

    def check_room(self) -> None:
        """Raise `overloaded` if the engine would refuse a new request now."""
        if self.engine.full:
            raise RequestError("overloaded", FULL)

    async def resolve(self, options: Options) -> ResolvedRequest:
        """Raises `RequestError`. It waits for nothing, unless a clip or a voice's file is new."""
        capabilities = self.capabilities
        check_support(options, capabilities)
        language = self._language(options.language)
        voice = None if options.ref_audio is not None else await self.voices.resolve(options.voice)
        script = Script(
            "",
            voice=voice.preset if voice else None,
            language=language,
            instructions=voice.instruct(options.instructions) if voice else options.instructions,
            non_streaming_mode=options.non_streaming_mode,
            duration_tokens=options.duration_tokens,
        )
        name, ignored = voice.id if voice else "none", options.unknown_fields
        if options.ref_audio is not None:
            name, script = "inline", await self._clone_inline(script, options, options.ref_audio)
            if options.ref_text and not script.ref_text:
                ignored += ("ref_text",)
        elif voice and voice.clip_sha256:
            script = await self._clone_stored(script, options, voice)
        elif capabilities.needs_clip and voice is None:
            message = (
                "This model speaks only in cloned voices. Send a clip as 'ref_audio', or store one "
                "with POST /v1/audio/voices or `motet voices create`, and name it in 'voice'."
            )
            raise RequestError("voice_required", message, "voice")
        anchor = 0
        if voice is None and script.clip is None and "ref_audio" in capabilities.supports:
            anchor = min(
                round(ANCHOR_SECONDS / capabilities.frame_seconds), self.engine.info.context // 4
            )
        sampling = choose_sampling(options, capabilities)
        size = self._segment_size(script, options, anchor)
        rules = TextRules(size, options.raw, capabilities.tags, capabilities.lasting_tags)
        return ResolvedRequest(
            options.without_bulk(), capabilities, name, ignored, script, sampling, rules, anchor
        )

    def speak(
        self,
        resolved: ResolvedRequest,
        text: str,
        *,
        paced: bool = True,
        at_once: int | None = None,
    ) -> Utterance:
        """A whole text. Unless it is `paced` for a listener, `at_once` segments run together."""
        if at_once is None:
            at_once = max(1, min(_MOST_AT_ONCE, self.engine.info.max_streams // 4))
        return Utterance(
            self.engine, resolved, "none", whole=text, at_once=None if paced else at_once
        )

    def open(self, resolved: ResolvedRequest, granularity: Granularity) -> Utterance:
        """A text that is yet to be written."""
        return Utterance(self.engine, resolved, granularity)

    def output(
        self, utterance: Utterance, packaging: Packaging = "stream", spec: AudioSpec | None = None
    ) -> Output:
        """Encode an utterance as its request asks, or as `spec` does."""
        spec = spec or utterance.resolved.options.audio_spec
        return Output(utterance, spec, packaging, self._encode_queue, self._admission)

    def _language(self, spelling: str) -> str | None:
        if spelling.strip().lower() in ("auto", ""):
            return None
        if "language" not in self.capabilities.supports:
            raise unsupported("language")
        return find_language(spelling, self.capabilities.languages)

    async def _clone_inline(self, script: Script, options: Options, uri: str) -> Script:
        script = self._transcribed(script, options, options.ref_text)
        file, digest = await asyncio.to_thread(_unpack, uri)
        return await self._clone(script, options, file, digest, "ref_audio")

    async def _clone_stored(self, script: Script, options: Options, voice: Voice) -> Script:
        known = self._transcribed(script, options, voice.ref_text)
        if clip := self.clips.find(voice.clip_sha256 or "", _padding(known, options)):
            return replace(known, clip=clip)
        voice, file = await self.voices.with_clip(voice.id)  # it may just have been replaced
        script = self._transcribed(script, options, voice.ref_text)
        return await self._clone(script, options, file, voice.clip_sha256 or "", "voice")

    def _transcribed(self, script: Script, options: Options, transcript: str | None) -> Script:
        if options.x_vector_only_mode is False and not transcript:
            raise invalid("x_vector_only_mode", "false needs the clip's transcript, 'ref_text'")
        # A model that continues the clip cannot say how much of a duration is the clip's.
        unused = options.x_vector_only_mode or options.duration_tokens
        used = "ref_text" in self.capabilities.supports and not unused
        return replace(script, ref_text=transcript if used else None)

    async def _clone(
        self, script: Script, options: Options, file: bytes, digest: str, field: str
    ) -> Script:
        def vet(samples: int) -> None:
            unsplit = options.raw or options.duration_tokens
            text = options.input if unsplit and isinstance(options, SpeechRequest) else "a"
            sized = replace(script, text=text, clip=self.engine.prompter.blank_clip(samples))
            check_fit(
                self.engine.prompter.prompt(sized),
                sized,
                self.capabilities,
                self.engine.info.context,
            )

        clip = await self.clips.encode(file, digest, _padding(script, options), field, vet)
        return replace(script, clip=clip)

    def _segment_size(self, script: Script, options: Options, anchor: int) -> int | None:
        """The usual size, or less where the context would not hold so much text and its speech."""
        if options.raw or options.duration_tokens:
            return None
        capabilities = self.capabilities
        notes = len(script.instructions or "") + len(script.ref_text or "")
        clip = len(script.clip.codes) if script.clip else anchor
        taken = (
            _TEMPLATE_POSITIONS + notes * _TOKENS_A_CHARACTER + clip + 2 * capabilities.extra_steps
        )
        cost = _TOKENS_A_CHARACTER + 1 / (_CHARACTERS_A_SECOND * capabilities.frame_seconds)
        fits = max(_SMALLEST_SEGMENT, int((self.engine.info.context - taken) / cost))
        return fits if capabilities.designs_voices else min(fits, SEGMENT_SIZE)


def _unpack(uri: str) -> tuple[bytes, str]:
    file = clips.from_data_uri(uri)
    return file, clips.digest(file)


def _padding(script: Script, options: Options) -> float:
    return CLIP_PADDING_SECONDS if script.ref_text and not options.raw else 0.0
