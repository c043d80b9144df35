"""The entry point of every protocol and the library: it resolves requests and opens utterances."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

from motet.audio import clips
from motet.audio.formats import AudioSpec
from motet.engine.client import Checkpoint, Engine
from motet.errors import FULL, RequestError, invalid, unsupported
from motet.models.prompt import Capabilities, Script
from motet.speech import cast
from motet.speech.admission import EncodingAdmission
from motet.speech.clip_cache import ClipCache
from motet.speech.encode_queue import EncodeQueue
from motet.speech.events import Audio
from motet.speech.output import Output, Packaging
from motet.speech.request import Options, Reference, SpeechRequest, Turn
from motet.speech.resolved import (
    ResolvedRequest,
    ResolvedTurn,
    apply_voice_settings,
    check_fit,
    choose_sampling,
)
from motet.speech.routing import Router
from motet.speech.speaker import anchor_frames
from motet.speech.specimen import specimen_request
from motet.speech.utterance import Utterance
from motet.text.languages import find_language
from motet.text.pronunciations import Lexicon
from motet.text.segmenter import TextRules
from motet.text.speakers import disarm_transcript, highest_speaker
from motet.text.splitter import SEGMENT_SIZE, Granularity
from motet.voices.catalog import Voices
from motet.voices.store import VoiceStore
from motet.voices.voice import Voice

CLIP_PADDING_SECONDS = 0.5
"""Silence after a clip that the model will continue, so that it does not finish the last word."""
SHORTEST_RAW_SPEAKER_SECONDS = 0.25
"""A speaker's part in a recorded exchange can be a single word, which `raw` passes on as it is."""
TURN_PAUSE_SECONDS = 0.3
"""The silence between two turns of a dialogue, unless the first of them names another."""

_CHARACTERS_A_SECOND = 12  # of slow speech
_TOKENS_A_CHARACTER = 0.5
_TEMPLATE_POSITIONS = 64
_SMALLEST_SEGMENT = 60
_MOST_AT_ONCE = 16
_SMALL_LEXICON = 100  # entries; a larger one is built in a thread


