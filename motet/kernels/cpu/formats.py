"""How a matrix is stored for the CPU's matmul, and the inner loop that reads each format.

A matrix is cut into panels. A panel holds one vector's worth of output columns, for every input
in turn, so that the inner loop reads memory from front to back:

    weight [columns, depth]  ->  [panels, depth, width]

`depth` is the number of inputs, and `width` is the number of floats in a vector.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from motet.kernels.cpu.jit.functions import ROUNDER, absolute, maximum, multiply_add
from motet.kernels.cpu.jit.language import (
    F16,
    F32,
    I8,
    I16,
    I32,
    Part,
    Pointer,
    Type,
    Value,
    Variable,
    call,
    settled,
    span,
    target,
    where,
    zeros,
)
from motet.kernels.cpu.jit.target import Target

BLOCK = 128
"""In int8, this many inputs share a scale, in the weights and in the activations."""
BLOCK_WORDS = BLOCK // 2 + 1
"""The 32-bit words in a block of quantised activations: 16 bits for each, and then the scale."""
UNROLL = 4
"""The inputs, or pairs of inputs in int8, that one turn of an inner loop takes."""
LARGEST_ACTIVATION = 127 * 257
"""The largest integer that can be written as `256 * high + low` with two signed bytes."""


@dataclass(frozen=True)
class Tile:
    """A few rows times a few panels, whose sums all stay in registers."""

    rows: Sequence[Pointer]
    panels: Sequence[Pointer]
    depth: Value
    taps: Value
    tap_stride: Value
    """A convolution's row is `taps` runs of `depth` inputs, which begin this far apart."""
    ahead: Value
    pace: Value
    """When the loop is n bytes into a panel, it prefetches byte `ahead + n * pace / 256` of it."""

    def prefetch(self, offset: Value, size: int) -> None:
        for panel in self.panels:
            first = panel + self.ahead + (offset * self.pace >> 8)
            for line in range(0, size, 64):
                (first + line).prefetch()

    def variables(self, first: Value) -> list[list[Variable]]:
        return [[Variable(first) for _ in self.panels] for _ in self.rows]


class Format(ABC):
    @abstractmethod
    def pack(self, panels: Tensor, target: Target) -> Tensor:
        """Turn [panels, width, depth] into [panels, bytes]."""

    @abstractmethod
    def multiply(self, tile: Tile) -> list[list[Variable]]:
        """Write the inner loop. Give a vector of float32 sums for each row and panel."""


@dataclass(frozen=True)
class FloatFormat(Format):
    """The arithmetic is in float32, however the weights are stored."""

    dtype: torch.dtype
    element: Type

    def pack(self, panels: Tensor, target: Target) -> Tensor:
        """A panel is [depth, width] weights, and then a scale for each of its columns."""
        scales = _scales_for_float16(panels)
        return _as_bytes((panels / scales).to(self.dtype).mT, scales, start=1)

    def multiply(self, tile: Tile) -> list[list[Variable]]:
        width, sums = target().width, tile.variables(zeros())
        size = width * self.dtype.itemsize

        def add_input(tap: Value, index: Value) -> None:
            at = Part((tap * tile.depth + index) * width, width)
            weights = [panel.view(self.element)[at].to(F32) for panel in tile.panels]
            for row, row_sums in zip(tile.rows, sums, strict=True):
                x = (row + tap * tile.tap_stride)[index]
                for weight, total in zip(weights, row_sums, strict=True):
                    total.value = settled(multiply_add(weight, x, total.value))

        unrolled = tile.depth - tile.depth % UNROLL
        for tap in span(tile.taps):
            for index in span(unrolled, step=UNROLL):
                tile.prefetch((tap * tile.depth + index) * size, UNROLL * size)
                for offset in range(UNROLL):
                    add_input(tap, index + offset)
            for index in span(tile.depth, start=unrolled):
                add_input(tap, index)
        for row_sums in sums:
            for panel, total in zip(tile.panels, row_sums, strict=True):
                total.value *= (panel + tile.taps * tile.depth * size).view(F32)[Part(0, width)]
        return sums


def _as_bytes(*parts: Tensor, start: int) -> Tensor:
    """Flatten each part from axis `start` on, and join their bytes."""
    return torch.cat([part.flatten(start).contiguous().view(torch.uint8) for part in parts], -1)


def _scales_for_float16(weight: Tensor) -> Tensor:
    """Give the powers of two that move each row's largest weight to the top of float16's range."""
    exponents = weight.abs().amax(-1, keepdim=True).frexp().exponent
    return ((exponents + 112).clamp_(1, 254) << 23).view(torch.float32)  # 2 ** (exponent - 15)


def fits_float16(weight: Tensor) -> bool:
    """Whether float16 loses less than float32's own rounding does, as with bfloat16 weights."""
    scaled = weight / _scales_for_float16(weight)
    return bool(scaled.half().float().sub_(scaled).norm() <= 2**-24 * scaled.norm())


