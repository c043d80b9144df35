"""Speaks test sentences in every way that a checkpoint has of choosing a voice."""

import time
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np

from motet.library.asynchronous import AsyncSynthesizer
from motet.models.prompt import Capabilities, Samples

SENTENCES = (
    "The morning train was late, so we walked along the river instead.",
    "Could you leave the window open when you go out this evening?",
    "She found the old letters in a box under the kitchen stairs.",
    "Nobody expected the weather to change so quickly. Please bring a warm coat.",
)
CLIP_TEXT = "This is how my voice sounds when I read a few words aloud in a quiet room."
DESCRIPTION = "A calm woman with a clear voice, who speaks at an even pace."


@dataclass(frozen=True)
class Way:
    """One way to choose a voice, and the requests that try it."""

    name: str
    requests: list[tuple[str, dict[str, Any]]]
    """The text and the options of each request."""


@dataclass(frozen=True)
class Take:
    """One sentence as it was spoken."""

    text: str
    voice: str | None
    wave: Samples
    ended_by_itself: bool
    """The model chose to stop. Otherwise a guard or a limit cut it off."""
    seconds_taken: float


async def ways_of(can: Capabilities) -> list[Way]:
    def way(name: str, *choices: dict[str, Any]) -> Way:
        """Use each choice at least once, and each sentence too."""
        count = max(len(choices), len(SENTENCES))
        return Way(name, list(islice(zip(cycle(SENTENCES), cycle(choices)), count)))

    ways = []
    if can.voices:
        ways.append(way("presets", *({"voice": voice} for voice in can.voices)))
    elif not (can.needs_clip or can.designs_voices):
        ways.append(way("invented voice", {}))
    if "instructions" in can.supports:
        ways.append(way("description", {"instructions": DESCRIPTION}))
    if "ref_audio" in can.supports:
        clip = await _clip()
        ways.append(way("clip", {"ref_audio": clip}))
        ways.append(way("clip and transcript", {"ref_audio": clip, "ref_text": CLIP_TEXT}))
    return ways


async def speak(synthesizer: AsyncSynthesizer, text: str, options: dict[str, Any]) -> Take:
    start = time.monotonic()
    speech = await synthesizer.say(text, seed=1, response_format="pcm", **options)
    wave = np.frombuffer(speech.audio, np.int16).astype(np.float32) / np.float32(32768)
    ended = speech.finish_reason == "stop"
    return Take(text, options.get("voice"), wave, ended, time.monotonic() - start)


async def first_audio_seconds(
    synthesizer: AsyncSynthesizer, text: str, options: dict[str, Any]
) -> float:
    """Stream the text as a listener would, and stop at the first chunk."""
    start = time.monotonic()
    chunks = synthesizer.stream(text, seed=1, response_format="pcm", **options)
    await anext(chunks, b"")
    seconds = time.monotonic() - start
    await chunks.aclose()
    return seconds


async def _clip() -> bytes:
    """Have the bundled model record a clip to clone, since motet ships no recording."""
    async with AsyncSynthesizer("demo", device="cpu", max_streams=1) as demo:
        return (await demo.say(CLIP_TEXT, temperature=0, response_format="wav")).audio
