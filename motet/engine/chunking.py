"""Which frames the codec decodes next. Plain data in, plain data out; the clock is an argument."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

from motet.engine.stream import Stream
from motet.kernels.rows import MAX_CHUNK

HURRY_SECONDS = 0.2
"""With less audio than this in the listener's hands, a frame does not wait for company."""


@dataclass(frozen=True, slots=True)
class Chunk:
    stream: Stream
    start: int
    end: int


def next_chunks(streams: Sequence[Stream], now: float, room: int, growth: int) -> list[Chunk]:
    """Up to `room` frames, the nearest deadline first. The streams are advanced past them.

    A chunk waits until it is a `growth`th of what was heard before it: one frame at first, and
    MAX_CHUNK in the end. A stream that runs alone keeps to exactly that, whatever the clock says,
    so that its rounding, and with it every sample, repeats.
    """
    alone, due = len(streams) == 1, []
    for stream in streams:
        start = stream.decoded
        total = stream.frames + (stream.format.flush_frames if stream.ending else 0)
        if start == total:
            continue
        if start < stream.primer_frames:  # decoded apart, so that the state after it can be kept
            total = wanted_end = stream.primer_frames
        else:
            heard = start - stream.quiet_frames
            wanted_end = max(start, stream.quiet_frames) + max(1, heard // growth)
        wanted_end = min(wanted_end, start + MAX_CHUNK)
        deadline = stream.deadline(start) if stream.job.paced else now + 1
        deadline = now + HURRY_SECONDS / 2 if deadline is None else deadline
        hurried = not alone and total > stream.quiet_frames and deadline < now + HURRY_SECONDS
        if total >= wanted_end or hurried or stream.ending or stream.stalled:
            due.append((deadline, stream, min(total, wanted_end if alone else start + MAX_CHUNK)))

    chunks = []
    for _, stream, end in sorted(due, key=itemgetter(0)):
        if end - stream.decoded > room:
            break
        room -= end - stream.decoded
        chunks.append(Chunk(stream, stream.decoded, end))
        stream.decoded = end
    return chunks
