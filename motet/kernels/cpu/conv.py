"""The streaming convolutions for CPUs.

A frame is `rate` time steps, and its taps also read the `tail` steps before it. So each frame is
first copied behind its own tail, and all taps are then read from that one array:

    joined  | tail | frame 0 | tail | frame 1 | ...
"""

import math
from typing import Any

from torch import Tensor

from motet.kernels.cpu.jit.compiler import Floats, Int, Ints, Kernel
from motet.kernels.cpu.jit.functions import multiply_add
from motet.kernels.cpu.jit.language import Pointer, Value, Variable, span, vectors, when
from motet.kernels.cpu.jit.program import empty, items_of_task, items_per_task, launch
from motet.kernels.cpu.matmul import Matrix, exact_format
from motet.kernels.reference.conv import Conv, DepthwiseConv, Signal, Streaming
from motet.kernels.rows import Frames, StateLayout


class _Join:
    x: Floats
    x_stride: Int
    joined: Floats
    steps: Int
    """The steps in all of `joined`."""
    channels: Int
    rate: Int
    tail: Int
    lag: Int
    history: Floats
    history_stride: Int
    slots: Ints
    positions: Ints
    before: Ints
    after: Ints
    totals: Ints
    task_steps: Int


def _copy(source: Pointer, destination: Pointer, count: Value) -> None:
    for part in vectors(count):
        destination[part] = source[part]


def _in_history(a: _Join, entry: Value, step: Value) -> Pointer:
    return a.history + a.slots[entry] * a.history_stride + step % a.tail * a.channels


@Kernel
def join(a: _Join, task: Value) -> None:
    """Fill `joined`. Each step comes from the chunk or the history, or is zero padding."""
    for index in items_of_task(task, a.task_steps, a.steps):
        entry, within = index // (a.tail + a.rate), index % (a.tail + a.rate) - a.tail
        step, out = a.positions[entry] * a.rate + within, a.joined + index * a.channels
        is_padding = (step < a.lag) | (step >= a.lag + a.totals[entry] * a.rate)
        is_in_chunk = within + a.before[entry] * a.rate >= 0
        with when(is_padding):
            for part in vectors(a.channels):
                out[part] = 0.0
        with when(~is_padding & is_in_chunk):
            _copy(a.x + (entry * a.rate + within) * a.x_stride, out, a.channels)
        with when(~is_padding & ~is_in_chunk):
            _copy(_in_history(a, entry, step), out, a.channels)


@Kernel
def keep_history(a: _Join, entry: Value) -> None:
    """The last frame of each chunk leaves its last `tail` steps for the next call."""
    with when(a.after[entry].equals(0)):
        for index in span(a.tail):
            # This is the real step plus `tail`: the same place in the ring, but never negative.
            step = (a.positions[entry] + 1) * a.rate + index
            source = a.joined + (entry * (a.tail + a.rate) + a.rate + index) * a.channels
            _copy(source, _in_history(a, entry, step), a.channels)


def _joined(layer: Streaming, x: Tensor, frames: Frames) -> Tensor:
    entries, channels = len(frames.slots), x.shape[1]
    steps, history = entries * (layer.tail + layer.rate), layer.history.of(frames.state)
    joined, task_steps = empty(steps, channels), items_per_task(steps, 16 * channels)
    for kernel, tasks in ((join, math.ceil(steps / task_steps)), (keep_history, entries)):
        launch(
            kernel,
            tasks,
            x=x,
            x_stride=x.stride(0),
            joined=joined,
            steps=steps,
            channels=channels,
            rate=layer.rate,
            tail=layer.tail,
            lag=layer.lag,
            history=history,
            history_stride=history.stride(0),
            slots=frames.slots,
            positions=frames.positions,
            before=frames.before,
            after=frames.after,
            totals=frames.totals,
            task_steps=task_steps,
        )
    return joined


class CompiledConv(Conv):
    def __init__(self, layout: StateLayout, weight: Tensor, bias: Tensor, **options: Any) -> None:
        super().__init__(layout, weight.to("meta"), bias, **options)
        flat = weight.flatten(1)
        self._matrix = Matrix(flat, bias, exact_format(flat), taps=self.taps)

    def __call__(self, x: Tensor, frames: Frames, residual: Tensor | None = None) -> Signal:
        rows, channels = x.shape
        raw = empty(rows, self._matrix.columns) if self.keep_raw else None
        out = self._matrix.multiply(
            _joined(self, x, frames) if self.tail else x,
            rows,
            residual,
            tap_stride=self.dilation * channels,
            run=self.rate,
            gap=self.tail,
            raw=raw,
            snake_alpha=self.snake.alpha if self.snake else None,
            snake_gain=self.snake.gain if self.snake else None,
        )
        shape = (rows * self.upsample, -1)
        return Signal(out.view(shape), None if raw is None else raw.view(shape))


class _Depthwise:
    joined: Floats
    weight: Floats
    bias: Floats
    out: Floats
    rows: Int
    channels: Int
    taps: Int
    dilation: Int
    rate: Int
    tail: Int
    task_rows: Int


@Kernel
def depthwise(a: _Depthwise, task: Value) -> None:
    for row in items_of_task(task, a.task_rows, a.rows):
        oldest = a.joined + (row + row // a.rate * a.tail) * a.channels
        for part in vectors(a.channels):
            total = Variable(a.bias[part])
            for tap in span(a.taps):
                x = (oldest + tap * a.dilation * a.channels)[part]
                total.value = multiply_add(x, (a.weight + tap * a.channels)[part], total.value)
            (a.out + row * a.channels)[part] = total.value


class CompiledDepthwiseConv(DepthwiseConv):
    def __call__(self, x: Tensor, frames: Frames) -> Tensor:
        rows, channels = x.shape
        out, task_rows = empty(rows, channels), items_per_task(rows, 8 * self.taps * channels)
        launch(
            depthwise,
            math.ceil(rows / task_rows),
            joined=_joined(self, x, frames),
            weight=self.weight,
            bias=self.bias,
            out=out,
            rows=rows,
            channels=channels,
            taps=self.taps,
            dilation=self.dilation,
            rate=self.rate,
            tail=self.tail,
            task_rows=task_rows,
        )
        return out
