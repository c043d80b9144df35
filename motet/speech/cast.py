"""Resolves a request that has several voices, which are its `turns` or its `references`."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from motet.audio import clips
from motet.errors import RequestError, invalid
from motet.models.prompt import MOST_SPEAKERS, Script, SpeakerClip
from motet.speech.request import Options, Reference, Turn
from motet.speech.resolved import ResolvedRequest, ResolvedTurn
from motet.speech.resolver import Resolver, clip_padding, room_for_text, segment_size, shortest_clip

TURN_PAUSE_SECONDS = 0.3
"""This much silence follows a turn of a dialogue, unless it is the last or names its own pause."""


async def resolve_references(
    resolver: Resolver, options: Options, references: list[Reference]
) -> ResolvedRequest:
    """Resolve a text with speaker tags, whose speakers have these clips."""
    voices, files = [], []
    for index, each in enumerate(references):
        own = options.model_copy(update={"ref_audio": each.audio_path, "ref_text": each.text})
        try:
            voices.append(await resolver.resolve(own))
        except RequestError as error:
            if error.param != "ref_audio":
                raise
            message = f"In references[{index}]: {error}"
            raise RequestError(error.code, message, "references") from None
        files.append(await asyncio.to_thread(clips.from_base64, each.audio_path))
    keep_whole = not voices[0].text_rules.pauses_split
    return (await _share_script(resolver, voices, files, keep_whole))[0]


async def resolve_turns(resolver: Resolver, options: Options, turns: list[Turn]) -> ResolvedRequest:
    """Resolve each voice once, so that one which the model invents lasts for all its turns."""
    speakers: dict[tuple[str | None, str | None], ResolvedRequest] = {}
    resolved_turns = []
    for index, turn in enumerate(turns):
        if (key := (turn.voice, turn.instructions)) not in speakers:
            speakers[key] = await _resolve_turn(resolver, options, turn, index)
        pause = turn.pause_after
        if pause is None:
            pause = TURN_PAUSE_SECONDS if index + 1 < len(turns) else 0.0
        resolved_turns.append(ResolvedTurn(speakers[key], turn.input, pause))
    if len({each.capabilities.sample_rate for each in speakers.values()}) > 1:
        raise invalid("turns", "choose voices whose checkpoints have the same sample rate")
    ignored = dict.fromkeys(name for each in speakers.values() for name in each.ignored)
    first = resolved_turns[0].resolved
    dialogue = replace(first, ignored=tuple(ignored), turns=tuple(resolved_turns))
    if not first.capabilities.reads_speaker_tags:
        return dialogue
    return await _with_speaker_tags(resolver, dialogue, options, turns)


async def _resolve_turn(
    resolver: Resolver, options: Options, turn: Turn, index: int
) -> ResolvedRequest:
    own: dict[str, str | None] = {"instructions": turn.instructions or options.instructions}
    if turn.voice is not None:
        own |= {"voice": turn.voice, "ref_audio": None, "ref_text": None}
    try:
        return await resolver.resolve(options.model_copy(update=own))
    except RequestError as error:
        raise RequestError(error.code, f"In turns[{index}]: {error}", error.param) from None


async def _with_speaker_tags(
    resolver: Resolver, dialogue: ResolvedRequest, options: Options, turns: list[Turn]
) -> ResolvedRequest:
    """Translate the turns into one tagged script. If they do not fit one, they stay apart."""
    # A speaker is a stored voice, an invented one with a name, or (None) the request's clip.
    names: list[str | None] = []
    for turn, own in zip(turns, dialogue.turns, strict=True):
        name = own.resolved.voice if own.resolved.script.clip else turn.voice or options.voice
        names.append(None if options.ref_audio and turn.voice is None else name)
    voices = dict(zip(names, (turn.resolved for turn in dialogue.turns), strict=True))
    if not _can_share_a_generation([turn.resolved for turn in dialogue.turns], len(voices)):
        return dialogue
    cloned = [name for name, voice in voices.items() if voice.script.clip]
    order = cloned + [name for name in voices if name not in cloned]
    files = [
        (await resolver.voices.with_clip(name))[1]
        if name
        else await asyncio.to_thread(clips.from_base64, options.ref_audio or "")
        for name in cloned
    ]
    keep_whole = len(cloned) < len(order)
    shared = await _share_script(resolver, [voices[name] for name in order], files, keep_whole)
    tagged = tuple(  # The model times the change of speaker, so no pause is added by default.
        ResolvedTurn(shared[index], turn.input, turn.pause_after or 0.0, index + 1)
        for turn, index in zip(turns, map(order.index, names), strict=True)
    )
    ignored = dict.fromkeys(dialogue.ignored)
    if not all(voices[name].script.ref_text for name in cloned):
        ignored |= {voices[n].transcript_field: None for n in cloned if voices[n].script.ref_text}
    return replace(tagged[0].resolved, ignored=tuple(ignored), turns=tagged, packs_turns=True)


def _can_share_a_generation(turns: Sequence[ResolvedRequest], speakers: int) -> bool:
    """Return whether the turns fit one prompt, which has only one style and one language."""
    styles = {(v.checkpoint.index, v.script.instructions, v.script.language) for v in turns}
    return len(styles) == 1 and speakers <= MOST_SPEAKERS


async def _share_script(
    resolver: Resolver, voices: Sequence[ResolvedRequest], files: Sequence[bytes], keep_whole: bool
) -> list[ResolvedRequest]:
    """Give the voices one script that has them all. Those with clips come first, with `files`."""
    first = voices[0]
    script = await _script_for_all(resolver, voices, files)
    context = resolver.engine.context(first.checkpoint)
    room = room_for_text(first.capabilities, context, script, first.options, first.anchor_frames)
    size = segment_size(room, keep_whole)
    return [
        replace(
            voice,
            script=script,
            text_rules=replace(voice.text_rules, size=size, pauses_split=not keep_whole),
            anchor_frames=first.anchor_frames,
            room=room,
            speaker=first.speaker,
        )
        for voice in voices
    ]


async def _script_for_all(
    resolver: Resolver, voices: Sequence[ResolvedRequest], files: Sequence[bytes]
) -> Script:
    """Make the voices `[S1]`, `[S2]` and so on.

    If every clip has a transcript, the model continues them all, joined end to end. The codec's
    output depends on what came before, so they are encoded once more as one clip.
    """
    script, checkpoint, options = voices[0].script, voices[0].checkpoint, voices[0].options
    speakers = tuple(SpeakerClip(v.script.clip, v.script.ref_text) for v in voices if v.script.clip)
    if len(speakers) < 2:
        return script
    if not all(each.transcript for each in speakers):
        cloned = tuple(SpeakerClip(each.clip) for each in speakers)
        return replace(script, clip=None, ref_text=None, speakers=cloned)
    if resolver.for_preview:  # It needs only the joined clip's length.
        frames = sum(len(each.clip.codes) for each in speakers)
        joined = checkpoint.prompter.blank_clip(frames * checkpoint.capabilities.hop)
    else:
        digest = await asyncio.to_thread(lambda: "+".join(map(clips.digest, files)))
        padding = clip_padding(script, options)
        shortest = shortest_clip(checkpoint.capabilities, options)
        joined = await resolver.cache.encode(
            checkpoint, files, digest, padding, "references", lambda _: None, shortest
        )
    return replace(script, clip=joined, ref_text=None, speakers=speakers)
