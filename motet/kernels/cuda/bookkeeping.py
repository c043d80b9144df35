"""Implements `Bookkeeping` in two kernels, where torch would launch about twenty."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from motet.kernels.cuda.launch import await_inputs, launch, release_next
from motet.kernels.reference import bookkeeping
from motet.kernels.reference.bookkeeping import Bookkeeping, Outcome, Progress
from motet.kernels.rows import Rows

OWN = tl.constexpr(bookkeeping.OWN)


@triton.jit(do_not_specialize=["ids", "slots", "positions", "pages"])
def _begin_step(
    ids: tl.tensor,
    last_rows: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    pages: tl.tensor,
    table: tl.tensor,
    strides: tl.tuple,
    PAGE: tl.constexpr,
    COLUMNS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`strides` are those of `last_rows` and of `table`."""
    release_next(PDL)
    await_inputs(PDL)
    row, column = tl.program_id(0), tl.arange(0, triton.next_power_of_2(COLUMNS))
    slot, inside = tl.load(slots + row), column < COLUMNS
    given = tl.load(ids + row * COLUMNS + column, inside)
    own = tl.load(last_rows + slot * strides[0] + column, inside)
    if pages is not None:
        tl.store(table + slot * strides[1] + tl.load(positions + row) // PAGE, tl.load(pages + row))
    tl.store(out + row * COLUMNS + column, tl.where(given == OWN, own, given), inside)


@triton.jit
def _read_row(matrix: tl.tuple, COUNT: tl.constexpr) -> tl.tensor:
    """Load this program's row of a matrix, which is given as (pointer, strides)."""
    i, strides = tl.arange(0, triton.next_power_of_2(COUNT)), matrix[1]
    return tl.load(matrix[0] + tl.program_id(0) * strides[0] + i * strides[1], i < COUNT)


@triton.jit
def _write_row(start: tl.tensor, values: tl.tensor, COUNT: tl.constexpr) -> None:
    i = tl.arange(0, triton.next_power_of_2(COUNT))
    tl.store(start + i, values, i < COUNT)


@triton.jit(do_not_specialize=["slots"])
def _end_step(
    rows: tl.tuple,
    codes: tl.tuple,
    has_frame: tl.tensor,
    done: tl.tensor,
    probe: tl.tensor,
    slots: tl.tensor,
    last_rows: tl.tensor,
    steps: tl.tensor,
    out: tl.tensor,
    strides: tl.tuple,
    COLUMNS: tl.constexpr,
    CODEBOOKS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`strides` are those of `probe`, `last_rows` and `steps`."""
    release_next(PDL)
    await_inputs(PDL)
    entry = tl.program_id(0)
    slot, probed = tl.load(slots + entry), tl.load(probe + entry * strides[0])
    row, frame = _read_row(rows, COLUMNS), _read_row(codes, CODEBOOKS)
    flags = tl.load(has_frame + entry), tl.load(done + entry), probed != probed
    tl.store(steps + slot * strides[2], tl.load(steps + slot * strides[2]) + 1)
    _write_row(last_rows + slot * strides[1], row, COLUMNS)

    out += entry * (COLUMNS + CODEBOOKS + len(flags))
    _write_row(out, row, COLUMNS)
    _write_row(out + COLUMNS, frame, CODEBOOKS)
    for i in tl.static_range(len(flags)):
        tl.store(out + COLUMNS + CODEBOOKS + i, flags[i].to(tl.int32))


class TritonBookkeeping(Bookkeeping):
    def begin(
        self, progress: Progress, ids: Tensor, rows: Rows, pages: Tensor | None, page_size: int
    ) -> Tensor:
        out = ids.new_empty(ids.shape)
        strides = progress.rows.stride(0), None if rows.table is None else rows.table.stride(0)
        launch(
            _begin_step,
            (len(ids),),
            *(ids.contiguous(), progress.rows, out),
            *(rows.slots.contiguous(), rows.positions.contiguous(), pages, rows.table, strides),
            PAGE=page_size,
            COLUMNS=ids.shape[1],
            num_warps=1,
        )
        return out

    def end(self, progress: Progress, slots: Tensor, outcome: Outcome, probe: Tensor) -> Tensor:
        (batch, columns), codebooks = outcome.row.shape, outcome.codes.shape[1]
        out = slots.new_empty(batch, columns + codebooks + 3, dtype=torch.int32)
        launch(
            _end_step,
            (batch,),
            *((matrix, matrix.stride()) for matrix in (outcome.row, outcome.codes)),
            *(outcome.has_frame.contiguous(), outcome.done.contiguous(), probe),
            *(slots.contiguous(), progress.rows, progress.steps, out),
            tuple(field.stride(0) for field in (probe, progress.rows, progress.steps)),
            COLUMNS=columns,
            CODEBOOKS=codebooks,
            num_warps=1,
        )
        return out
