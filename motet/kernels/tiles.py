"""How a matrix product is cut into programs. Rules, not autotuning, so that start-up is short."""

from dataclasses import dataclass, replace

from triton import cdiv, next_power_of_2

from motet.kernels.launch import chip


@dataclass(frozen=True)
class Tile:
    """A program's share: `rows` by `columns` of the result, `depth` inputs at a time."""

    rows: int
    columns: int
    depth: int
    warps: int = 4
    stages: int = 3
    splits: int = 1
    """Programs that share one tile, each with a part of the inputs."""
    extra: int = 0
    """Further columns, since a block's width must be a power of two: 192 is 128 and 64."""
    lanes: int = 1
    early_norm: bool = False
    registers: int | None = None
    tma: bool = False
    release: int = 0
    ahead: int = 12 << 20

    def programs(self, rows: int, columns: int) -> int:
        return cdiv(rows, self.rows) * cdiv(columns, self.columns + self.extra)

    def fitted(self, itemsize: int) -> "Tile":
        """With no more stages than this GPU's shared memory holds."""
        stage = (self.rows + self.columns + self.extra) * self.depth * itemsize
        return replace(self, stages=max(1, min(self.stages, chip().shared_bytes // stage)))


FLOAT32 = Tile(32, 32, 32, stages=2)
"""Exact products do not run on tensor cores, and larger tiles of them take long to compile."""


def resident_tile(rows: int, columns: int, depth: int, itemsize: int) -> Tile:
    """For weights held in registers: about 32 KB a program, read 16 bytes a thread at a time."""
    warps = 8 if depth > 4096 else 4 if depth >= 1024 else 2
    held = next_power_of_2(cdiv(16 << 10, depth * itemsize))
    return Tile(rows, min(max(held, 2), 16), warps * 256, warps)


def linear_tile(rows: int, columns: int, depth: int, itemsize: int) -> Tile:
    if rows <= 2:
        return resident_tile(rows, columns, depth, itemsize)
    if itemsize == 4:
        return FLOAT32
    choices = [
        Tile(128, 256, 64, 8, 4, release=2, early_norm=True),
        Tile(128, 128, 64, 8, 4, release=2, early_norm=True),
        Tile(64, 128, 64, 4, 4),
        Tile(64, 64, 128, 4, 3),
        Tile(64, 32, 128, 4, 4),
        Tile(32, 32, 128, 4, 4),
        Tile(16, 32, 256, 4, 4),
        Tile(16, 16, 256, 4, 4),
    ]
    return _first_to_fill(choices, rows, columns).fitted(2)


def conv_tile(rows: int, columns: int, channels: int, itemsize: int) -> Tile:
    if itemsize == 4:
        return FLOAT32
    choices = [
        Tile(128, 128, 64, 8, 3),
        Tile(128, 64, 64, 4, 3),
        Tile(64, 64, 64, 4, 4),
        Tile(32, 32, 128, 4, 4),
        Tile(16, 16, 256, 4, 4),
    ]
    tile = _first_to_fill(choices, rows, columns)
    depth = max(16, min(tile.depth, channels & -channels))
    width = max(16, min(tile.columns, next_power_of_2(columns)))
    return replace(tile, depth=depth, columns=width).fitted(itemsize)


def unit_tile(rows: int, channels: int, itemsize: int) -> Tile | None:
    """For a residual unit in one kernel, whose programs each need every channel."""
    if channels > (32 if itemsize == 4 else 192):
        return None
    if itemsize == 4:
        return FLOAT32
    depth = max(16, min(64, channels & -channels))
    if channels > 128:
        return Tile(128, 128, depth, 8, 3, extra=64).fitted(itemsize)
    return Tile(128, max(16, next_power_of_2(channels)), depth, 8, 4).fitted(itemsize)


def _first_to_fill(choices: list[Tile], rows: int, columns: int) -> Tile:
    """The largest tile that leaves few processors idle."""
    for tile in choices:
        fills = tile.programs(rows, columns) >= 0.7 * chip().processors
        if fills and tile.rows <= max(16, next_power_of_2(rows)):
            return tile
    return choices[-1]
