"""`Linear` as one kernel, chosen by the number of rows."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2
from triton.tools.tensor_descriptor import TensorDescriptor

from motet.kernels import matmul_triton, tiles
from motet.kernels.launch import chip, launch
from motet.kernels.linear import Linear

BYTES_PER_CYCLE = 1600
"""What an H100's memory delivers."""
FETCH_DURING, FETCH_AFTER = 8 << 20, 4 << 20
"""Bytes of the next layer's weights that a tiled product asks for, while it runs and as it ends."""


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
        out = x.new_empty(rows, width, dtype=torch.float32 if self.wide else x.dtype)
        stride = None if residual is None else residual.stride(0)
        ends = (out, self.scale, self.bias, self.rms_eps, residual, stride)
        itemsize = 4 if x.dtype == torch.float32 else self.weight.itemsize
        tile = tiles.linear_tile(rows, columns, depth, itemsize)
        grid = (cdiv(rows, tile.rows), cdiv(columns, tile.columns))
        if tile.kernel == "tiled":
            kernel, own = matmul_triton.tiled, self._tiled_arguments(x, tile, grid)
        else:
            kernel = matmul_triton.vector if tile.kernel == "vector" else matmul_triton.resident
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
        self, x: Tensor, tile: tiles.Tile, grid: tuple[int, int]
    ) -> tuple[object, ...]:
        rows, (columns, depth) = len(x), self.weight.shape
        squares = None
        if self.rms_eps is not None and tile.rows > 64:  # too much to repeat in every program
            squares = x.new_empty(rows, dtype=torch.float32)
            launch(
                matmul_triton.sum_squares,
                (rows,),
                x,
                x.stride(0),
                squares,
                depth,
                next_power_of_2(depth),
            )
        blocks = (_blocks(x, tile.rows, tile.depth), _blocks(self.weight, tile.columns, tile.depth))
        if not chip().overlaps:
            return *blocks, squares, None, rows, columns, depth, 0, 0, 0
        fetches = self._fetches(grid[0] * grid[1], cdiv(depth, tile.depth))
        return *blocks, squares, (self.following or self).weight, rows, columns, depth, *fetches

    def _fetches(self, programs: int, turns: int) -> tuple[int, int, int]:
        """A program's `share`, `during` and `after`. A large product keeps memory busy itself."""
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


def _small(linear: Linear) -> bool:
    return linear.weight.nbytes <= tiles.SMALL_BYTES


def _interleave(halves: Tensor) -> Tensor:
    return torch.stack(halves.chunk(2), dim=1).flatten(0, 1)


def _blocks(matrix: Tensor, rows: int, depth: int) -> TensorDescriptor | None:
    """For the copy engine, if there is one and the matrix suits it."""
    aligned = matrix.data_ptr() % 16 == matrix.stride(0) % 16 == 0
    if chip().overlaps and aligned and matrix.itemsize < 4 and len(matrix) >= rows:
        return TensorDescriptor.from_tensor(matrix, [rows, depth])
    return None
