"""Resolves a request in one voice. It finds the checkpoint, the clip and the rules for the text."""

import asyncio
from dataclasses import dataclass, replace

from motet.audio import clips
from motet.engine.client import Checkpoint, Engine
from motet.errors import RequestError, invalid, unsupported
from motet.models.prompt import Capabilities, SamplingParams, Script
from motet.speech.clip_cache import ClipCache
from motet.speech.request import Options, SpeechRequest
from motet.speech.resolved import ResolvedRequest, check_fit
from motet.speech.routing import Router
from motet.speech.speaker import anchor_frames
from motet.text.languages import find_language
from motet.text.pronunciations import Lexicon
from motet.text.segmenter import TextRules
from motet.text.speakers import disarm_transcript, highest_speaker
from motet.text.splitter import SEGMENT_SIZE
from motet.voices.catalog import Voices
from motet.voices.settings import find_problem
from motet.voices.voice import Voice

CLIP_PADDING_SECONDS = 0.5
"""This much silence follows a clip that the model continues, or it would finish the last word."""
SHORTEST_RAW_SPEAKER_SECONDS = 0.25
"""A speaker's part in a recorded exchange can be a single word, which `raw` passes on as it is."""

# These estimate how much text fits in a generation's context.
_SLOW_CHARACTERS_PER_SECOND = 12
_TOKENS_PER_CHARACTER = 0.5
_TEMPLATE_POSITIONS = 64
_SMALLEST_SEGMENT = 60


@dataclass(slots=True)
class Resolver:
    """Resolves the voices of one request. Its methods raise `RequestError`."""

    engine: Engine
    router: Router
    voices: Voices
    cache: ClipCache
    request_lexicons: tuple[Lexicon, ...]
    server_lexicons: tuple[Lexicon, ...]
    for_preview: bool
    """Whether the request is only previewed, so that its clips need not be encoded."""

    async def resolve(self, options: Options) -> ResolvedRequest:
        checkpoint, voice = await self.router.choose(options)
        return await self.resolve_on(checkpoint, voice, options)

    async def resolve_on(
        self, checkpoint: Checkpoint, voice: Voice | None, options: Options
    ) -> ResolvedRequest:
        """Resolve a request whose checkpoint and voice have been chosen."""
        capabilities, context = checkpoint.capabilities, self.engine.context(checkpoint)
        name, ignored = voice.id if voice else "none", options.unknown_fields
        lexicons = self.request_lexicons
        if voice:
            options, unused = _apply_voice_settings(options, voice, capabilities)
            ignored += unused
            if voice.pronunciations:
                lexicons += (await asyncio.to_thread(lambda: voice.lexicon),)
        script = Script(
            "",
            voice=voice.preset if voice else None,
            language=_language(options.language, capabilities),
            instructions=voice.instruct(options.instructions) if voice else options.instructions,
            non_streaming_mode=options.non_streaming_mode,
            duration_tokens=options.duration_tokens,
            markup_free=not options.raw,
        )
        if options.ref_audio is not None:
            name = "inline"
            script = await self._clone_inline(checkpoint, script, options, options.ref_audio)
            if options.ref_text and not script.ref_text:
                ignored += ("ref_text",)
        elif voice and voice.clip_sha256:
            script = await self._clone_stored(checkpoint, script, options, voice)
        self._check_has_voice(capabilities, script, voice)

        invents = voice is None and script.clip is None and "ref_audio" in capabilities.supports
        anchor = anchor_frames(capabilities, context) if invents else 0
        room = room_for_text(capabilities, context, script, options, anchor)
        keep_whole = _is_best_kept_whole(capabilities, script, options)
        rules = TextRules(
            segment_size(room, keep_whole),
            options.raw,
            capabilities.tags,
            capabilities.lasting_tags,
            plain=options.text_format == "plain",
            lexicons=lexicons + self.server_lexicons,
            language=script.language,
            pauses_split=not (keep_whole or options.duration_tokens),
            speaker_tags=capabilities.reads_speaker_tags,
        )
        sampling = _choose_sampling(options, capabilities)
        return ResolvedRequest(
            options.without_bulk(), checkpoint, name, ignored, script, sampling, rules, anchor, room
        )

    def _check_has_voice(
        self, capabilities: Capabilities, script: Script, voice: Voice | None
    ) -> None:
        if capabilities.needs_clip and voice is None and script.clip is None:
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

    async def _clone_inline(
        self, checkpoint: Checkpoint, script: Script, options: Options, uri: str
    ) -> Script:
        script = _with_transcript(checkpoint, script, options, options.ref_text)
        file, digest = await asyncio.to_thread(_unpack, uri)
        return await self._clone(checkpoint, script, options, file, digest, "ref_audio")

    async def _clone_stored(
        self, checkpoint: Checkpoint, script: Script, options: Options, voice: Voice
    ) -> Script:
        known = _with_transcript(checkpoint, script, options, voice.ref_text)
        digest, padding = voice.clip_sha256 or "", clip_padding(known, options)
        if not self.for_preview and (clip := self.cache.find(checkpoint, digest, padding)):
            return replace(known, clip=clip)
        voice, file = await self.voices.with_clip(voice.id)  # it may just have been replaced
        script = _with_transcript(checkpoint, script, options, voice.ref_text)
        digest = voice.clip_sha256 or ""
        return await self._clone(checkpoint, script, options, file, digest, "voice")

    async def _clone(
        self,
        checkpoint: Checkpoint,
        script: Script,
        options: Options,
        file: bytes,
        digest: str,
        field: str,
    ) -> Script:
        """Give the script the encoding of a clip's file. An error names `field`."""
        prompter, capabilities = checkpoint.prompter, checkpoint.capabilities
        padding, shortest = clip_padding(script, options), shortest_clip(capabilities, options)
        if self.for_preview:  # The size of a segment depends only on the clip's length.
            rate = capabilities.sample_rate
            samples = await clips.load_async(file, rate, field, shortest)
            return replace(script, clip=prompter.blank_clip(len(samples) + round(padding * rate)))

        def check_length(samples: int) -> None:
            unsplit = options.raw or options.duration_tokens
            text = options.input if unsplit and isinstance(options, SpeechRequest) else "a"
            sized = replace(script, text=text, clip=prompter.blank_clip(samples))
            check_fit(prompter.prompt(sized), sized, capabilities, self.engine.context(checkpoint))

        clip = await self.cache.encode(
            checkpoint, file, digest, padding, field, check_length, shortest
        )
        return replace(script, clip=clip)


