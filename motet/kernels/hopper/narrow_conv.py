"""Packs a narrow convolution or a residual unit for `narrow_conv.cu`, and launches it."""

from math import ceil

import torch
from torch import Tensor

from motet.kernels.cuda.chips import chip
from motet.kernels.hopper.nvrtc import Grid, launch
from motet.kernels.reference.conv import Conv, DepthwiseConv, Signal
from motet.kernels.rows import Frames

STEPS = 64
"""A warp group takes a run of this many time steps."""
CHANNELS = (32, 64, 96, 128, 192)
LEAST_RATE = 160
"""A run lies in one frame, so with fewer steps in a frame too many of its rows would be empty."""


def suits(conv: Conv) -> bool:
    columns, _, channels = conv.weight.shape
    gives_samples = columns == 1 and conv.fp32_out and not conv.snake
    gives_signal = columns % 32 == 0 and columns <= 3 * channels and not conv.fp32_out
    is_narrow = channels in CHANNELS and conv.rate >= LEAST_RATE and 0 < conv.tail < STEPS
    return conv.weight.dtype == torch.bfloat16 and is_narrow and (gives_samples or gives_signal)


class NarrowConv:
    """One convolution, or with `second` a whole unit."""

    def __init__(self, first: Conv, second: Conv | None = None) -> None:
        self.first, self.last = first, second or first
        columns, taps, channels = first.weight.shape
        pass_width = next(width for width in (96, 64, 32, 8) if max(columns, 8) % width == 0)
        width = columns if second else pass_width

        order = _lane_order(columns)
        ends = [_ends(self.last)[:, order]]
        matrices = list(self.last.weight.flatten(1)[order].split(pass_width))
        if second:
            ends.insert(0, _ends(first))
            matrices.insert(0, first.weight.flatten(1))
        self.weights = torch.cat([_piecewise(matrix) for matrix in matrices])
        self.biases, alphas, gains = torch.cat(ends, dim=1)
        self.snakes = torch.cat([alphas.view(-1, 2), gains.view(-1, 2)], dim=1)

        # Narrower channels need fewer registers, and more groups to keep the memory busy.
        self.groups = 3 if width > 64 else 5 if channels > 32 else 6
        # With 2 rows more than a multiple of 8, a warp's copies fall in different banks.
        input_rows = STEPS + ceil((first.tail - 2) / 8) * 8 + 2
        barrier_bytes = 512
        fixed = 2 * self.groups * input_rows * channels + 12 * len(self.biases) + barrier_bytes
        room = chip().shared_bytes - fixed
        if self.weights.nbytes <= room:
            size = pass_width * channels
            stages = len(self.weights) // size
        else:
            size = width * (32 if width > 128 else 64)
            stages = min(room // (2 * size), 16)
        self.shared_bytes = fixed + 2 * size * stages
        self.threads = 128 * self.groups + (128 if width > 128 else 32)
        self.constants = {
            "CHANNELS": channels,
            "COLUMNS": columns,
            "TAPS": taps,
            "UNIT": second is not None,
            "WIDTH": width,
            "PASS_WIDTH": pass_width,
            "SLICE": size,
            "STAGES": stages,
            "GROUPS": self.groups,
            "INPUT_ROWS": input_rows,
        }

    def is_worth(self, frames: Frames) -> bool:
        """A small call is quicker in Triton, whose programs each read a part of the weights."""
        weights_are_few = self.weights.nbytes < 200_000
        return self._runs(frames) >= (100 if weights_are_few else 150)

    def run(
        self,
        x: Tensor,
        frames: Frames,
        result: Signal,
        residual: Tensor | None = None,
        delay: DepthwiseConv | None = None,
    ) -> None:
        blocks = min(chip().sms, ceil(self._runs(frames) / self.groups))
        launch(
            "narrow_conv",
            Grid((blocks, 1, 1), self.threads, self.shared_bytes),
            *stream_arguments(self.first, x, frames),
            residual,
            *((delay.history.of(frames.state), delay.tail) if delay else (None, 0)),
            *(self.weights, self.snakes, self.biases, *result),
            **self.constants,
        )

    def _runs(self, frames: Frames) -> int:
        return len(frames.slots) * ceil(self.first.rate / STEPS)


def stream_arguments(conv: Conv, x: Tensor, frames: Frames) -> tuple[Tensor | int | None, ...]:
    """Return the first arguments of both convolution kernels."""
    history = conv.history.of(frames.state) if conv.tail else None
    columns = frames.slots, frames.positions, frames.before, frames.totals
    sizes = len(frames.slots), conv.rate, conv.lag, frames.state.stride(0)
    return x, history, conv.dilation, *(column.contiguous() for column in columns), *sizes


def _lane_order(columns: int) -> Tensor:
    """Order the output channels so that, of each 32, a lane's sums are 8 adjacent ones."""
    if columns == 1:
        return torch.zeros(8, dtype=torch.long)  # A tensor core makes at least 8.
    return torch.arange(columns).view(-1, 4, 4, 2).transpose(1, 2).flatten()


def _piecewise(matrix: Tensor) -> Tensor:
    """Store [outputs, inputs] as [inputs / 8, outputs, 8], which is how tensor cores read it."""
    return torch.unflatten(matrix, 1, (-1, 8)).transpose(0, 1).flatten()


def _ends(conv: Conv) -> Tensor:
    """Stack the bias with the snake's alpha and gain. A gain of zero means no snake."""
    bias = conv.bias.float()
    snake = (conv.snake.alpha, conv.snake.gain) if conv.snake else (bias * 0, bias * 0)
    return torch.stack([bias, *snake])