class SpeechService:
    def __init__(self, engine: Engine, store: VoiceStore, lexicon: Lexicon | None = None) -> None:
        """`lexicon` holds the pronunciations for every request."""
        self.engine = engine
        self.clips = ClipCache(engine)
        self._admission = EncodingAdmission(engine.settings.max_queue)
        self._encode_queue = EncodeQueue()
        self._store = store
        self._lexicons = (lexicon,) if lexicon else ()

    @cached_property
    def router(self) -> Router:
        return Router(self.engine.checkpoints, self._store)

    @cached_property
    def voices(self) -> Voices:
        """The voices of all checkpoints together."""
        loaded = [checkpoint.capabilities for checkpoint in self.engine.checkpoints]
        clones = any("ref_audio" in each.supports for each in loaded)
        return Voices(self._store, *loaded, speak_once=self.speak_description if clones else None)

    async def capabilities_for(self, fields: Mapping[str, Any]) -> Capabilities:
        """Say what the checkpoint for a request can do. A wrong request fails only in `resolve`."""
        if len(self.engine.checkpoints) > 1:
            with contextlib.suppress(RequestError):
                return (await self.router.choose(Options.parse(fields)))[0].capabilities
        return self.engine.checkpoints[0].capabilities

    async def speak_description(
        self, description: str, text: str | None, language: str | None
    ) -> tuple[bytes, str]:
        """Let a newly designed speaker say a text. Return the WAV file and its transcript."""
        self.check_room()
        checkpoint = self.router.designer()
        asked = specimen_request(description, text, language, checkpoint.capabilities)
        resolved = await self._resolve_on(checkpoint, None, asked, (), for_preview=False)
        with self.output(self.speak(resolved, asked.input, paced=False), "file") as output:
            pieces = [event.data async for event in output if isinstance(event, Audio)]
        if output.utterance.finish_reason != "stop":
            message = "The model did not speak the whole sample of the voice. Try again."
            raise RequestError("generation_failed", message)
        return b"".join(pieces), asked.input

    def check_room(self) -> None:
        """Raise `overloaded` if the engine would refuse a new request now."""
        if self.engine.full:
            raise RequestError("overloaded", FULL)

    async def resolve(self, options: Options, *, for_preview: bool = False) -> ResolvedRequest:
        """Raises `RequestError`. It waits for nothing, unless a clip or a voice's file is new.

        A request that is resolved `for_preview` never reaches the engine, and cannot be spoken.
        """
        lexicons: tuple[Lexicon, ...] = ()
        if entries := options.pronunciations:
            is_small = len(entries) <= _SMALL_LEXICON
            own = Lexicon(entries) if is_small else await asyncio.to_thread(Lexicon, entries)
            lexicons = (own,)
        if isinstance(options, SpeechRequest) and options.turns:
            return await self._resolve_dialogue(options, options.turns, lexicons, for_preview)
        if options.references:
            return await self._resolve_references(
                options, options.references, lexicons, for_preview
            )
        return await self._resolve_voice(options, lexicons, for_preview)

    async def _resolve_references(
        self,
        options: Options,
        references: list[Reference],
        lexicons: tuple[Lexicon, ...],
        for_preview: bool,
    ) -> ResolvedRequest:
        voices, files = [], []
        for index, each in enumerate(references):
            own = options.model_copy(update={"ref_audio": each.audio_path, "ref_text": each.text})
            try:
                voices.append(await self._resolve_voice(own, lexicons, for_preview))
            except RequestError as error:
                if error.param != "ref_audio":
                    raise
                message = f"In references[{index}]: {error}"
                raise RequestError(error.code, message, "references") from None
            files.append(await asyncio.to_thread(clips.from_base64, each.audio_path))
        invents = not voices[0].text_rules.pauses_split
        return (await self._share_script(voices, files, invents, for_preview))[0]

    async def _share_script(
        self,
        voices: Sequence[ResolvedRequest],
        files: Sequence[bytes],
        invents: bool,
        for_preview: bool,
    ) -> list[ResolvedRequest]:
        """Give the voices one script that has them all. With `invents`, a speaker has no clip."""
        first, cache = voices[0], None if for_preview else self.clips
        script = await cast.script_for_all(
            voices,
            files,
            cache,
            _padding(first.script, first.options),
            _shortest_clip(first.capabilities, first.options),
        )
        context = self.engine.context(first.checkpoint)
        size = _segment_size(first.capabilities, context, script, first.options, 0, invents)
        return [
            replace(
                voice,
                script=script,
                text_rules=replace(voice.text_rules, size=size, pauses_split=not invents),
                anchor_frames=0,
            )
            for voice in voices
        ]

    async def _resolve_dialogue(
        self, options: Options, turns: list[Turn], lexicons: tuple[Lexicon, ...], for_preview: bool
    ) -> ResolvedRequest:
        """Each voice is resolved once, so one that the model invents lasts for all its turns."""
        speakers: dict[tuple[str | None, str | None], ResolvedRequest] = {}
        resolved_turns = []
        for index, turn in enumerate(turns):
            if (key := (turn.voice, turn.instructions)) not in speakers:
                own: dict[str, str | None] = {
                    "instructions": turn.instructions or options.instructions
                }
                if turn.voice is not None:
                    own |= {"voice": turn.voice, "ref_audio": None, "ref_text": None}
                turn_options = options.model_copy(update=own)
                try:
                    speakers[key] = await self._resolve_voice(turn_options, lexicons, for_preview)
                except RequestError as error:
                    raise RequestError(
                        error.code, f"In turns[{index}]: {error}", error.param
                    ) from None
            pause = turn.pause_after
            if pause is None:
                pause = TURN_PAUSE_SECONDS if index + 1 < len(turns) else 0.0
            resolved_turns.append(ResolvedTurn(speakers[key], turn.input, pause))
        ignored = dict.fromkeys(name for each in speakers.values() for name in each.ignored)
        first = resolved_turns[0].resolved
        if len({each.capabilities.sample_rate for each in speakers.values()}) > 1:
            raise invalid("turns", "its voices belong to checkpoints with different sample rates")
        dialogue = replace(first, ignored=tuple(ignored), turns=tuple(resolved_turns))
        if not first.capabilities.reads_speaker_tags:
            return dialogue
        return await self._with_speaker_tags(dialogue, options, turns, for_preview)

    async def _with_speaker_tags(
        self, dialogue: ResolvedRequest, options: Options, turns: list[Turn], for_preview: bool
    ) -> ResolvedRequest:
        """Translate the turns into one tagged script. If they do not fit one, they stay apart."""
        # A speaker is a stored voice, an invented one with a name, or (None) the request's clip.
        names: list[str | None] = []
        for turn, own in zip(turns, dialogue.turns, strict=True):
            name = own.resolved.voice if own.resolved.script.clip else turn.voice or options.voice
            names.append(None if options.ref_audio and turn.voice is None else name)
        voices = dict(zip(names, (turn.resolved for turn in dialogue.turns), strict=True))
        if not cast.can_share_a_generation([turn.resolved for turn in dialogue.turns], len(voices)):
            return dialogue
        cloned = [name for name, voice in voices.items() if voice.script.clip]
        order = cloned + [name for name in voices if name not in cloned]
        files = [
            (await self.voices.with_clip(name))[1]
            if name
            else await asyncio.to_thread(clips.from_base64, options.ref_audio or "")
            for name in cloned
        ]
        invents = len(cloned) < len(order)
        shared = await self._share_script([voices[n] for n in order], files, invents, for_preview)
        tagged = tuple(  # The model times the change of speaker, so no pause is added by default.
            ResolvedTurn(shared[index], turn.input, turn.pause_after or 0.0, index + 1)
            for turn, index in zip(turns, map(order.index, names), strict=True)
        )
        return replace(tagged[0].resolved, ignored=dialogue.ignored, turns=tagged, packs_turns=True)

    async def _resolve_voice(
        self, options: Options, lexicons: tuple[Lexicon, ...], for_preview: bool
    ) -> ResolvedRequest:
        checkpoint, voice = await self.router.choose(options)
        return await self._resolve_on(checkpoint, voice, options, lexicons, for_preview)

    async def _resolve_on(
        self,
        checkpoint: Checkpoint,
        voice: Voice | None,
        options: Options,
        lexicons: tuple[Lexicon, ...],
        for_preview: bool,
    ) -> ResolvedRequest:
        capabilities, context = checkpoint.capabilities, self.engine.context(checkpoint)
        name, ignored = voice.id if voice else "none", options.unknown_fields
        if voice:
            options, unused = apply_voice_settings(options, voice, capabilities)
            ignored += unused
            if voice.pronunciations:
                lexicons += (await asyncio.to_thread(lambda: voice.lexicon),)
        language = _language(options.language, capabilities)
        script = Script(
            "",
            voice=voice.preset if voice else None,
            language=language,
            instructions=voice.instruct(options.instructions) if voice else options.instructions,
            non_streaming_mode=options.non_streaming_mode,
            duration_tokens=options.duration_tokens,
            markup_free=not options.raw,
        )
        if for_preview and (options.ref_audio is not None or (voice and voice.clip_sha256)):
            name = voice.id if voice else "inline"
            script = await self._with_blank_clip(checkpoint, script, options, voice)
        elif options.ref_audio is not None:
            name = "inline"
            script = await self._clone_inline(checkpoint, script, options, options.ref_audio)
            if options.ref_text and not script.ref_text:
                ignored += ("ref_text",)
        elif voice and voice.clip_sha256:
            script = await self._clone_stored(checkpoint, script, options, voice)
        elif capabilities.needs_clip and voice is None:
            message = (
                "This model speaks only in cloned voices. Send a clip as 'ref_audio', or store one "
                "with POST /v1/audio/voices or `motet voices create`, and name it in 'voice'."
            )
            if not any(each.capabilities.voices for each in self.engine.checkpoints):
                message += " For presets, load the checkpoint 'qwen-1.7b'."
            raise RequestError("voice_required", message, "voice")
        if capabilities.needs_description and not script.instructions:
            message = (
                "This model speaks only in described voices. Describe one in 'instructions', or "
                "store a voice that has a description, and name it in 'voice'."
            )
            raise RequestError("voice_required", message, "instructions")
        invents = voice is None and script.clip is None and "ref_audio" in capabilities.supports
        anew = _invents_anew(capabilities, script, options)
        anchor = anchor_frames(capabilities, context) if invents and not anew else 0
        rules = TextRules(
            _segment_size(capabilities, context, script, options, anchor, anew),
            options.raw,
            capabilities.tags,
            capabilities.lasting_tags,
            plain=options.text_format == "plain",
            lexicons=lexicons + self._lexicons,
            language=language,
            pauses_split=not (anew or options.duration_tokens),
            speaker_tags=capabilities.reads_speaker_tags,
        )
        sampling = choose_sampling(options, capabilities)
        return ResolvedRequest(
            options.without_bulk(), checkpoint, name, ignored, script, sampling, rules, anchor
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

    async def _with_blank_clip(
        self, checkpoint: Checkpoint, script: Script, options: Options, voice: Voice | None
    ) -> Script:
        """The size of a segment depends only on how long the clip is, so it is not encoded."""
        if voice:
            voice, file = await self.voices.with_clip(voice.id)
        else:
            file = await asyncio.to_thread(clips.from_base64, options.ref_audio or "")
        script = _transcribed(
            checkpoint, script, options, voice.ref_text if voice else options.ref_text
        )
        rate = checkpoint.capabilities.sample_rate
        shortest = _shortest_clip(checkpoint.capabilities, options)
        samples = await clips.load_async(file, rate, "voice" if voice else "ref_audio", shortest)
        length = len(samples) + round(_padding(script, options) * rate)
        return replace(script, clip=checkpoint.prompter.blank_clip(length))

    async def _clone_inline(
        self, checkpoint: Checkpoint, script: Script, options: Options, uri: str
    ) -> Script:
        script = _transcribed(checkpoint, script, options, options.ref_text)
        file, digest = await asyncio.to_thread(_unpack, uri)
        return await self._clone(checkpoint, script, options, file, digest, "ref_audio")

    async def _clone_stored(
        self, checkpoint: Checkpoint, script: Script, options: Options, voice: Voice
    ) -> Script:
        known = _transcribed(checkpoint, script, options, voice.ref_text)
        if clip := self.clips.find(checkpoint, voice.clip_sha256 or "", _padding(known, options)):
            return replace(known, clip=clip)
        voice, file = await self.voices.with_clip(voice.id)  # it may just have been replaced
        script = _transcribed(checkpoint, script, options, voice.ref_text)
        return await self._clone(
            checkpoint, script, options, file, voice.clip_sha256 or "", "voice"
        )

    async def _clone(
        self,
        checkpoint: Checkpoint,
        script: Script,
        options: Options,
        file: bytes,
        digest: str,
        field: str,
    ) -> Script:
        def vet(samples: int) -> None:
            unsplit = options.raw or options.duration_tokens
            text = options.input if unsplit and isinstance(options, SpeechRequest) else "a"
            sized = replace(script, text=text, clip=checkpoint.prompter.blank_clip(samples))
            check_fit(
                checkpoint.prompter.prompt(sized),
                sized,
                checkpoint.capabilities,
                self.engine.context(checkpoint),
            )

        clip = await self.clips.encode(
            checkpoint,
            file,
            digest,
            _padding(script, options),
            field,
            vet,
            _shortest_clip(checkpoint.capabilities, options),
        )
        return replace(script, clip=clip)


def _language(spelling: str, capabilities: Capabilities) -> str | None:
    if spelling.strip().lower() in ("auto", ""):
        return None
    if "language" not in capabilities.supports:
        raise unsupported("language")
    return find_language(spelling, capabilities.languages)


def _transcribed(
    checkpoint: Checkpoint, script: Script, options: Options, transcript: str | None
) -> Script:
    if options.x_vector_only_mode is False and not transcript:
        raise invalid("x_vector_only_mode", "false needs the clip's transcript, 'ref_text'")
    # A model that continues the clip cannot say how much of a duration is the clip's.
    unused = options.x_vector_only_mode or options.duration_tokens
    used = "ref_text" in checkpoint.capabilities.supports and not unused
    if transcript and checkpoint.capabilities.reads_speaker_tags and not options.raw:
        transcript = disarm_transcript(transcript)
    return replace(script, ref_text=transcript if used else None)


def _invents_anew(capabilities: Capabilities, script: Script, options: Options) -> bool:
    """Whether each generation has a new speaker, so that the text is best kept in one piece.

    An anchor cannot keep the speakers of a tagged text, because it would hold several of them.
    """
    whole = options if isinstance(options, SpeechRequest) else None
    if not capabilities.reads_speaker_tags or (whole and whole.turns):
        return capabilities.designs_voices
    with_clips = len(options.references) if options.references else int(script.clip is not None)
    return highest_speaker(whole.input if whole else "") > with_clips


def _segment_size(
    capabilities: Capabilities,
    context: int,
    script: Script,
    options: Options,
    anchor: int,
    anew: bool,
) -> int | None:
    """The usual size, or less where the context would not hold so much text and its speech."""
    if options.raw or options.duration_tokens:
        return None
    notes = len(script.instructions or "") + len(script.ref_text or "")
    clip = len(script.clip.codes) if script.clip else anchor
    for speaker in script.speakers:
        notes += len(speaker.transcript or "")
        clip += len(speaker.clip.codes) + capabilities.extra_steps
    if capabilities.reads_speaker_tags and script.ref_text:  # One clip is cloned and continued.
        clip *= 2
    taken = _TEMPLATE_POSITIONS + notes * _TOKENS_A_CHARACTER + clip + 2 * capabilities.extra_steps
    cost = _TOKENS_A_CHARACTER + 1 / (_CHARACTERS_A_SECOND * capabilities.frame_seconds)
    fits = max(_SMALLEST_SEGMENT, int((context - taken) / cost))
    return fits if anew else min(fits, SEGMENT_SIZE)


def _unpack(uri: str) -> tuple[bytes, str]:
    file = clips.from_base64(uri)
    return file, clips.digest(file)


def _shortest_clip(capabilities: Capabilities, options: Options) -> float:
    is_raw_dialogue = options.raw and capabilities.reads_speaker_tags
    return SHORTEST_RAW_SPEAKER_SECONDS if is_raw_dialogue else clips.MIN_CLIP_SECONDS


def _padding(script: Script, options: Options) -> float:
    return CLIP_PADDING_SECONDS if script.ref_text and not options.raw else 0.0