class Int8Format(Format):
    """Weights of 8 bits times activations of 16, summed as integers within each block.

    A model's activations have outliers, so 8 bits would be too few for them. AVX2 and AVX-512
    multiply pairs of 16-bit numbers. Arm multiplies groups of four bytes, so there an activation
    is split into a high byte and a low one.
    """

    def pack(self, panels: Tensor, target: Target) -> Tensor:
        """Each block of a panel is [BLOCK / group, width, group] bytes, and then its scales."""
        blocks = F.pad(panels, (0, -panels.shape[2] % BLOCK)).unflatten(2, (-1, BLOCK))
        scales = blocks.abs().amax(3, keepdim=True).clamp_(min=1e-20).div_(127)
        integers = (blocks / scales).round_().to(torch.int8).unflatten(3, (-1, _group(target)))
        parts = integers.permute(0, 2, 3, 1, 4), scales.permute(0, 2, 1, 3)
        return _as_bytes(*parts, start=2).flatten(1)

    def multiply(self, tile: Tile) -> list[list[Variable]]:
        width, group = target().width, _group(target())
        totals = tile.variables(zeros())
        for block in span((tile.depth + BLOCK - 1) // BLOCK):
            first = block * ((BLOCK + 4) * width)
            rows = [row + block * BLOCK_WORDS for row in tile.rows]
            sums = tile.variables(zeros(I32, width * group // 2))
            for index in span(BLOCK, step=2 * UNROLL):
                tile.prefetch(first + index * width, 2 * UNROLL * width)
                for offset in range(0, 2 * UNROLL, group):
                    at = Part(first + (index + offset) * width, width * group)
                    weights = [panel[at] for panel in tile.panels]
                    for row, row_sums in zip(rows, sums, strict=True):
                        words = row.view(I32) + index // group + offset // group
                        for weight, total in zip(weights, row_sums, strict=True):
                            add = _add_pairs if group == 2 else _add_quads
                            total.value = settled(add(total.value, weight, words))
            for row, row_sums, row_totals in zip(rows, sums, totals, strict=True):
                for panel, exact, total in zip(tile.panels, row_sums, row_totals, strict=True):
                    whole = exact.value
                    if group == 4:
                        high, low = whole.halves()
                        whole = high * 256 + low
                    scales = (panel + first + BLOCK * width).view(F32)[Part(0, width)]
                    scales *= row[BLOCK_WORDS - 1]
                    total.value = multiply_add(whole.to(F32), scales, total.value)
        return totals


def _group(target: Target) -> int:
    """Say how many neighbouring inputs one lane of an integer dot product takes."""
    return 2 if "avx2" in target.features else 4


def _add_pairs(sums: Value, weights: Value, words: Pointer) -> Value:
    """Add two inputs' products to each column's sum. With VNNI, LLVM uses one instruction."""
    pair = words[0].to(I32)

    def products(weights: Value) -> Value:
        name = {16: "avx2.pmadd.wd", 32: "avx512.pmaddw.d.512"}
        if weights.lanes > 2 * target().register_lanes:
            first, second = weights.halves()
            return products(first).then(products(second))
        pairs = pair.spread(weights.lanes // 2)
        return call(
            f"llvm.x86.{name[weights.lanes]}", pairs.ir.type, weights.to(I16), pairs.view(I16)
        )

    return sums + products(weights)


def _add_quads(sums: Value, weights: Value, words: Pointer) -> Value:
    """Add four inputs' products to each column's sum.

    The first half of `sums` is for the activations' high bytes, and the second for the low.
    """

    def add(sums: Value, weights: Value, quad: Value) -> Value:
        if sums.lanes > 4:
            first, second = zip(sums.halves(), weights.halves(), strict=True)
            return add(*first, quad).then(add(*second, quad))
        quads = quad.spread(4).view(I8)
        if "dotprod" in target().features:
            return call("llvm.aarch64.neon.sdot.v4i32.v16i8", sums.ir.type, sums, weights, quads)
        products = (weights.to(I16) * quads.to(I16)).to(I32)
        for lane in range(4):
            sums += products.pick(range(lane, 16, 4))
        return sums

    high, low = sums.halves()
    return add(high, weights, words[0].to(I32)).then(add(low, weights, words[BLOCK // 4].to(I32)))


def quantise_block(x: Pointer, out: Pointer) -> None:
    """Write `BLOCK` floats as the `BLOCK_WORDS` words that `Int8Format` multiplies."""
    width = target().width
    parts = [Part(start, width) for start in range(0, BLOCK, width)]
    largest = zeros(I32)  # Compared as integers, NaN is the largest, so it reaches the scale.
    for part in parts:
        largest = maximum(largest, absolute(x[part]).view(I32))
    scale = largest.reduce(maximum).view(F32) / LARGEST_ACTIVATION
    factor = where(scale > 1e-30, 1.0 / scale, 0.0)
    for part in parts:
        integers = multiply_add(x[part], factor, ROUNDER).view(I32).to(I16)
        if _group(target()) == 2:
            out.view(I16)[part] = integers
        else:
            out.view(I8)[part] = (integers + 128) >> 8
            (out.view(I8) + BLOCK)[part] = integers
    out[BLOCK_WORDS - 1] = scale


FLOAT32, FLOAT16 = FloatFormat(torch.float32, F32), FloatFormat(torch.float16, F16)
INT8 = Int8Format()
