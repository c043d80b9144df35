"""`Linear` as one kernel, chosen by the number of rows."""

from collections.abc import MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from motet.kernels.cuda import matmul, tiles
from motet.kernels.cuda.launch import chip, launch
from motet.kernels.reference.linear import Linear

BYTES_PER_CYCLE = 1600
"""What an H100's memory delivers."""
FETCH_DURING, FETCH_AFTER = 8 << 20, 4 << 20
"""Bytes of the next layer's weights that a tiled matmul asks for, while it runs and as it ends."""

_squares: MutableMapping[Tensor, Tensor] = WeakTensorKeyDictionary()
"""A result with a residual goes to a norm next. While it lives, its rows' sums of squares are kept
here, in parts. It must not be changed in place."""


class TritonLinear(Linear):
    scale: Tensor | None = None
    """[out] float32, by which a quantised weight's rows are multiplied."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, **options: Any) -> None:
        super().__init__(weight.contiguous(), bias, **options)
        if self.activation == "swiglu":  # a gate and its up projection must meet in one thread
            self.weight = _interleave(weight)
            self.bias = None if bias is None else _interleave(bias)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows, (columns, depth) = len(x), self.weight.shape
        width = columns // 2 if self.activation == "swiglu" else columns
        out = x.new_empty(rows, width, dtype=torch.float32 if self.fp32_out else x.dtype)
        stride = None if residual is None else residual.stride(0)
        ends = (out, self.scale, self.bias, self.rms_eps, residual, stride)
        itemsize = 4 if x.dtype == torch.float32 else self.weight.itemsize
        tile = tiles.linear_tile(rows, columns, depth, itemsize)
        grid = (cdiv(rows, tile.rows), cdiv(columns, tile.columns))
        if tile.kernel == "tiled":
            kernel = matmul.tiled
            own = self._tiled_arguments(x, out, residual is not None, tile, grid)
        else:
            kernel = matmul.vector if tile.kernel == "vector" else matmul.resident
            pace = BYTES_PER_CYCLE * (1.6 if rows > 8 else 1)  # as measured
            cycles = int(self.weight.nbytes / pace) if _small(self) else 0
            own = (rows, cycles, columns, depth)
        launch(
            kernel,
            grid,
            *(x, x.stride(0), self.weight, ends, *own),
            *(self.activation, tile.rows, tile.columns, tile.depth),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return out

    def _tiled_arguments(
        self, x: Tensor, out: Tensor, adds: bool, tile: tiles.Tile, grid: tuple[int, int]
    ) -> tuple[object, ...]:
        rows, (columns, depth) = len(x), self.weight.shape
        squares = None if self.rms_eps is None else _squares_of(x)
        if adds:
            _squares[out] = x.new_empty(rows, grid[1], dtype=torch.float32)
        blocks = (_blocks(x, tile.rows, tile.depth), _blocks(self.weight, tile.columns, tile.depth))
        following, fetches = None, (0, 0, 0)
        if chip().overlaps:
            following = (self.following or self).weight
            fetches = self._fetches(grid[0] * grid[1], cdiv(depth, tile.depth))
        sizes = rows, columns, depth, *fetches, 1 if squares is None else squares.shape[1]
        return *blocks, squares, _squares.get(out), following, *sizes

    def _fetches(self, programs: int, turns: int) -> tuple[int, int, int]:
        """A program's `share`, `during` and `after`. A large matmul keeps memory busy itself."""
        if not self.following:
            return 0, 0, 0
        weight = self.following.weight
        unit = programs * weight.itemsize * 16
        share = weight.nbytes // unit
        idle = _small(self) and _small(self.following)
        during = min(share, FETCH_DURING // unit) // turns if idle else 0
        return 16 * share, 16 * during, 16 * min(share - during * turns, FETCH_AFTER // unit)


class Fp8Linear(TritonLinear):
    """Weights in e4m3 with a scale a row, which halves the bytes read. Inputs are not rounded."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, **options: Any) -> None:
        super().__init__(weight, bias, **options)
        exact = self.weight.float()
        self.scale = exact.abs().amax(1).clamp(min=1e-12) / torch.finfo(torch.float8_e4m3fn).max
        self.weight = (exact / self.scale[:, None]).to(torch.float8_e4m3fn)


def _squares_of(x: Tensor) -> Tensor:
    if x in _squares:
        return _squares[x]
    (rows, depth), squares = x.shape, x.new_empty(len(x), 1, dtype=torch.float32)
    launch(matmul.sum_squares, (rows,), x, x.stride(0), squares, depth, next_power_of_2(depth))
    return squares


def _small(linear: Linear) -> bool:
    return linear.weight.nbytes <= tiles.SMALL_BYTES


def _interleave(halves: Tensor) -> Tensor:
    return torch.stack(halves.chunk(2), dim=1).flatten(0, 1)


def _blocks(matrix: Tensor, rows: int, depth: int) -> TensorDescriptor | None:
    """For TMA, if there is one and the matrix suits it."""
    aligned = matrix.data_ptr() % 16 == matrix.stride(0) % 16 == 0
    if chip().overlaps and aligned and matrix.itemsize < 4 and len(matrix) >= rows:
        return TensorDescriptor.from_tensor(matrix, [rows, depth])
    return None
