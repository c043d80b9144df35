"""Which frames the codec decodes next. Plain data in, plain data out; the clock is an argument."""

from collections.abc import Sequence
from dataclasses import dataclass
from operator import itemgetter

from motet.engine.core.costs import Costs
from motet.engine.core.stream import UNHURRIED_SECONDS, Stream
from motet.kernels.rows import MAX_CHUNK

HURRY_SECONDS = 0.2
"""With less audio than this in the listener's hands, a frame does not wait for company."""
PREBUFFER_FRAMES = 3
"""The first chunk on a loaded machine, where one frame might not last until the next is made."""


@dataclass(frozen=True, slots=True)
class Chunk:
    stream: Stream
    start: int
    end: int


def next_chunks(
    streams: Sequence[Stream], now: float, costs: Costs, most: int, growth: int
) -> list[Chunk]:
    """Up to `most` frames, the nearest deadline first. The streams are advanced past them.

    The first chunk ends with the first frame of sound: a call before that would only slow the step
    that makes it. Chunks then double up to MAX_CHUNK, but a listener who is nearly dry gets
    whatever exists. A stream that has always run alone waits for a `growth`th of what it has heard,
    whatever the clock says, so that its rounding, and with it every sample, repeats.
    """
    for stream in streams:
        stream.alone &= len(streams) == 1
    alone, due = all(stream.alone for stream in streams), []
    round_seconds = 0 if alone else costs.round(len(streams))
    hurry_at = now + max(HURRY_SECONDS, 1.25 * costs.prebuffer(len(streams)))
    for stream in streams:
        start = stream.decoded
        total = stream.frames + (stream.spec.flush_frames if stream.ending else 0)
        if start == total:
            continue
        deadline = stream.deadline(start) if stream.job.paced else now + UNHURRIED_SECONDS
        hurried = not alone and deadline is not None and deadline < hurry_at
        heard = start - stream.quiet_frames
        if start < stream.primer_frames:  # decoded apart, so that the state after it can be kept
            total = wanted = stream.primer_frames
        elif heard <= 0:
            loaded = round_seconds > stream.pace / 4
            first = PREBUFFER_FRAMES if loaded else stream.spec.silent_frames + 1
            wanted = stream.quiet_frames + first
        else:
            wanted = start + (max(1, heard // growth) if alone else heard)
        wanted = min(wanted, start + MAX_CHUNK)
        if total >= wanted or (hurried and heard > 0) or stream.ending or stream.stalled:
            end = min(total, wanted if alone else start + MAX_CHUNK)
            due.append((now + HURRY_SECONDS / 2 if deadline is None else deadline, stream, end))
    if not due:
        return []

    # As a step does, a call ends well before the first deadline, but leaves out no hurried frame.
    room = most
    if not alone and (slacks := [s.slack(s.decoded, now) for s in streams if s.job.paced]):
        room = costs.codec.within(min(slacks) / 4)
    chunks, used = [], 0
    for deadline, stream, end in sorted(due, key=itemgetter(0)):
        free = min(
            max(room - used, PREBUFFER_FRAMES * (deadline < now + HURRY_SECONDS)), most - used
        )
        if free == 0:
            break
        chunks.append(Chunk(stream, stream.decoded, min(end, stream.decoded + free)))
        used += chunks[-1].end - stream.decoded
        stream.decoded = chunks[-1].end
    return chunks
