"""The one matmul behind the CPU's linear layers and convolutions.

The bias, the activation, the residual and the snake are fused into it. `formats` explains panels.

Each result is summed in the same order whatever the batch or the number of threads, so a
stream's audio does not depend on its neighbours.
"""

import math
import mmap
from contextlib import suppress

import torch
import torch.nn.functional as F
from torch import Tensor

from motet.kernels.cpu.formats import FLOAT16, FLOAT32, INT8, Format, Tile, fits_float16
from motet.kernels.cpu.jit import target as targets
from motet.kernels.cpu.jit.compiler import Bytes, Floats, Int, Kernel
from motet.kernels.cpu.jit.functions import gelu, minimum, multiply_add, silu, sin_squared
from motet.kernels.cpu.jit.language import (
    F32,
    I64,
    Part,
    Pointer,
    Value,
    Variable,
    local_array,
    span,
    target,
    vectors,
    when,
    where,
)
from motet.kernels.cpu.jit.program import empty, items_per_task, launch
from motet.kernels.reference.linear import Activation

TILE_PANELS = {1: 4, 2: 2, 3: 1, 4: 1, 5: 1, 6: 1}
"""How many panels a tile takes, for each number of rows. A tile needs about eight registers of sums
to keep the multipliers busy, and AVX2 has room for twelve."""
TILE_ROWS = max(TILE_PANELS)
TASK_ROWS = 96
"""The most rows in a task. They stay in the cache while the panels pass by."""
PREFETCH_BYTES = 1024
"""How far ahead the weights are fetched when they are used only once."""
PIECE_WEIGHTS = 1 << 18
"""A matrix is packed in pieces of this size, whose temporary copies stay in the cache."""
ACTIVATIONS: tuple[Activation | None, ...] = (None, "silu", "gelu", "swiglu")


class _Matmul:
    x: Floats
    x_stride: Int
    rows: Int
    depth: Int
    taps: Int
    tap_stride: Int
    run: Int
    gap: Int
    """After every `run` rows of `x`, `gap` rows are skipped. They are a convolution's history."""
    weight: Bytes
    panels: Int
    panel_bytes: Int
    bias: Floats
    activation: Int
    residual: Floats
    residual_stride: Int
    raw: Floats
    """If given, it gets the result as it is before the snake."""
    snake_alpha: Floats
    snake_gain: Floats
    out: Floats
    columns: Int
    task_rows: Int
    task_panels: Int