def room_for_text(
    capabilities: Capabilities, context: int, script: Script, options: Options, anchor: int
) -> int | None:
    """Estimate how much text fits in one generation. Return None if the text must not be split."""
    if options.raw or options.duration_tokens:
        return None
    notes = len(script.instructions or "") + len(script.ref_text or "")
    clip = len(script.clip.codes) if script.clip else anchor
    for speaker in script.speakers:
        notes += len(speaker.transcript or "")
        clip += len(speaker.clip.codes) + capabilities.extra_steps
    if capabilities.reads_speaker_tags and script.ref_text:  # One clip is cloned and continued.
        clip *= 2
    taken = _TEMPLATE_POSITIONS + notes * _TOKENS_PER_CHARACTER + clip
    frames_per_character = 1 / (_SLOW_CHARACTERS_PER_SECOND * capabilities.frame_seconds)
    left = context - taken - 2 * capabilities.extra_steps
    return max(_SMALLEST_SEGMENT, int(left / (_TOKENS_PER_CHARACTER + frames_per_character)))


def segment_size(room: int | None, keep_whole: bool) -> int | None:
    return room if room is None or keep_whole else min(room, SEGMENT_SIZE)


def shortest_clip(capabilities: Capabilities, options: Options) -> float:
    is_raw_dialogue = options.raw and capabilities.reads_speaker_tags
    return SHORTEST_RAW_SPEAKER_SECONDS if is_raw_dialogue else clips.MIN_CLIP_SECONDS


def clip_padding(script: Script, options: Options) -> float:
    return CLIP_PADDING_SECONDS if script.ref_text and not options.raw else 0.0


def _is_best_kept_whole(capabilities: Capabilities, script: Script, options: Options) -> bool:
    """Return whether a second generation could not keep the speakers of the first."""
    whole = options if isinstance(options, SpeechRequest) else None
    if not capabilities.reads_speaker_tags or (whole and whole.turns):
        return capabilities.designs_voices
    with_clips = len(options.references) if options.references else int(script.clip is not None)
    return highest_speaker(whole.input if whole else "") > with_clips


def _apply_voice_settings(
    options: Options, voice: Voice, capabilities: Capabilities
) -> tuple[Options, tuple[str, ...]]:
    """Fill what the request leaves out from the voice, and name the settings that cannot apply.

    Pronunciations are left to the caller, because they add to the request's own.
    """
    is_dialogue = isinstance(options, SpeechRequest) and bool(options.turns)
    applied, ignored = {}, []
    for name, value in voice.given_settings().items():
        overridden = name in options.model_fields_set and getattr(options, name) is not None
        if overridden or name == "pronunciations":
            continue
        is_shared = is_dialogue and name in ("speed", "volume")  # all turns have one encoder
        if is_shared or find_problem(name, value, capabilities):
            ignored.append(f"voice.{name}")
        else:
            applied[name] = value
    return options.model_copy(update=applied) if applied else options, tuple(ignored)


def _language(spelling: str, capabilities: Capabilities) -> str | None:
    if spelling.strip().lower() in ("auto", ""):
        return None
    if "language" not in capabilities.supports:
        raise unsupported("language")
    return find_language(spelling, capabilities.languages)


def _with_transcript(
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


def _unpack(uri: str) -> tuple[bytes, str]:
    file = clips.from_base64(uri)
    return file, clips.digest(file)


def _choose_sampling(
    options: Options, capabilities: Capabilities
) -> tuple[SamplingParams, SamplingParams]:
    """Return the parameters of the main sampler and of the secondary one."""
    o, default = options, capabilities.sampling
    main = _sampling_params(default.main, o.temperature, o.top_k, o.top_p, o.repetition_penalty)
    temperature = 0.0 if o.temperature == 0 else o.subtalker_temperature
    return main, _sampling_params(
        default.secondary, temperature, o.subtalker_top_k, o.subtalker_top_p, None
    )


def _sampling_params(
    default: SamplingParams,
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    repetition_penalty: float | None,
) -> SamplingParams:
    return SamplingParams(
        default.temperature if temperature is None else temperature,
        default.top_k if top_k is None else min(max(top_k, 0), 2**31 - 1),
        top_p or default.top_p,
        repetition_penalty or default.repetition_penalty,
    )
