"""Says which kernel runs a matmul, and how its work is divided into blocks.

The best plan depends on how a kernel overlaps its neighbours, which no simple rule predicts. So
`h100.csv` has a plan for each matrix of the published decoders and each size of step. They were
timed in whole layers by `benchmarks/tune_matmuls.py`. Nothing is timed at start-up, and so a seed
gives the same audio in every run.
"""

import csv
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache
from itertools import product
from math import ceil, log
from pathlib import Path
from typing import NamedTuple, Self, TypeAlias

TABLE = Path(__file__).with_name("h100.csv")
SHARED_BYTES = 227 << 10
"""The most shared memory that a block may have."""
HALF_SHARED_BYTES = 113 << 10
"""With at most this much, the next kernel's block fits beside it, and can load its weights."""


class Matrix(NamedTuple):
    columns: int
    depth: int
    fp8: bool


class Factors(IntEnum):
    """The formats in which `matmul.cu` reads the weights and x."""

    BF16 = 0
    FP8_WEIGHTS = 1
    FP8 = 2


@dataclass(frozen=True)
class VectorPlan:
    """A block of `matvec.cu` has `rows` by `columns` results, and its `warps` share the depth."""

    rows: int
    columns: int
    warps: int
    pace: int = 0
    """The bytes a cycle to which the loads are paced, or 0 for no pacing."""
    lead: int = 2000
    """The next kernel may start this many cycles before the last block loads."""
    ahead_mb: int = 0
    """How many megabytes of the next matrix L2 is asked for."""


@dataclass(frozen=True)
class TilePlan:
    """A block of `matmul.cu` has `rows` rows, 64 columns for each of its warp `groups`, and one
    of `split` parts of the depth."""

    factors: Factors
    rows: int
    groups: int
    split: int = 1
    stages: int = 4
    releases_early: bool = False
    """Whether the next kernel may start at once, and not only after this one's last load."""
    ahead_mb: int = 0
    """How many megabytes of the next matrix L2 is asked for."""
    fetches_early: bool = False
    """Whether that happens before x arrives, and not after the last load has landed."""

    def blocks(self, rows: int, columns: int) -> tuple[int, int, int]:
        return self.split, ceil(rows / self.rows), ceil(columns / (64 * self.groups))

    def turns(self, depth: int) -> int:
        """How many stages a block multiplies."""
        return ceil(ceil(depth / (128 if self.factors else 64)) / self.split)

    @property
    def header_bytes(self) -> int:
        """The barriers and the rows' scales, padded to the alignment of the stages after them."""
        return 1024 if self.rows <= 128 else 2048

    @property
    def stage_bytes(self) -> int:
        x_rows = self.rows * (2 if self.factors == Factors.FP8_WEIGHTS else 1)
        return 128 * (64 * self.groups + x_rows) + (1024 if self.factors else 0)

    @property
    def shared_bytes(self) -> int:
        """The size of the kernel's `Shared`."""
        sums = 4 * self.rows * (64 * self.groups + 4)
        return self.header_bytes + max(self.stages * self.stage_bytes, sums)

    @property
    def resident(self) -> int:
        """How many blocks an SM has registers for."""
        widened = 64 if self.factors == Factors.FP8_WEIGHTS else 0
        return 2 if self.rows <= max(16, (512 >> self.groups) - widened) else 1

    def filling(self, room: int, depth: int) -> Self:
        """Return this plan with as many stages as it can use in `room` bytes."""
        most = (room - self.header_bytes) // self.stage_bytes
        return replace(self, stages=min(most, self.turns(depth), 32))


Plan: TypeAlias = VectorPlan | TilePlan | None
"""None leaves the matmul to the Triton kernels."""

KERNELS = {"matvec": VectorPlan, "matmul": TilePlan}


@cache
def choose(matrix: Matrix, rows: int) -> Plan:
    """Look the plan up. An unknown fp8 matrix borrows one, because Triton cannot read it."""
    table = _table()
    if matrix not in table:
        if rows <= 4 and (plan := next(vector_plans(matrix, rows), None)):
            return plan
        if not matrix.fp8:
            return None
        alike = min((known for known in table if known.fp8), key=lambda m: _distance(m, matrix))
        tile = choose(alike, max(rows, 16))
        assert isinstance(tile, TilePlan)
        return replace(tile, split=min(tile.split, matrix.depth // 128))
    by_rows = table[matrix]
    return by_rows[min((most for most in by_rows if most >= rows), default=max(by_rows))]


def vector_plans(matrix: Matrix, rows: int) -> Iterator[VectorPlan]:
    """List the plans that divide the matrix evenly, and fit in the registers."""
    span = 64 if matrix.fp8 else 32
    for columns, warps in product((16, 8, 32, 48), (4, 8, 12, 16, 19, 20, 24, 2)):
        if matrix.columns % columns or matrix.depth % (warps * span):
            continue
        loads = matrix.depth // warps // span
        padded = next(n for n in (1, 2, 4, 8) if n >= rows and loads * n % 4 == 0)
        weights, inputs = columns * matrix.depth // warps // 64, loads * padded
        fits = weights <= 96 and weights + inputs + 24 <= 512 // ceil(warps / 4)
        if fits and padded * columns <= 128 * warps:
            yield VectorPlan(padded, columns, warps)


def _distance(one: Matrix, other: Matrix) -> float:
    return abs(log(one.columns / other.columns)) + abs(log(one.depth / other.depth))


@cache
def _table() -> dict[Matrix, dict[int, Plan]]:
    table: dict[Matrix, dict[int, Plan]] = {}
    for columns, depth, dtype, rows, kernel, *numbers in csv.reader(TABLE.read_text().split()[1:]):
        plan = KERNELS[kernel](*map(int, numbers)) if kernel in KERNELS else None
        table.setdefault(Matrix(int(columns), int(depth), dtype == "fp8"), {})[int(rows)] = plan
    return table
