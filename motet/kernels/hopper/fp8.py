"""Implements `--quantize fp8` on Hopper.

Each block of 128 weights in a row has a scale of its own. A small step widens the weights to
bfloat16 after it has read them. A large step rounds x to fp8 too, and multiplies in fp8.
"""

from math import ceil
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from motet.kernels.cuda.linear import Fp8Linear
from motet.kernels.hopper.linear import HopperLinear
from motet.kernels.hopper.nvrtc import Grid, launch
from motet.kernels.hopper.plans import Factors, TilePlan
from motet.kernels.reference.linear import Hidden, Linear

BLOCK = 128
LARGEST = torch.finfo(torch.float8_e4m3fn).max
SCALE_RANGE = 2.0**-16
"""A row's scales stay within this ratio, because the kernel converts its sums between them."""
WIDEST_TILE = 192
MOST_DEPTH = 16 * 1024
"""`quantise.cu` holds a whole row in one block."""


def quantised(weight: Tensor) -> tuple[Tensor, Tensor]:
    """Round to fp8 [columns, blocks, BLOCK]. The scales [columns, blocks] are powers of two.

    A floating-point format is as exact under such a scale as under any other.
    """
    blocks = weight.float().unflatten(1, (-1, BLOCK))
    scales = (blocks.abs().amax(2).clamp(min=1e-20) / LARGEST).log2().ceil().exp2()
    scales = scales.maximum(scales.amax(1, keepdim=True) * SCALE_RANGE)
    return (blocks / scales[..., None]).to(torch.float8_e4m3fn), scales


class HopperFp8Linear(HopperLinear):
    @classmethod
    def build(
        cls,
        weight: Tensor,
        bias: Tensor | None,
        norm: Tensor | None,
        dtype: torch.dtype,
        **options: Any,
    ) -> Linear:
        """A matrix that does not divide into blocks gets the Triton kernels' format instead."""
        columns, depth = weight.shape
        suits = dtype == torch.bfloat16 and columns % 8 == depth % BLOCK == 0
        build = super().build if suits and depth <= MOST_DEPTH else Fp8Linear.build
        return build(weight, bias, norm, dtype, **options)

    def __init__(self, weight: Tensor, bias: Tensor | None = None, **options: Any) -> None:
        super().__init__(weight, bias, **options)
        values, scales = quantised(self.weight)
        # Of each 16 weights, a lane's four are stored together: 0, 8, 1, 9, then 2, 10, 3, 11...
        self.weight = values.view(torch.uint8).view(-1, 2, 8).mT.reshape(self.weight.shape)
        # The last tile reads scales for columns that do not exist.
        self.scale = F.pad(scales.T.flatten(), (0, WIDEST_TILE), value=1.0)

    def _launch(self, source: Hidden, residual: Tensor | None, keep_squares: bool) -> Hidden:
        plan = self._plan(source.values)
        assert plan
        if isinstance(plan, TilePlan) and plan.factors == Factors.FP8:
            return self._matmul(plan, *self._quantise(source.values), residual, keep_squares)
        return self._follow(plan, source, residual, keep_squares)

    def _quantise(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return x in fp8, and each row's scale with the norm folded into it."""
        rows, depth = x.shape
        out = x.new_empty(rows, depth, dtype=torch.uint8)
        scales = x.new_empty(rows, 1, dtype=torch.float32)
        grid = Grid((rows, 1, 1), threads=32 * ceil(depth / 512), shared_bytes=256)
        eps = -1.0 if self.rms_eps is None else self.rms_eps
        launch("quantise", grid, x, x.stride(0), depth, eps, out, scales)
        return out, scales
