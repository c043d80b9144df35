"""`Linear` as one kernel. The norm scales each row's result, so the product need not wait for it."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from motet.kernels import tiles
from motet.kernels.launch import await_inputs, launch, prefetch, release_next
from motet.kernels.linear import Linear


@triton.jit
def _cells(m, first, rows, columns, BN: tl.constexpr, ACTIVATION: tl.constexpr):
    """The results that rows `m` and BN weight rows make: columns, row length, and which exist."""
    FOLD: tl.constexpr = 2 if ACTIVATION == "swiglu" else 1
    n = first // FOLD + tl.arange(0, BN // FOLD)[None, :]
    return n, columns // FOLD, (m[:, None] < rows) & (n < columns // FOLD)


@triton.jit
def _addend(m, cells, ends):
    """The residual. It is read ahead of the product, which hides the wait for it."""
    n, _, inside = cells
    residual, stride = ends[4], ends[5]
    return 0.0 if residual is None else tl.load(residual + m[:, None] * stride + n, inside)


@triton.jit
def _finish(y, squares, addend, m, first, columns, depth, cells, ends, ACTIVATION: tl.constexpr):
    """Store the float32 products `y` of rows `m` and the weight rows from `first` on."""
    out, scale, bias, eps = ends[0], ends[1], ends[2], ends[3]
    n = first + tl.arange(0, y.shape[1])[None, :]
    if eps is not None:
        y *= tl.rsqrt(squares / depth + eps)[:, None]
    if scale is not None:
        y *= tl.load(scale + n, n < columns)
    if bias is not None:
        y += tl.load(bias + n, n < columns).to(tl.float32)
    if ACTIVATION == "swiglu":
        gate, up = y.reshape(y.shape[0], y.shape[1] // 2, 2).split()
        y = gate * tl.sigmoid(gate) * up
    elif ACTIVATION == "silu":
        y *= tl.sigmoid(y)
    elif ACTIVATION == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    n, width, inside = cells
    if ends[4] is not None:
        y += addend.to(tl.float32)
    tl.store(out + m[:, None] * width + n, y, inside)


@triton.jit
def _squares(x, x_stride, out, depth, BK: tl.constexpr, PDL: tl.constexpr):
    release_next(PDL)
    await_inputs(PDL)
    k = tl.arange(0, BK)
    row = tl.load(x + tl.program_id(0) * x_stride + k, k < depth, 0.0).to(tl.float32)
    tl.store(out + tl.program_id(0), tl.sum(row * row))


@triton.jit
def _resident(
    x,
    x_stride,
    weight,
    ends,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    RELEASE: tl.constexpr,
    PDL: tl.constexpr,
):
    """A program loads all of its BN weight rows first, while earlier kernels still run."""
    if RELEASE == 0:
        release_next(PDL)
    first = tl.program_id(0) * BN
    n = first + tl.arange(0, BN)[:, None]
    if COLUMNS % BN:
        n = tl.minimum(n, COLUMNS - 1)
    k = tl.arange(0, BK)[None, :]
    held = ()
    for start in tl.static_range(0, DEPTH, BK):
        where = weight + n * DEPTH + start + k
        held += (tl.load(where, start + k < DEPTH, 0.0, eviction_policy="evict_first"),)
    await_inputs(PDL)
    if RELEASE == 1:
        release_next(PDL)

    m = tl.arange(0, ROWS)
    y, squares = tl.zeros((ROWS, BN), tl.float32), tl.zeros((ROWS,), tl.float32)
    cells = _cells(m, first, ROWS, COLUMNS, BN, ACTIVATION)
    addend = _addend(m, cells, ends)
    inputs = ()
    for row in tl.static_range(ROWS):
        for start in tl.static_range(0, DEPTH, BK):
            inputs += (tl.load(x + row * x_stride + start + k, start + k < DEPTH, 0.0),)
    for row in tl.static_range(ROWS):
        sums, own = tl.zeros((BN, BK // 8), tl.float32), tl.zeros((1, BK), tl.float32)
        for i in tl.static_range(len(held)):
            part = inputs[row * len(held) + i].to(tl.float32)
            sums += tl.sum((held[i].to(tl.float32) * part).reshape(BN, BK // 8, 8), 2)
            own += part * part
        y = tl.where(m[:, None] == row, tl.sum(sums, 1)[None, :], y)
        squares = tl.where(m == row, tl.sum(own), squares)
    _finish(y, squares, addend, m, first, COLUMNS, DEPTH, cells, ends, ACTIVATION)


@triton.jit(do_not_specialize=["rows", "ahead", "release"])
def _tiled(
    x,
    x_stride,
    weight,
    ends,
    partials,
    arrivals,
    row_squares,
    x_blocks,
    weight_blocks,
    rows,
    half_columns,
    depth,
    ahead,
    release,
    ACTIVATION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    EVEN: tl.constexpr,
    SPLITS: tl.constexpr,
    LANES: tl.constexpr,
    THREADS: tl.constexpr,
    PDL: tl.constexpr,
):
    if release == 0:
        release_next(PDL)
    columns = half_columns * 2 if ACTIVATION == "swiglu" else half_columns
    m = tl.program_id(0) * BM + tl.arange(0, BM)
    first = tl.program_id(1) * BN
    n = tl.minimum(first + tl.arange(0, BN), columns - 1)
    share = tl.cdiv(depth, BK * SPLITS) * BK
    begin = tl.program_id(2) * share
    end = tl.minimum(begin + share, depth)
    if PDL and EVEN:
        t = tl.arange(0, THREADS)
        size = tl.minimum(end - begin, ahead) * (weight.dtype.element_ty.primitive_bitwidth // 8)
        mine = (t < BN) & (first + t < columns) & (t % tl.num_programs(0) == tl.program_id(0))
        prefetch(weight + (first + t) * depth + begin, tl.where(mine, size, 0))
    await_inputs(PDL)
    if release == 1:
        release_next(PDL)

    cells = _cells(m, first, rows, columns, BN, ACTIVATION)
    addend = _addend(m, cells, ends)
    if row_squares is not None:
        known = tl.load(row_squares + m, (m < rows) & (tl.program_id(2) == 0), 0.0)
    diagonal = tl.arange(0, BM)[:, None] == tl.arange(0, BM)[None, :]
    if LANES > 1:
        lane = tl.arange(0, LANES)[:, None, None] * (BK // LANES)
        k = tl.arange(0, BK // LANES)
        xs = x + m[None, :, None] * x_stride + lane + k[None, None, :]
        ws = weight + n[None, None, :] * depth + lane + k[None, :, None]
        y3 = tl.zeros((LANES, BM, BN), tl.float32)
        gram3 = tl.zeros((LANES, BM, BM), tl.float32)
        for start in range(begin, end, BK):
            a = tl.load(xs + start, m[None, :, None] < rows, 0.0)
            y3 = tl.dot(a, tl.load(ws + start).to(a.dtype), y3)
            gram3 = tl.dot(a, a.permute(0, 2, 1), gram3)
        y, squares = tl.sum(y3, 0), tl.sum(tl.sum(tl.where(diagonal[None], gram3, 0.0), 2), 0)
    else:
        k = tl.arange(0, BK)
        xs = x + m[:, None] * x_stride + k[None, :]
        ws = weight + n[None, :] * depth + k[:, None]
        y, gram = tl.zeros((BM, BN), tl.float32), tl.zeros((BM, BM), tl.float32)
        for start in range(begin, end, BK):
            if x_blocks is not None:
                a = x_blocks.load([tl.program_id(0) * BM, start])
                b = weight_blocks.load([first, start]).T
            elif EVEN:
                a, b = tl.load(xs + start, m[:, None] < rows, 0.0), tl.load(ws + start)
            else:
                a = tl.load(xs + start, (m[:, None] < rows) & (start + k[None, :] < end), 0.0)
                b = tl.load(ws + start, start + k[:, None] < end, 0.0)
            y = tl.dot(a, b.to(a.dtype), y, input_precision="ieee")
            gram = tl.dot(a, a.T, gram, input_precision="ieee")
        squares = tl.sum(tl.where(diagonal, gram, 0.0), 1)
    if row_squares is not None:
        squares = known
    release_next(PDL)

    if SPLITS == 1:
        _finish(y, squares, addend, m, first, columns, depth, cells, ends, ACTIVATION)
    else:
        # The last program to arrive adds up all parts, in a fixed order so that results repeat.
        tile = tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
        SIZE: tl.constexpr = BM * (BN + 1)
        parts = partials + tile * SPLITS * SIZE + tl.arange(0, BM)[:, None] * BN + tl.arange(0, BN)
        norms = partials + tile * SPLITS * SIZE + BM * BN + tl.arange(0, BM)
        tl.store(parts + tl.program_id(2) * SIZE, y, m[:, None] < rows)
        if ends[3] is not None:
            tl.store(norms + tl.program_id(2) * SIZE, squares)
        tl.debug_barrier()
        if tl.atomic_add(arrivals + tile, 1) == SPLITS - 1:
            tl.store(arrivals + tile, 0)
            total, norm = tl.zeros((BM, BN), tl.float32), tl.zeros((BM,), tl.float32)
            for i in tl.static_range(SPLITS):
                total += tl.load(parts + i * SIZE, m[:, None] < rows, 0.0, cache_modifier=".cg")
                if ends[3] is not None:
                    norm += tl.load(norms + i * SIZE, cache_modifier=".cg")
            _finish(total, norm, addend, m, first, columns, depth, cells, ends, ACTIVATION)


class TritonLinear(Linear):
    scale: Tensor | None = None
    """[out] float32, by which a quantised weight's rows are multiplied."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, **options: Any) -> None:
        super().__init__(weight.contiguous(), bias, **options)
        if self.activation == "swiglu":  # a gate and its up projection must meet in one thread
            self.weight = _interleave(weight)
            self.bias = None if bias is None else _interleave(bias)
        self._arrivals = torch.zeros(1024, dtype=torch.int32, device=weight.device)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows, (columns, depth) = len(x), self.weight.shape
        width = columns // 2 if self.activation == "swiglu" else columns
        out = x.new_empty(rows, width, dtype=torch.float32 if self.wide else x.dtype)
        stride = None if residual is None else residual.stride(0)
        ends = (out, self.scale, self.bias, self.rms_eps, residual, stride)
        shared = (x, x.stride(0), self.weight, ends)
        tile = tiles.linear_tile(rows, columns, depth, self.weight.itemsize)
        if tile.rows <= 8:
            launch(
                _resident,
                (triton.cdiv(columns, tile.columns),),
                *shared,
                *(rows, columns, depth, self.activation, tile.columns, tile.depth, tile.release),
                num_warps=tile.warps,
            )
            return out
        grid = (triton.cdiv(rows, tile.rows), triton.cdiv(columns, tile.columns), tile.splits)
        partials = None
        if tile.splits > 1:
            size = grid[0] * grid[1] * tile.splits * tile.rows * (tile.columns + 1)
            partials = x.new_empty(size, dtype=torch.float32)
        squares = None
        if tile.early_norm and self.rms_eps is not None:
            squares = x.new_empty(rows, dtype=torch.float32)
            launch(_squares, (rows,), x, x.stride(0), squares, depth, triton.next_power_of_2(depth))
        blocks = (None, None)
        if tile.tma:
            blocks = (
                TensorDescriptor.from_tensor(x, [tile.rows, tile.depth]),
                TensorDescriptor.from_tensor(self.weight, [tile.columns, tile.depth]),
            )
        ahead = tile.ahead // (columns * tile.splits * self.weight.itemsize) // 64 * 64
        launch(
            _tiled,
            grid,
            *shared,
            *(partials, self._arrivals, squares, *blocks, rows, width, depth, ahead, tile.release),
            *(self.activation, tile.rows, tile.columns, tile.depth, depth % tile.depth == 0),
            *(tile.splits, tile.lanes, tile.warps * 32),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out


class Fp8Linear(TritonLinear):
    """Weights in e4m3 with a scale a row, which halves the bytes read. Inputs are not rounded."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, **options: Any) -> None:
        super().__init__(weight, bias, **options)
        exact = self.weight.float()
        self.scale = exact.abs().amax(1).clamp(min=1e-12) / torch.finfo(torch.float8_e4m3fn).max
        self.weight = (exact / self.scale[:, None]).to(torch.float8_e4m3fn)


def _interleave(halves: Tensor) -> Tensor:
    return torch.stack(halves.chunk(2), dim=1).flatten(0, 1)