def _matmul(a: _Matmul, task: Value, format: Format) -> None:
    """Do one task: up to `task_rows` rows times `task_panels` panels, one tile at a time."""
    width = target().width
    across = (a.panels + a.task_panels - 1) // a.task_panels
    first_row, first_panel = task // across * a.task_rows, task % across * a.task_panels
    rows = minimum(a.rows - first_row, a.task_rows)
    last_panel = minimum(first_panel + a.task_panels, a.panels) - 1

    offsets = local_array(I64, TASK_ROWS)
    for row in span(rows):
        offsets[row] = (first_row + row + (first_row + row) // a.run * a.gap) * a.x_stride

    tiles = (rows + TILE_ROWS - 1) // TILE_ROWS
    together = where(rows.equals(1), TILE_PANELS[1], where(rows.equals(2), TILE_PANELS[2], 1))
    results = local_array(F32, TILE_ROWS * width)  # [rows of the tile, together * width]
    for panel in span(last_panel + 1, start=first_panel, step=together):
        for index in span(tiles):
            top = index * rows // tiles  # The tiles are of nearly equal height.
            height = (index + 1) * rows // tiles - top
            # Several tiles take turns to fetch the next panel, so that memory is never idle.
            next_panel = a.panel_bytes + a.panel_bytes * index // tiles
            fetches_next = (tiles > 1) & (panel < last_panel)
            ahead = where(fetches_next, next_panel, PREFETCH_BYTES)
            pace = where(fetches_next, (tiles + 255) // tiles, 256)
            for count, panel_count in TILE_PANELS.items():
                with when(height.equals(count)):
                    numbers = [minimum(panel + i, last_panel) for i in range(panel_count)]
                    inputs = [a.x + offsets[top + i] for i in range(count)]
                    panels = [a.weight + number * a.panel_bytes for number in numbers]
                    tile = Tile(inputs, panels, a.depth, a.taps, a.tap_stride, ahead, pace)
                    for line, sums in enumerate(format.multiply(tile)):
                        for i, (number, total) in enumerate(zip(numbers, sums, strict=True)):
                            bias = a.bias[Part(number * width, width)]
                            at = Part((line * panel_count + i) * width, width)
                            results[at] = total.value + bias
            done = minimum(together, last_panel + 1 - panel)
            for row in span(height):
                _finish(a, results + row * together * width, first_row + top + row, panel, done)


def _finish(a: _Matmul, results: Pointer, row: Value, panel: Value, panels: Value) -> None:
    """Apply the activation, the residual and the snake to some panels of a row, and store them."""
    is_gated = a.activation.equals(ACTIVATIONS.index("swiglu"))
    width = target().width
    with when(is_gated):  # A panel's first half is the gate, and its second the up projection.
        for index in span(panels):
            gate, up = results[Part(index * width, width)].halves()
            results[Part(index * (width // 2), width // 2)] = silu(gate) * up

    outputs = where(is_gated, width // 2, width)
    first = panel * outputs
    at = row * a.columns + first
    count = minimum(panels * outputs, a.columns - first)

    def store(part: Part) -> None:
        y = Variable(results[part])
        for name, function in (("silu", silu), ("gelu", gelu)):
            with when(a.activation.equals(ACTIVATIONS.index(name))):
                y.value = function(y.value)
        with when(a.residual.is_given):
            y.value += (a.residual + row * a.residual_stride + first)[part]
        with when(a.raw.is_given):
            (a.raw + at)[part] = y.value
        with when(a.snake_alpha.is_given):
            wave = sin_squared(y.value * (a.snake_alpha + first)[part])
            y.value = multiply_add(wave, (a.snake_gain + first)[part], y.value)
        (a.out + at)[part] = y.value

    for part in vectors(count, width // 2):
        store(part)


@Kernel
def matmul_float32(a: _Matmul, task: Value) -> None:
    _matmul(a, task, FLOAT32)


@Kernel
def matmul_float16(a: _Matmul, task: Value) -> None:
    _matmul(a, task, FLOAT16)


@Kernel
def matmul_int8(a: _Matmul, task: Value) -> None:
    _matmul(a, task, INT8)


_KERNELS = {FLOAT32: matmul_float32, FLOAT16: matmul_float16, INT8: matmul_int8}


def exact_format(weight: Tensor) -> Format:
    """Choose the smallest format that keeps these weights' values."""
    pieces = weight.split(math.ceil(PIECE_WEIGHTS / weight.shape[1]))
    return FLOAT16 if targets.host().reads_float16 and all(map(fits_float16, pieces)) else FLOAT32


def _in_huge_pages(rows: int, row_bytes: int) -> Tensor:
    """Make an array of bytes. Huge pages spare a step thousands of address translations."""
    memory = mmap.mmap(-1, rows * row_bytes, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Only Linux has them, and not every build of it.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8).view(rows, row_bytes)


class Matrix:
    """A weight [columns, taps * depth] and its bias, packed for the matmul."""

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None,
        format: Format,
        activation: Activation | None = None,
        taps: int = 1,
    ) -> None:
        target, halves = targets.host(), 2 if activation == "swiglu" else 1
        self.format, self.columns = format, len(weight) // halves
        each = target.width // halves  # the columns that one panel gives
        self._work = weight.shape[1] * target.width  # of one row and one panel

        def into_panels(matrix: Tensor) -> Tensor:
            """Turn [halves, columns, depth] into [panels, width, depth]."""
            parts = F.pad(matrix, (0, 0, 0, -matrix.shape[1] % each))
            return torch.unflatten(parts, 1, (-1, each)).transpose(0, 1).flatten(1, 2)

        self._panels = math.ceil(self.columns / each)
        step = math.ceil(PIECE_WEIGHTS / self._work)
        for index, piece in enumerate(weight.unflatten(0, (halves, -1)).split(step * each, dim=1)):
            panels = format.pack(into_panels(piece), target)
            if index == 0:
                packed = _in_huge_pages(self._panels, panels.shape[1])
            packed[index * step : (index + 1) * step] = panels
        bias = torch.zeros(len(weight)) if bias is None else bias
        self._arguments: dict[str, Tensor | float] = {
            "weight": packed,
            "panels": len(packed),
            "panel_bytes": packed.shape[1],
            "bias": into_panels(bias.reshape(halves, -1, 1)).flatten(),
            "activation": ACTIVATIONS.index(activation),
            "columns": self.columns,
            "depth": weight.shape[1] // taps,
            "taps": taps,
        }

    def multiply(
        self, x: Tensor, rows: int, residual: Tensor | None, **more: Tensor | int | None
    ) -> Tensor:
        """Give [rows, columns]. `more` holds the arguments that only convolutions use."""
        blocks = math.ceil(rows / TASK_ROWS)
        task_rows = math.ceil(rows / blocks)
        # With few rows, reading a weight takes about as long as four multiplications do.
        task_panels = items_per_task(blocks * self._panels, self._work * max(task_rows, 4))
        together = TILE_PANELS.get(task_rows, 1)
        task_panels = min(math.ceil(task_panels / together) * together, self._panels)
        out = empty(rows, self.columns)
        launch(
            _KERNELS[self.format],
            math.ceil(rows / task_rows) * math.ceil(self._panels / task_panels),
            x=x,
            x_stride=x.stride(0),
            rows=rows,
            residual=residual,
            residual_stride=0 if residual is None else residual.stride(0),
            out=out,
            task_rows=task_rows,
            task_panels=task_panels,
            **self._arguments,
            **{"run": rows, **more},
        )
        return out
