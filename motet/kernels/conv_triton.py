"""The streaming convolutions as implicit matrix products.

A row of the product is one step. For each tap it points either into the chunk or into its stream's
history, so nothing is gathered or padded first. A second, small kernel then renews the history.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from motet.kernels import tiles
from motet.kernels.conv import Conv, DepthwiseConv, ResidualUnit, Signal, Streaming
from motet.kernels.launch import await_inputs, launch, prefetch, release_next
from motet.kernels.rows import Frames

# Arguments that differ between layers or batches, and are not worth a compilation each.
VARYING = ["slots", "positions", "before", "after", "totals", "steps", "rate", "dilation", "lag"]


@triton.jit
def _places(first, stream, steps, rate, lag, tail, C, BM: tl.constexpr, RUN: tl.constexpr):
    """What `_sources` needs to know of BM steps, of which each RUN lie in one frame."""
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
def _sources(places, back, tail, C: tl.constexpr):
    """For each step, a pointer to the input `back` steps earlier, and whether that is no padding."""
    here, ring, phase, in_chunk, past_start, past_end = places
    kept = ring + tl.where(phase >= back, phase - back, phase - back + tail) * C
    rows = tl.multiple_of(
        tl.where(back <= in_chunk, here - back * C, kept), 16 if C % 8 == 0 else 1
    )
    return rows, (past_end < back) & (back <= past_start)


@triton.jit
def _snake(y, n, ends, N, ROUGH: tl.constexpr):
    _, alpha, gain = ends
    if alpha is not None:
        angle = y * tl.load(alpha + n, n < N, 0.0)[None, :]
        if ROUGH:  # one instruction, whose error is far below bfloat16's
            sine = tl.inline_asm_elementwise(
                "sin.approx.ftz.f32 $0, $1;", "=f,f", [angle], tl.float32, is_pure=True, pack=1
            )
        else:
            sine = tl.sin(angle)
        y += tl.load(gain + n, n < N, 0.0)[None, :] * sine * sine
    return y


@triton.jit
def _biased(y, n, ends, N):
    return y + tl.load(ends[0] + n, n < N, 0.0).to(tl.float32)[None, :]


@triton.jit
def _weights(weight, k, n, DEPTH, N):
    """[k, n] of a matrix stored as [N, DEPTH]."""
    return tl.load(
        weight + n[None, :] * DEPTH + k[:, None], (k < DEPTH)[:, None] & (n < N)[None, :], 0.0
    )


@triton.jit
def _finish(y, t, n, steps, ends, residual, out, raw, N, ROUGH: tl.constexpr):
    cells, inside = t[:, None] * N + n[None, :], (t < steps)[:, None] & (n < N)[None, :]
    y = _biased(y, n, ends, N)
    if residual is not None:
        y += tl.load(residual + cells, inside).to(tl.float32)
    if raw is not None:
        tl.store(raw + cells, y, inside)
    tl.store(out + cells, _snake(y, n, ends, N, ROUGH), inside)


@triton.jit(do_not_specialize=VARYING)
def _conv(
    x,
    history,
    history_stride,
    slots,
    positions,
    before,
    totals,
    steps,
    rate,
    dilation,
    lag,
    weight,
    ends,
    second_weight,
    second_ends,
    residual,
    out,
    raw,
    TAPS: tl.constexpr,
    C: tl.constexpr,
    N: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    EXTRA: tl.constexpr,
    BK: tl.constexpr,
    RUN: tl.constexpr,
    PDL: tl.constexpr,
):
    """With `second_weight`, a one-tap convolution follows, on results that stay in registers."""
    ROUGH: tl.constexpr = x.dtype.element_ty == tl.bfloat16
    ACROSS: tl.constexpr = triton.cdiv(N, BN + EXTRA)
    PER_TAP: tl.constexpr = triton.cdiv(C, BK)
    top = tl.program_id(0) // ACROSS * BM
    t = top + tl.arange(0, BM)
    first = tl.program_id(0) % ACROSS * (BN + EXTRA)
    n, y = first + tl.arange(0, BN), tl.zeros((BM, BN), tl.float32)
    if EXTRA:
        n_extra, y_extra = first + BN + tl.arange(0, EXTRA), tl.zeros((BM, EXTRA), tl.float32)
    await_inputs(PDL)
    release_next(PDL)
    if PDL and residual is not None and N % 8 == 0:
        size = tl.minimum(BN + EXTRA, N - first) * (
            residual.dtype.element_ty.primitive_bitwidth // 8
        )
        prefetch(residual + t * N + first, tl.where(t < steps, size, 0))

    tail, read = (TAPS - 1) * dilation, tl.minimum(t, steps - 1)
    if TAPS > 1:
        stream = (x, history, history_stride, slots, positions, before, totals)
        places = _places(top, stream, steps, rate, lag, tail, C, BM, RUN)
    for i in range(TAPS * PER_TAP):
        tap, c = i // PER_TAP, i % PER_TAP * BK + tl.arange(0, BK)
        if TAPS > 1:
            rows, real = _sources(places, tail - tap * dilation, tail, C)
        else:
            rows, real = x + read * C, t < steps
        inside = real[:, None] & (c < C)[None, :] if C % BK else real[:, None]
        a = tl.load(rows[:, None] + c[None, :], inside, 0.0)
        y = tl.dot(a, _weights(weight, tap * C + c, n, TAPS * C, N), y, input_precision="ieee")
        if EXTRA:
            b = _weights(weight, tap * C + c, n_extra, TAPS * C, N)
            y_extra = tl.dot(a, b, y_extra, input_precision="ieee")

    if second_weight is None:
        _finish(y, t, n, steps, ends, residual, out, raw, N, ROUGH)
        if EXTRA:
            _finish(y_extra, t, n_extra, steps, ends, residual, out, raw, N, ROUGH)
    else:
        parts = ((n, _snake(_biased(y, n, ends, N), n, ends, N, ROUGH).to(x.dtype.element_ty)),)
        if EXTRA:
            y_extra = _snake(_biased(y_extra, n_extra, ends, N), n_extra, ends, N, ROUGH)
            parts += ((n_extra, y_extra.to(x.dtype.element_ty)),)
        for p in tl.static_range(len(parts)):
            z = tl.zeros(parts[p][1].shape, tl.float32)
            for q in tl.static_range(len(parts)):
                mix = _weights(second_weight, parts[q][0], parts[p][0], N, N)
                z = tl.dot(parts[q][1], mix, z, input_precision="ieee")
            _finish(z, t, parts[p][0], steps, second_ends, residual, out, raw, N, ROUGH)


@triton.jit(do_not_specialize=VARYING)
def _depthwise(
    x,
    history,
    history_stride,
    slots,
    positions,
    before,
    totals,
    steps,
    rate,
    dilation,
    lag,
    weight,
    bias,
    out,
    TAPS: tl.constexpr,
    C: tl.constexpr,
    BM: tl.constexpr,
    BC: tl.constexpr,
    PDL: tl.constexpr,
):
    release_next(PDL)
    t, c = (
        tl.program_id(0) * BM + tl.arange(0, BM),
        tl.program_id(1) * BC + tl.arange(0, BC)[None, :],
    )
    await_inputs(PDL)
    tail, stream = (
        (TAPS - 1) * dilation,
        (x, history, history_stride, slots, positions, before, totals),
    )
    places = _places(tl.program_id(0) * BM, stream, steps, rate, lag, tail, C, BM, 1)
    y = tl.zeros((BM, BC), tl.float32) + tl.load(bias + c, c < C).to(tl.float32)
    for tap in tl.static_range(TAPS):
        rows, real = _sources(places, tail - tap * dilation, tail, C)
        a = tl.load(rows[:, None] + c, real[:, None] & (c < C), 0.0)
        y += a.to(tl.float32) * tl.load(weight + tap * C + c + t[:, None] * 0, c < C).to(tl.float32)
    tl.store(out + t[:, None] * C + c, y, (t < steps)[:, None] & (c < C))


@triton.jit(do_not_specialize=[*VARYING, "tail"])
def _remember(
    x,
    history,
    history_stride,
    slots,
    positions,
    after,
    rate,
    tail,
    channels,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Keep those of a frame's steps that are among the last `tail` of its chunk."""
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


