"""Implements `Linear` on Hopper. The Triton kernels keep float32 and the odd sizes."""

from math import prod

import torch
from torch import Tensor

from motet.kernels.cuda.linear import TritonLinear, sums_of_squares
from motet.kernels.hopper import plans
from motet.kernels.hopper.nvrtc import Boxes, Grid, is_aligned, launch
from motet.kernels.hopper.plans import Matrix, Plan, TilePlan, VectorPlan
from motet.kernels.reference.linear import Hidden

ACTIVATIONS = (None, "silu", "gelu", "swiglu")
"""In the order of `epilogue.cuh`."""
SQUARES_WIDTH = 64
"""`matmul.cu` gives a sum of squares for each run of this many columns."""


class HopperLinear(TritonLinear):
    def _launch(self, source: Hidden, residual: Tensor | None, keep_squares: bool) -> Hidden:
        x = source.values
        suits = is_aligned(x) and (residual is None or is_aligned(residual))
        if suits and (plan := self._plan(x)):
            return self._follow(plan, source, residual, keep_squares)
        return super()._launch(source, residual, keep_squares)

    def _plan(self, x: Tensor) -> Plan:
        columns, depth = self.weight.shape
        return plans.choose(Matrix(columns, depth, fp8=self.scale is not None), x.shape[0])

    def _follow(
        self, plan: VectorPlan | TilePlan, x: Hidden, residual: Tensor | None, keep_squares: bool
    ) -> Hidden:
        if isinstance(plan, VectorPlan):
            return Hidden(self._matvec(plan, x.values, residual))
        squares = None if self.rms_eps is None else sums_of_squares(x)
        return self._matmul(plan, x.values, squares, residual, keep_squares)

    def _matvec(self, plan: VectorPlan, x: Tensor, residual: Tensor | None) -> Tensor:
        out, (columns, depth) = self._empty_result(x, torch.bfloat16), self.weight.shape
        blocks = columns // plan.columns
        cycles = plan.pace and 256 * self.weight.nbytes // plan.pace // blocks
        launch(
            "matvec",
            Grid((blocks, 1, 1), 32 * plan.warps, plan.warps * plan.rows * (4 * plan.columns + 16)),
            *(x, x.stride(0), len(x), self.weight, self.scale, self.bias, self.rms_eps or 0.0),
            *(residual, 0 if residual is None else residual.stride(0), out),
            *(cycles, plan.lead, *self._fetches_ahead(blocks, plan.ahead_mb)),
            ROWS=plan.rows,
            COLUMNS=plan.columns,
            DEPTH=depth,
            WARPS=plan.warps,
            FP8_WEIGHTS=self.scale is not None,
            **self._epilogue(residual),
        )
        return out

    def _matmul(
        self,
        plan: TilePlan,
        x: Tensor,
        x_parts: Tensor | None,
        residual: Tensor | None,
        keep_squares: bool,
    ) -> Hidden:
        rows, (columns, depth) = x.shape[0], self.weight.shape
        out = self._empty_result(x, torch.bfloat16)
        squares = None
        if keep_squares and columns % SQUARES_WIDTH == 0:
            squares = x.new_empty(rows, columns // SQUARES_WIDTH, dtype=torch.float32)
        blocks = plan.blocks(rows, columns)
        launch(
            "matmul",
            Grid(blocks, 128 * plan.groups + 64, plan.shared_bytes, plan.split),
            *(Boxes(x, min(rows, plan.rows)), Boxes(self.weight, 64 * plan.groups)),
            *(self.scale, self.bias),
            *(x_parts, 0 if x_parts is None else x_parts.shape[1], self.rms_eps or 0.0),
            *(residual, 0 if residual is None else residual.stride(0), out, squares),
            *(rows, columns, depth, plan.stages, plan.releases_early, plan.fetches_early),
            *self._fetches_ahead(prod(blocks), plan.ahead_mb),
            WIDTH=plan.rows,
            GROUPS=plan.groups,
            SPLIT=plan.split,
            FACTORS=plan.factors,
            RESIDENT=plan.resident,
            SQUARES=squares is not None,
            **self._epilogue(residual),
        )
        return Hidden(out, squares)

    def _fetches_ahead(self, blocks: int, most_mb: int) -> tuple[Tensor | None, int, int]:
        """Return the next matrix, each block's share of it, and the bytes of that to ask L2 for."""
        if not self.following:
            return None, 0, 0
        weight = self.following.weight
        share, ahead = (size // blocks // 16 * 16 for size in (weight.nbytes, most_mb << 20))
        return weight, share, min(share, ahead)

    def _epilogue(self, residual: Tensor | None) -> dict[str, int]:
        return {
            "NORM": self.rms_eps is not None,
            "ACTIVATION": ACTIVATIONS.index(self.activation),
            "RESIDUAL": residual is not None,
            "FP32_OUT": self.fp32_out,
        }
