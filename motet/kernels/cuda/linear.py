"""Implements `Linear` as one Triton kernel, which is chosen by the number of rows."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from motet.kernels.cuda import matmul, tiles
from motet.kernels.cuda.chips import chip
from motet.kernels.cuda.launch import launch
from motet.kernels.reference.linear import Hidden, Linear


class TritonLinear(Linear):
    scale: Tensor | None = None
    """Each row of a quantised weight is multiplied by its entry of this float32 vector."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, **options: Any) -> None:
        super().__init__(weight.contiguous(), bias, **options)
        if self.activation == "swiglu":  # a gate and its up projection must meet in one thread
            self.weight = _interleave(weight)
            self.bias = None if bias is None else _interleave(bias)

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._launch(Hidden(x), residual, keep_squares=False).values

    def read(self, hidden: Hidden) -> Tensor:
        return self._launch(hidden, None, keep_squares=False).values

    def add_to(self, hidden: Hidden, x: Tensor) -> Hidden:
        return self._launch(Hidden(x), hidden.values, keep_squares=True)

    def _launch(self, source: Hidden, residual: Tensor | None, keep_squares: bool) -> Hidden:
        x = source.values
        rows, (columns, depth) = len(x), self.weight.shape
        out = self._empty_result(x, x.dtype)
        stride = None if residual is None else residual.stride(0)
        ends = (out, self.scale, self.bias, self.rms_eps, residual, stride)
        itemsize = 4 if x.dtype == torch.float32 else self.weight.itemsize
        tile = tiles.linear_tile(rows, columns, depth, itemsize)
        grid = (cdiv(rows, tile.rows), cdiv(columns, tile.columns))
        out_squares = None
        if tile.kernel == "tiled":
            if keep_squares:
                out_squares = x.new_empty(rows, grid[1], dtype=torch.float32)
            kernel, own = matmul.tiled, self._tiled_arguments(source, out_squares, tile, grid)
        else:  # These kernels hold whole rows, so they sum the squares themselves.
            kernel = matmul.vector if tile.kernel == "vector" else matmul.resident
            own = (rows, self._loading_cycles(rows), columns, depth)
        launch(
            kernel,
            grid,
            *(x, x.stride(0), self.weight, ends, *own),
            *(self.activation, tile.rows, tile.columns, tile.depth),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )
        return Hidden(out, out_squares)

    def _empty_result(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        width = self.weight.shape[0] // (2 if self.activation == "swiglu" else 1)
        return x.new_empty(x.shape[0], width, dtype=torch.float32 if self.fp32_out else dtype)

    def _loading_cycles(self, rows: int) -> int:
        """Return the clock cycles over which programs spread their loads, or 0 for no pacing."""
        tuning = chip().tuning
        if tuning.bytes_per_cycle is None or not _small(self):
            return 0
        pace = tuning.bytes_per_cycle * (tuning.faster_pace if rows > 8 else 1)
        return int(self.weight.nbytes / pace)

    def _tiled_arguments(
        self, source: Hidden, out_squares: Tensor | None, tile: tiles.Tile, grid: tuple[int, int]
    ) -> tuple[object, ...]:
        x = source.values
        rows, (columns, depth) = len(x), self.weight.shape
        squares = None if self.rms_eps is None else sums_of_squares(source)
        blocks = (_blocks(x, tile.rows, tile.depth), _blocks(self.weight, tile.columns, tile.depth))
        following, fetches = None, (0, 0, 0)
        if limits := chip().tuning.prefetch_bytes:
            following = (self.following or self).weight
            fetches = self._fetches(grid[0] * grid[1], cdiv(depth, tile.depth), *limits)
        sizes = rows, columns, depth, *fetches, 1 if squares is None else squares.shape[1]
        return *blocks, squares, out_squares, following, *sizes

    def _fetches(
        self, programs: int, turns: int, bytes_during: int, bytes_after: int
    ) -> tuple[int, int, int]:
        """Return the `share`, `during` and `after` that `matmul.tiled` prefetches by.

        Only a small matmul prefetches while it runs, because a large one uses all the bandwidth.
        """
        if not self.following:
            return 0, 0, 0
        weight = self.following.weight
        unit = programs * weight.itemsize * 16
        share = weight.nbytes // unit
        idle = _small(self) and _small(self.following)
        during = min(share, bytes_during // unit) // turns if idle else 0
        return 16 * share, 16 * during, 16 * min(share - during * turns, bytes_after // unit)


class Fp8Linear(TritonLinear):
    """Stores weights in e4m3 with a scale for each row, which halves the bytes that are read.

    The inputs are not quantised.
    """

    def __init__(self, weight: Tensor, bias: Tensor | None = None, **options: Any) -> None:
        super().__init__(weight, bias, **options)
        exact = self.weight.float()
        self.scale = exact.abs().amax(1).clamp(min=1e-12) / torch.finfo(torch.float8_e4m3fn).max
        self.weight = (exact / self.scale[:, None]).to(torch.float8_e4m3fn)


def sums_of_squares(hidden: Hidden) -> Tensor:
    if hidden.squares is not None:
        return hidden.squares
    x = hidden.values
    (rows, depth), squares = x.shape, x.new_empty(len(x), 1, dtype=torch.float32)
    launch(matmul.sum_squares, (rows,), x, x.stride(0), squares, depth, next_power_of_2(depth))
    return squares


def _small(linear: Linear) -> bool:
    return linear.weight.nbytes <= chip().tuning.small_bytes


def _interleave(halves: Tensor) -> Tensor:
    return torch.stack(halves.chunk(2), dim=1).flatten(0, 1)


def _blocks(matrix: Tensor, rows: int, depth: int) -> TensorDescriptor | None:
    """Describe the matrix for TMA. Return None if the GPU has no TMA or cannot use it here."""
    aligned = matrix.data_ptr() % 16 == matrix.stride(0) % 16 == 0
    if chip().overlaps and aligned and matrix.itemsize < 4 and len(matrix) >= rows:
        return TensorDescriptor.from_tensor(matrix, [rows, depth])
    return None
