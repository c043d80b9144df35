"""Implements `Conv` as an implicit matmul, with a row for each time step.

A row's inputs are the channels of all its taps. `ends` holds the epilogue's arguments: (bias,
alpha, gain). The last two belong to the snake activation, and are None without it.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from motet.kernels.cuda import tiles
from motet.kernels.cuda.history import (
    VARYING,
    places_of,
    renew_history,
    sources,
    stream_arguments,
)
from motet.kernels.cuda.launch import barrier, launch, prefetch
from motet.kernels.reference.conv import Conv, ResidualUnit, Signal
from motet.kernels.rows import Frames


@triton.jit
def _snake(
    y: tl.tensor, n: tl.tensor, ends: tl.tuple, N: tl.constexpr, ROUGH: tl.constexpr
) -> tl.tensor:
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
def _bias(n: tl.tensor, ends: tl.tuple, N: tl.constexpr, BM: tl.constexpr) -> tl.tensor:
    """Load the bias as the accumulator's first value, so that the epilogue does not wait for it."""
    return tl.load(ends[0] + n, n < N, 0.0).to(tl.float32)[None, :].broadcast_to(BM, n.shape[0])


@triton.jit
def _weights(
    weight: tl.tensor, k: tl.tensor, n: tl.tensor, DEPTH: tl.constexpr, N: tl.constexpr
) -> tl.tensor:
    """Load the block [k, n] of a matrix that is stored as [N, DEPTH]."""
    return tl.load(
        weight + n[None, :] * DEPTH + k[:, None], (k < DEPTH)[:, None] & (n < N)[None, :], 0.0
    )


@triton.jit
def _finish(
    y: tl.tensor,
    t: tl.tensor,
    n: tl.tensor,
    steps: tl.tensor,
    ends: tl.tuple,
    residual: tl.tensor,
    out: tl.tensor,
    raw: tl.tensor,
    N: tl.constexpr,
    ROUGH: tl.constexpr,
) -> None:
    cells, inside = t[:, None] * N + n[None, :], (t < steps)[:, None] & (n < N)[None, :]
    if residual is not None:
        y += tl.load(residual + cells, inside).to(tl.float32)
    if raw is not None:
        tl.store(raw + cells, y, inside)
    tl.store(out + cells, _snake(y, n, ends, N, ROUGH), inside)


@triton.jit(do_not_specialize=VARYING)
def _conv(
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
    ends: tl.tuple,
    second_weight: tl.tensor,
    second_ends: tl.tuple,
    residual: tl.tensor,
    out: tl.tensor,
    raw: tl.tensor,
    TAPS: tl.constexpr,
    C: tl.constexpr,
    N: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    EXTRA: tl.constexpr,
    BK: tl.constexpr,
    RUN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Convolve BM time steps of C channels into N channels.

    With `second_weight`, a convolution of one tap follows, on results that stay in registers.
    """
    ROUGH: tl.constexpr = x.dtype.element_ty == tl.bfloat16
    ACROSS: tl.constexpr = triton.cdiv(N, BN + EXTRA)
    PER_TAP: tl.constexpr = triton.cdiv(C, BK)
    top = tl.program_id(0) // ACROSS * BM
    t = top + tl.arange(0, BM)
    first = tl.program_id(0) % ACROSS * (BN + EXTRA)
    n = first + tl.arange(0, BN)
    y = _bias(n, ends, N, BM)
    if EXTRA:
        n_extra = first + BN + tl.arange(0, EXTRA)
        y_extra = _bias(n_extra, ends, N, BM)
    barrier(PDL)
    if PDL and residual is not None and N % 8 == 0 and first == 0:
        prefetch(residual + top * N, tl.minimum(BM, steps - top) * N)

    tail = (TAPS - 1) * dilation
    if TAPS > 1:
        stream = (x, history, history_stride, slots, positions, before, totals)
        places = places_of(top, stream, steps, rate, lag, tail, C, BM, RUN)
    for i in range(TAPS * PER_TAP):
        tap, c = i // PER_TAP, i % PER_TAP * BK + tl.arange(0, BK)
        if TAPS > 1:
            rows, real = sources(places, tail - tap * dilation, tail, C)
        else:
            rows, real = x + t * C, t < steps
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
        parts: tl.tuple = ((n, _snake(y, n, ends, N, ROUGH).to(x.dtype.element_ty)),)
        if EXTRA:
            y_extra = _snake(y_extra, n_extra, ends, N, ROUGH)
            parts += ((n_extra, y_extra.to(x.dtype.element_ty)),)
        for p in tl.static_range(len(parts)):
            z = _bias(parts[p][0], second_ends, N, BM)
            for q in tl.static_range(len(parts)):
                mix = _weights(second_weight, parts[q][0], parts[p][0], N, N)
                z = tl.dot(parts[q][1], mix, z, input_precision="ieee")
            _finish(z, t, parts[p][0], steps, second_ends, residual, out, raw, N, ROUGH)


def _ends(conv: Conv) -> tuple[Tensor | None, ...]:
    return (conv.bias, conv.snake.alpha, conv.snake.gain) if conv.snake else (conv.bias, None, None)


def empty_result(conv: Conv, x: Tensor) -> Signal:
    shape = (len(x) * conv.upsample, len(conv.weight) // conv.upsample)
    out = x.new_empty(shape, dtype=torch.float32 if conv.fp32_out else x.dtype)
    return Signal(out, x.new_empty(shape) if conv.keep_raw else None)


def _convolve(
    conv: Conv,
    second: Conv | None,
    x: Tensor,
    frames: Frames,
    residual: Tensor | None,
    tile: tiles.Tile,
) -> Signal:
    x = x.contiguous()
    columns, taps, channels = conv.weight.shape
    result = empty_result(second or conv, x)
    launch(
        _conv,
        (tile.programs(len(x), columns),),
        *stream_arguments(conv, x, frames),
        *(conv.weight, _ends(conv), *((second.weight, _ends(second)) if second else (None, None))),
        *(residual, *result, taps, channels, columns),
        *(tile.rows, tile.columns, tile.extra, tile.depth, 2 - conv.rate % 2),
        maxnreg=tile.registers,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    renew_history(conv, x, frames)
    return result


class TritonConv(Conv):
    def __call__(self, x: Tensor, frames: Frames, residual: Tensor | None = None) -> Signal:
        tile = tiles.conv_tile(len(x), len(self.weight), x.shape[1], x.itemsize)
        return _convolve(self, None, x, frames, residual, tile)


class TritonResidualUnit(ResidualUnit):
    """Runs both convolutions in one kernel, if one program can hold all the channels."""

    def __call__(self, x: Signal, frames: Frames) -> Signal:
        tile = tiles.unit_tile(len(x.out), x.out.shape[1], x.out.itemsize)
        if tile is None:
            return super().__call__(x, frames)
        return _convolve(self.first, self.second, x.out, frames, self.residual(x, frames), tile)
