"""Whose rows a batch holds. Streams are packed end to end, with no padding between them."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from torch import Tensor

MAX_CHUNK = 16
"""The most frames of one stream in one call of a codec."""
UNENDED = 1 << 19
"""In `Frames.totals`: the last frame is not known yet. Times a hop, it still fits an int32."""


@dataclass(frozen=True)
class Block:
    """Neighbouring runs of one length, which plain torch can treat as a rectangle."""

    entries: slice
    runs: int
    length: int
    slots: Tensor  # [runs]
    starts: Tensor  # [runs], each run's first position
    end: int
    """One past the highest position."""


@dataclass(frozen=True, kw_only=True)
class Rows:
    """An entry for each position in the batch. Padding entries belong to a spare slot."""

    slots: Tensor  # [entries] int32
    positions: Tensor  # [entries] int32
    table: Tensor | None = None
    """[slots, pages] int32. Without it, slot s keeps its positions in page s, as a ring."""
    distinct: bool = False
    """No entry attends to another one of this batch."""

    @cached_property
    def blocks(self) -> list[Block]:
        """Reads the device, so only the plain kernels use it."""
        slots, positions = self.slots.tolist(), self.positions.tolist()
        firsts = [
            i
            for i in range(len(slots))
            if i == 0 or slots[i] != slots[i - 1] or positions[i] != positions[i - 1] + 1
        ]
        lengths = [b - a for a, b in zip(firsts, [*firsts[1:], len(slots)], strict=True)]
        blocks, start = [], 0
        for length, same in groupby(lengths):
            runs = len(list(same))
            entries = slice(start, start + runs * length)
            heads = slice(start, entries.stop, length)
            slot, first = self.slots[heads].long(), self.positions[heads].long()
            blocks.append(Block(entries, runs, length, slot, first, max(positions[entries]) + 1))
            start = entries.stop
        return blocks

    @cached_property
    def memo(self) -> dict[object, object]:
        """Index arithmetic that every layer would otherwise repeat."""
        return {}


@dataclass(frozen=True, kw_only=True)
class Frames(Rows):
    """A codec's batch: an entry a frame, and one run of consecutive frames (a chunk) a stream.

    A signal with `rate` steps a frame is [entries * rate, channels]. State needs no reset: what
    lies before a stream's position 0 is never read.
    """

    before: Tensor  # [entries] int32, frames of the same chunk that precede this one
    after: Tensor  # [entries] int32, and that follow it
    totals: Tensor  # [entries] int32, frames in the whole stream, or UNENDED
    state: Tensor  # [slots, StateLayout.size], in the codec's dtype


@dataclass(frozen=True)
class Region:
    """One layer's part of a stream's codec state."""

    offset: int
    shape: tuple[int, ...]

    def of(self, state: Tensor) -> Tensor:
        """A view [slots, *shape]. Only its first axis is strided."""
        part = state[:, self.offset : self.offset + math.prod(self.shape)]
        return part.view(len(state), *self.shape)


class StateLayout:
    """A stream's codec state is one flat row, so that it is sized and copied as a whole."""

    def __init__(self) -> None:
        self.size = 0

    def reserve(self, *shape: int) -> Region:
        region = Region(self.size, shape)
        self.size += math.ceil(math.prod(shape) / 64) * 64  # keeps every region aligned
        return region
