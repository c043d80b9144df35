"""Divides memory between streams, primed voices and the KV cache."""

from dataclasses import dataclass

from motet.engine.settings import Settings
from motet.errors import StartupError

GB = 10**9
TYPICAL_POSITIONS = 320
"""A stream is allowed for only if the cache has this much for it; longer ones may preempt."""
AMPLE_POSITIONS = 1024
"""More than this for each stream is memory wasted."""
LEAST_POSITIONS = 2048
"""A prompt with a clip, and a segment of speech."""


@dataclass(frozen=True)
class Sizes:
    streams: int
    voices: int
    pages: int


def divide(
    settings: Settings,
    memory: float | None,
    most_streams: int,
    state_bytes: int,
    position_bytes: int,
    page_size: int,
) -> Sizes:
    """`memory` is what the weights and activations leave. None: there is no fixed budget."""
    budget = 2 * GB + LEAST_POSITIONS * position_bytes if memory is None else memory
    voices = int(min(max(budget / 32 // state_bytes, 1), 64))
    budget -= (voices + 1) * state_bytes

    positions = settings.kv_cache_tokens
    if positions:
        fit = (budget - positions * position_bytes * (memory is not None)) // state_bytes
    else:
        fit = budget // (state_bytes + TYPICAL_POSITIONS * position_bytes)
    streams = settings.max_streams or int(min(max(fit, 1), most_streams))
    budget -= streams * state_bytes
    if not positions:
        ample = max(streams, 8) * AMPLE_POSITIONS
        positions = int(max(min(budget // position_bytes, ample), LEAST_POSITIONS))

    if memory is not None and (lack := positions * position_bytes - budget) > 0:
        raise StartupError(
            f"The GPU is {lack / GB:.1f} GB short for {streams} streams and {positions} cached "
            "positions. Lower --max-streams or --kv-cache-tokens, raise --gpu-memory, or use "
            "--quantize fp8 or a smaller model."
        )
    return Sizes(streams, voices, pages=-(-positions // page_size))
