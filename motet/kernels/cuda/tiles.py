"""Chooses how a matmul is divided into programs. It uses rules, because autotuning is slow.

The rules follow sweeps on an H100, in which whole layers of each family were timed. The numbers
that differ from chip to chip are in `chips.py`.
"""

from dataclasses import dataclass, replace
from functools import cache
from typing import Literal, Self

from triton import cdiv, next_power_of_2

from motet.kernels.cuda.chips import chip


@dataclass(frozen=True)
class Tile:
    """One program computes `rows` by `columns` of the result, from `depth` inputs at a time."""

    rows: int
    columns: int
    depth: int
    warps: int = 4
    stages: int = 3
    extra: int = 0
    """The width of a second block, because a width must be a power of two: 192 is 128 + 64."""
    registers: int | None = None
    kernel: Literal["vector", "resident", "tiled"] = "tiled"

    def programs(self, rows: int, columns: int) -> int:
        return int(cdiv(rows, self.rows) * cdiv(columns, self.columns + self.extra))

    def fitted(self) -> Self:
        """Return this tile with no more bfloat16 stages than the GPU's shared memory holds."""
        buffer_bytes = (self.rows + self.columns + self.extra) * self.depth * 2
        most = chip().shared_bytes // buffer_bytes + chip().tuning.buffers_saved
        return replace(self, stages=min(self.stages, most))


FLOAT32 = Tile(32, 32, 32, stages=2)
"""Exact matmuls do not run on tensor cores, and larger tiles of them take long to compile."""

_LINEAR = [
    Tile(64, 16, 256, stages=4),
    Tile(64, 32, 256, stages=4),
    Tile(64, 64, 128, stages=6),
    Tile(64, 128, 128, stages=4),
    Tile(128, 128, 64, warps=8, stages=5),
    Tile(128, 256, 64, warps=8, stages=4),
]
_CONV_IN_ONE_WAVE = [
    Tile(16, 32, 128, stages=6),
    Tile(64, 32, 128, stages=6),
    Tile(64, 64, 128, stages=5),
    Tile(64, 128, 128, stages=4),
    Tile(128, 64, 64, warps=8, stages=6, extra=32),
    Tile(128, 128, 64, warps=8, stages=5),
]
_CONV_IN_MANY = [Tile(128, 128, 64), Tile(128, 64, 64, extra=32)]
"""Two of these fit on an SM, so that one multiplies while the other stores."""


@cache
def linear_tile(rows: int, columns: int, depth: int, itemsize: int) -> Tile:
    size, small_bytes = columns * depth * itemsize, chip().tuning.small_bytes
    if rows == 1 or (rows == 2 and (depth > 2048 or size > 9_000_000)):
        warps = 8 if depth > 4096 else 4 if depth > 1024 or rows == 2 else 2
        held = next_power_of_2(cdiv(rows << 14, depth * itemsize))
        return Tile(rows, min(max(held, 2), 16), warps * 256, warps, kernel="vector")
    if itemsize == 4:
        return FLOAT32
    if rows <= 8 and (depth <= 2560 or (depth <= 6144 and size <= 2 * small_bytes)):
        return _resident(8, 8 if rows == 2 or depth > 2048 else 16, depth)
    if rows <= 16 and min(columns, depth) <= 1024 and depth <= 3072:
        return _resident(16 if depth <= 1024 else 8, 8 if 1024 < depth <= 2048 else 16, depth)
    return _quickest(_LINEAR, rows, columns).fitted()


@cache
def conv_tile(rows: int, columns: int, channels: int, itemsize: int) -> Tile:
    if itemsize == 4:
        return FLOAT32
    one_wave = _CONV_IN_ONE_WAVE[-1].programs(rows, columns) <= chip().sms
    if one_wave:
        tile = _quickest(_CONV_IN_ONE_WAVE, rows, columns)
    else:
        tile = min(_CONV_IN_MANY, key=lambda tile: -columns % (tile.columns + tile.extra))
    if columns <= 64:
        tile = replace(tile, columns=max(16, min(tile.columns, next_power_of_2(columns))), extra=0)
    return replace(tile, depth=_dividing(channels, tile.depth)).fitted()


def unit_tile(rows: int, channels: int, itemsize: int) -> Tile | None:
    """Choose the tile for a residual unit in one kernel, or None if it should be two kernels.

    In one kernel, each program must hold every channel.
    """
    if itemsize == 4 or channels > 192 or rows < 64 * chip().sms:
        return None
    depth = _dividing(channels, 64)
    if channels > 128:
        return Tile(64, 128, depth, extra=64).fitted()
    if 64 < channels <= 96:
        return Tile(128, 64, depth, stages=5, extra=32, registers=168).fitted()
    return Tile(128, max(16, next_power_of_2(channels)), depth).fitted()


def _resident(rows: int, columns: int, depth: int) -> Tile:
    warps = 8 if depth > 2048 else 4
    return Tile(rows, columns, warps * 32, warps, kernel="resident")


def _dividing(channels: int, most: int) -> int:
    """Choose a depth that tensor cores accept, and that divides `channels` if that is possible."""
    return max(16, min(most, channels & -channels))


def _quickest(choices: list[Tile], rows: int, columns: int) -> Tile:
    """Choose the fastest tile. A program's time is that of its loads or of its arithmetic."""

    def time(tile: Tile) -> float:
        width = tile.columns + tile.extra
        waves: int = cdiv(tile.programs(rows, columns), chip().sms)
        return waves * max(tile.rows + width, tile.rows * width / chip().tuning.products_per_load)

    return min(choices, key=time)