def _stream_arguments(layer: Streaming, x: Tensor, frames: Frames) -> tuple[object, ...]:
    history = layer.history.of(frames.state) if layer.tail else None
    entries = (frames.slots, frames.positions, frames.before, frames.totals)
    where = (history, frames.state.stride(0), *(column.contiguous() for column in entries))
    return x, *where, len(x), layer.rate, layer.dilation, layer.lag


def _renew_history(layer: Streaming, x: Tensor, frames: Frames) -> None:
    """A kernel apart, since programs of the convolution read what this overwrites."""
    if layer.tail:
        block, channels = 2048, x.shape[1]
        launch(
            _remember,
            (len(frames.slots), triton.cdiv(min(layer.tail, layer.rate) * channels, block)),
            *(x, layer.history.of(frames.state), frames.state.stride(0)),
            *(column.contiguous() for column in (frames.slots, frames.positions, frames.after)),
            *(layer.rate, layer.tail, channels, block),
        )


def _ends(conv: Conv) -> tuple[Tensor | None, ...]:
    return (conv.bias, conv.snake.alpha, conv.snake.gain) if conv.snake else (conv.bias, None, None)


def _convolve(
    conv: Conv,
    second: Conv | None,
    x: Tensor,
    frames: Frames,
    residual: Tensor | None,
    tile: tiles.Tile,
) -> Signal:
    x, last = x.contiguous(), second or conv
    columns, taps, channels = conv.weight.shape
    shape = (len(x) * last.upsample, columns // last.upsample)
    out = x.new_empty(shape, dtype=torch.float32 if last.wide else x.dtype)
    raw = x.new_empty(shape) if last.keep_raw else None
    launch(
        _conv,
        (tile.programs(len(x), columns),),
        *_stream_arguments(conv, x, frames),
        *(conv.weight, _ends(conv), *((second.weight, _ends(second)) if second else (None, None))),
        *(residual, out, raw, taps, channels, columns),
        *(tile.rows, tile.columns, tile.extra, tile.depth, 2 - conv.rate % 2),
        maxnreg=tile.registers,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    _renew_history(conv, x, frames)
    return Signal(out, raw)


class TritonConv(Conv):
    def __call__(self, x: Tensor, frames: Frames, residual: Tensor | None = None) -> Signal:
        tile = tiles.conv_tile(len(x), len(self.weight), x.shape[1], x.itemsize)
        return _convolve(self, None, x, frames, residual, tile)


class TritonDepthwiseConv(DepthwiseConv):
    def __call__(self, x: Tensor, frames: Frames) -> Tensor:
        x, channels = x.contiguous(), x.shape[1]
        out = torch.empty_like(x)
        across = min(triton.next_power_of_2(channels), 256)
        down = 1024 // across
        launch(
            _depthwise,
            (triton.cdiv(len(x), down), triton.cdiv(channels, across)),
            *_stream_arguments(self, x, frames),
            *(self.weight, self.bias, out, self.taps, channels, down, across),
        )
        _renew_history(self, x, frames)
        return out


class TritonResidualUnit(ResidualUnit):
    """Both convolutions in one kernel, where a program can hold all channels."""

    def __call__(self, x: Signal, frames: Frames) -> Signal:
        tile = tiles.unit_tile(len(x.out), x.out.shape[1], x.out.itemsize)
        if tile is None:
            return super().__call__(x, frames)
        return _convolve(self.first, self.second, x.out, frames, self.residual(x, frames), tile)
