"""Implements `Embedding` as one kernel, which reads all of a row's tables at once.

It is the first kernel of every step and codec call. It is also a `barrier`, so later kernels may
read the batch's description before they wait for their inputs.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from motet.kernels.cuda.launch import barrier, launch
from motet.kernels.reference.embedding import Embedding

BLOCK = 256


@triton.jit(do_not_specialize=["ids", "row_stride"])
def _embed(
    ids: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    starts: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    width: tl.tensor,
    tables: tl.tensor,
    TABLES: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    row, c = tl.program_id(0), tl.arange(0, TABLES)
    d = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start = tl.load(starts + c, c < tables, 0).to(tl.int64)
    barrier(PDL)
    chosen = tl.load(ids + row * row_stride + c * column_stride, c < tables, -1)
    where = table + (start + chosen)[:, None] * width + d[None, :]
    found = tl.load(where, (chosen >= 0)[:, None] & (d < width)[None, :], 0.0)
    tl.store(out + row * width + d, tl.sum(found.to(tl.float32), 0), d < width)


class TritonEmbedding(Embedding):
    def __init__(self, tables: Sequence[Tensor], device: torch.device | None = None) -> None:
        super().__init__(tables, device)
        if self.table.device != self.starts.device:
            self.table = self.table.pin_memory()  # A kernel reads pinned host memory directly.

    def __call__(self, ids: Tensor) -> Tensor:
        (rows, tables), width = ids.shape, self.table.shape[1]
        out = self.table.new_empty(rows, width, device=ids.device)
        launch(
            _embed,
            (rows, triton.cdiv(width, BLOCK)),
            *(ids, *ids.stride(), self.starts, self.table, out, width, tables),
            TABLES=triton.next_power_of_2(tables),
            BLOCK=BLOCK,
        )
        return out
