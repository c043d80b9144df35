"""Puts silence between the words of one generation, where a pause may not start a new one."""

import asyncio
from collections.abc import AsyncIterator

import numpy as np
from numpy.typing import NDArray

from motet.audio.alignment import align
from motet.speech.events import Silence
from motet.speech.guards import GuardedSegment
from motet.text.segment import Segment

SEARCH_SECONDS = 0.08
"""Word times are approximate, so the cut is made at the quietest place this near to one."""
FADE_SECONDS = 0.005
"""The audio fades out before a cut and in after it, or the cut would click."""


def audio_with_pauses(running: GuardedSegment) -> AsyncIterator[bytes | Silence]:
    """Yield a segment's audio. Once it has a pause, the rest is held until it is complete."""
    may_get_pauses = running.takes_words and not running.resolved.text_rules.pauses_split
    return _held_and_cut(running) if running.has_pauses or may_get_pauses else running.audio()


async def _held_and_cut(running: GuardedSegment) -> AsyncIterator[bytes | Silence]:
    rate = running.resolved.capabilities.sample_rate
    audio, sent = bytearray(), 0
    async for pcm in running.audio():
        audio += pcm
        if not running.has_pauses:
            sent = len(audio)
            yield pcm
    if sent < len(audio):
        parts = await asyncio.to_thread(
            _insert, bytes(audio), sent // 2, rate, running.segment, running.is_complete
        )
        for part in parts:
            yield part


def _insert(
    pcm: bytes, start: int, rate: int, segment: Segment, complete: bool
) -> list[bytes | Silence]:
    """Cut the audio from the sample `start` on at each pause. Words not reached get no pause."""
    words = segment.words()
    spans = align(pcm, rate, [word.spoken for word in words], complete=complete)
    samples = np.frombuffer(pcm, np.int16).copy()
    fade = np.linspace(0, 1, round(FADE_SECONDS * rate))
    parts: list[bytes | Silence] = []
    for index, (word, span) in enumerate(zip(words, spans, strict=False)):
        if not word.pause_before:
            continue
        gap_start = spans[index - 1].end if index else 0.0
        cut = max(start, _quietest(samples, rate, gap_start, span.start)) if index else start
        before, after = samples[start:cut][-len(fade) :], samples[cut : cut + len(fade)]
        before[:] = before * fade[: len(before)][::-1]
        after[:] = after * fade[: len(after)]
        parts += [samples[start:cut].tobytes(), Silence(word.pause_before)]
        start = cut
    parts.append(samples[start:].tobytes())
    trailing = round(sum(segment.pauses_within) - sum(word.pause_before for word in words), 6)
    return list(filter(None, [*parts, Silence(trailing) if trailing and complete else None]))


def _quietest(samples: NDArray[np.int16], rate: int, start: float, end: float) -> int:
    """Find the sample in the middle of the quietest 10 ms in or near a gap between two words."""
    first = max(0, round((start - SEARCH_SECONDS) * rate))
    near = samples[first : round((end + SEARCH_SECONDS) * rate)].astype(np.float64)
    window = rate // 100
    if len(near) <= window:
        return min(first, len(samples))
    energy = np.cumsum(near**2)
    return first + int(np.argmin(energy[window:] - energy[:-window])) + window // 2
