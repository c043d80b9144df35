"""Reads and updates the history of a `Streaming` layer, and has the depthwise convolution.

Nothing is gathered or padded first: for each tap, a step points into its chunk or its history.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from motet.kernels.cuda.launch import await_inputs, launch, release_next
from motet.kernels.reference.conv import DepthwiseConv, Streaming
from motet.kernels.rows import Frames

VARYING = ["slots", "positions", "before", "after", "totals", "steps", "rate", "dilation", "lag"]
"""These arguments differ between layers or batches, so kernels are not specialised on them."""


@triton.jit
def places_of(
    first: tl.tensor,
    stream: tl.tuple,
    steps: tl.tensor,
    rate: tl.tensor,
    lag: tl.tensor,
    tail: tl.tensor,
    C: tl.constexpr,
    BM: tl.constexpr,
    RUN: tl.constexpr,
) -> tl.tuple:
    """Compute what `sources` needs for BM time steps. Each group of RUN lies in one frame.

    With fewer loads than threads, Triton works this out in the layout in which it is used.
    """
    x, history, history_stride, slots, positions, before, totals = stream
    t = tl.minimum(first + tl.arange(0, BM // RUN)[:, None] * RUN, steps - RUN)
    entry, more = t // rate, tl.arange(0, RUN)[None, :]
    within = t % rate + more
    step = tl.load(positions + entry) * rate + within
    ring = tl.load(slots + entry).to(tl.int64) * history_stride + more * 0
    in_chunk = tl.load(before + entry) * rate + within
    past_end = step - lag - tl.load(totals + entry) * rate
    step = step.reshape(BM)
    here, ring = x + (t + more).reshape(BM) * C, history + ring.reshape(BM)
    return here, ring, step % tail, in_chunk.reshape(BM), step - lag, past_end.reshape(BM)


@triton.jit
def sources(places: tl.tuple, back: tl.tensor, tail: tl.tensor, C: tl.constexpr) -> tl.tuple:
    """Return each step's pointer to the input `back` steps earlier, and a mask for real inputs."""
    here, ring, phase, in_chunk, past_start, past_end = places
    kept = ring + tl.where(phase >= back, phase - back, phase - back + tail) * C
    rows = tl.where(back <= in_chunk, here - back * C, kept)
    if C % 8 == 0:
        rows = tl.multiple_of(rows, 16)
    return rows, (past_end < back) & (back <= past_start)


@triton.jit(do_not_specialize=[*VARYING, "tail"])
def _remember(
    x: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    after: tl.tensor,
    rate: tl.tensor,
    tail: tl.tensor,
    channels: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Copy a frame's steps into the history, if they are among the last `tail` of its chunk."""
    release_next(PDL)
    entry = tl.program_id(0)
    await_inputs(PDL)
    slot, position = tl.load(slots + entry).to(tl.int64), tl.load(positions + entry)
    kept = tl.minimum(tail - tl.load(after + entry) * rate, rate)
    i = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    source = x + ((entry + 1) * rate - kept) * channels
    cell = (((position + 1) * rate - kept) % tail * channels + i) % (tail * channels)
    inside = i < kept * channels
    tl.store(history + slot * history_stride + cell, tl.load(source + i, inside), inside)


@triton.jit(do_not_specialize=VARYING)
def _depthwise(
    x: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    before: tl.tensor,
    totals: tl.tensor,
    steps: tl.tensor,
    rate: tl.tensor,
    dilation: tl.tensor,
    lag: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    TAPS: tl.constexpr,
    C: tl.constexpr,
    BM: tl.constexpr,
    BC: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    top, c = tl.program_id(0) * BM, tl.program_id(1) * BC + tl.arange(0, BC)[None, :]
    t, tail = top + tl.arange(0, BM)[:, None], (TAPS - 1) * dilation
    await_inputs(PDL)
    stream = (x, history, history_stride, slots, positions, before, totals)
    places = places_of(top, stream, steps, rate, lag, tail, C, BM, 1)
    y = tl.zeros((BM, BC), tl.float32) + tl.load(bias + c, c < C).to(tl.float32)
    for tap in tl.static_range(TAPS):
        rows, real = sources(places, tail - tap * dilation, tail, C)
        a = tl.load(rows[:, None] + c, real[:, None] & (c < C), 0.0)
        y += a.to(tl.float32) * tl.load(weight + tap * C + c + t * 0, c < C).to(tl.float32)
    tl.store(out + t * C + c, y, (t < steps) & (c < C))


def stream_arguments(layer: Streaming, x: Tensor, frames: Frames) -> tuple[object, ...]:
    history = layer.history.of(frames.state) if layer.tail else None
    entries = (frames.slots, frames.positions, frames.before, frames.totals)
    where = (history, frames.state.stride(0), *(column.contiguous() for column in entries))
    return x, *where, len(x), layer.rate, layer.dilation, layer.lag


def renew_history(layer: Streaming, x: Tensor, frames: Frames) -> None:
    """Update the history in a separate kernel, because the convolution reads what it overwrites."""
    if layer.tail:
        block, channels = 2048, x.shape[1]
        launch(
            _remember,
            (len(frames.slots), triton.cdiv(min(layer.tail, layer.rate) * channels, block)),
            *(x, layer.history.of(frames.state), frames.state.stride(0)),
            *(column.contiguous() for column in (frames.slots, frames.positions, frames.after)),
            *(layer.rate, layer.tail, channels, block),
        )


class TritonDepthwiseConv(DepthwiseConv):
    def __call__(self, x: Tensor, frames: Frames) -> Tensor:
        x, channels = x.contiguous(), x.shape[1]
        out = torch.empty_like(x)
        across = min(triton.next_power_of_2(channels), 256)
        down = 1024 // across
        launch(
            _depthwise,
            (triton.cdiv(len(x), down), triton.cdiv(channels, across)),
            *stream_arguments(self, x, frames),
            *(self.weight, self.bias, out, self.taps, channels, down, across),
        )
        renew_history(self, x, frames)
        return out
