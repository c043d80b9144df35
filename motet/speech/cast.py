"""Brings several voices into one generation, on a model that chooses among them by speaker tags."""

import asyncio
from collections.abc import Sequence
from dataclasses import replace

from motet.audio import clips
from motet.models.prompt import MOST_SPEAKERS, Script, SpeakerClip
from motet.speech.clip_cache import ClipCache
from motet.speech.resolved import ResolvedRequest


def can_share_a_generation(turns: Sequence[ResolvedRequest], speakers: int) -> bool:
    """A prompt has room for a few speakers, but for only one style and one language."""
    styles = {(v.checkpoint.index, v.script.instructions, v.script.language) for v in turns}
    return len(styles) == 1 and speakers <= MOST_SPEAKERS


async def script_for_all(
    voices: Sequence[ResolvedRequest],
    files: Sequence[bytes],
    cache: ClipCache | None,
    padding: float,
    shortest: float,
) -> Script:
    """Make the voices `[S1]`, `[S2]` and so on. Those with clips come first, and have `files`.

    If every clip has a transcript, the model continues them all, joined end to end. The codec's
    output depends on what came before, so they are encoded once more as one clip. A preview needs
    only that clip's length, and gives no `cache`.
    """
    script, checkpoint = voices[0].script, voices[0].checkpoint
    speakers = tuple(SpeakerClip(v.script.clip, v.script.ref_text) for v in voices if v.script.clip)
    if len(speakers) < 2:
        return script
    if not all(each.transcript for each in speakers):
        cloned = tuple(SpeakerClip(each.clip) for each in speakers)
        return replace(script, clip=None, ref_text=None, speakers=cloned)
    if cache is None:
        frames = sum(len(each.clip.codes) for each in speakers)
        joined = checkpoint.prompter.blank_clip(frames * checkpoint.capabilities.hop)
    else:
        digest = await asyncio.to_thread(lambda: "+".join(map(clips.digest, files)))
        joined = await cache.encode(
            checkpoint, files, digest, padding, "references", lambda _: None, shortest
        )
    return replace(script, clip=joined, ref_text=None, speakers=speakers)
