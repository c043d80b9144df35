"""Chooses the tile for `wide_conv.cu`, and launches it."""

from functools import cache
from math import ceil
from typing import NamedTuple

import torch
from torch import Tensor

from motet.kernels.cuda.chips import chip
from motet.kernels.hopper.narrow_conv import stream_arguments
from motet.kernels.hopper.nvrtc import Grid, launch
from motet.kernels.reference.conv import Conv, Signal
from motet.kernels.rows import Frames


class Tile(NamedTuple):
    steps: int
    channels: int

    def needed(self, steps: int, channels: int) -> int:
        return ceil(steps / self.steps) * channels // self.channels


TILES = [Tile(128, 192), Tile(128, 128), Tile(128, 96)]


def suits(conv: Conv) -> bool:
    is_plain = conv.snake is not None and not conv.fp32_out
    return conv.weight.dtype == torch.bfloat16 and is_plain and conv.weight.shape[2] % 64 == 0


@cache
def tile_for(steps: int, channels: int) -> Tile | None:
    """Choose the quickest tile, or None if the call is too small to fill the GPU with any."""
    sms = chip().sms

    def time(tile: Tile) -> float:
        loads = (tile.steps + tile.channels) * chip().tuning.products_per_load
        return ceil(tile.needed(steps, channels) / sms) * max(tile.steps * tile.channels, loads)

    tiles = [t for t in TILES if channels % t.channels == 0 and t.needed(steps, channels) > sms / 2]
    return min(tiles, key=time, default=None)


def run(
    conv: Conv, tile: Tile, x: Tensor, frames: Frames, result: Signal, residual: Tensor | None
) -> None:
    assert conv.snake
    columns, taps, channels = conv.weight.shape
    stage_bytes, other_bytes = 128 * (tile.steps + tile.channels), 8 * taps * tile.steps + 256
    stages = min(8, (chip().shared_bytes - other_bytes) // stage_bytes)
    blocks = min(chip().sms, tile.needed(len(x), columns))
    launch(
        "wide_conv",
        Grid((blocks, 1, 1), 2 * tile.steps + 128, stages * stage_bytes + other_bytes),
        *stream_arguments(conv, x, frames),
        *(conv.weight, conv.bias, conv.snake.alpha, conv.snake.gain, residual, *result),
        CHANNELS=channels,
        COLUMNS=columns,
        TAPS=taps,
        RESIDUAL=residual is not None,
        WIDTH=tile.channels,
        GROUPS=tile.steps // 64,
        STAGES=stages,
    )
