"""`Linear` for CPUs. A step is bound by reading its weights, so they are stored in few bytes."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from motet.kernels.cpu.formats import BLOCK, BLOCK_WORDS, INT8, Format, quantise_block
from motet.kernels.cpu.jit.compiler import Float, Floats, Int, Kernel
from motet.kernels.cpu.jit.functions import minimum, multiply_add, sqrt
from motet.kernels.cpu.jit.language import (
    F32,
    Pointer,
    Value,
    Variable,
    constant,
    local_array,
    span,
    vectors,
    when,
    zeros,
)
from motet.kernels.cpu.jit.program import empty, items_of_task, items_per_task, launch
from motet.kernels.cpu.matmul import Matrix, exact_format
from motet.kernels.reference.linear import Linear


class _Prepare:
    x: Floats
    x_stride: Int
    rows: Int
    depth: Int
    eps: Float
    gain: Floats
    """The weight of the RMS norm. Without it, there is no norm."""
    out: Floats
    out_stride: Int
    task_rows: Int


def inverse_rms(x: Pointer, count: Value, eps: Value) -> Value:
    squares = Variable(zeros())
    for part in vectors(count):
        squares.value = multiply_add(x[part], x[part], squares.value)
    return 1.0 / sqrt(squares.value.reduce() / count.to(F32) + eps)


@Kernel
def normalise(a: _Prepare, task: Value) -> None:
    for row in items_of_task(task, a.task_rows, a.rows):
        x, out = a.x + row * a.x_stride, a.out + row * a.out_stride
        factor = inverse_rms(x, a.depth, a.eps)
        for part in vectors(a.depth):
            out[part] = x[part] * factor * a.gain[part]


@Kernel
def normalise_and_quantise(a: _Prepare, task: Value) -> None:
    values = local_array(F32, BLOCK)
    for row in items_of_task(task, a.task_rows, a.rows):
        x, factor = a.x + row * a.x_stride, Variable(1.0)
        with when(a.gain.is_given):
            factor.value = inverse_rms(x, a.depth, a.eps)
        for start in span(a.depth, step=BLOCK):
            with when(start + BLOCK > a.depth):
                for part in vectors(constant(BLOCK)):
                    values[part] = 0.0
            for part in vectors(minimum(a.depth - start, BLOCK)):
                value = Variable((x + start)[part])
                with when(a.gain.is_given):
                    value.value *= (a.gain + start)[part] * factor.value
                values[part] = value.value
            quantise_block(values, a.out + row * a.out_stride + start // BLOCK * BLOCK_WORDS)


class CompiledLinear(Linear):
    """Computes in float32. The weights are stored in 16 bits if that keeps their values."""

    @classmethod
    def build(
        cls,
        weight: Tensor,
        bias: Tensor | None,
        norm: Tensor | None,
        dtype: torch.dtype,
        **options: Any,
    ) -> Self:
        """Keep the norm's weight apart. Folded into the matrix, it would not fit in 16 bits."""
        return cls(weight, bias, norm, **options)

    def __init__(
        self, weight: Tensor, bias: Tensor | None = None, norm: Tensor | None = None, **options: Any
    ) -> None:
        super().__init__(weight.to("meta"), bias, **options)
        self._matrix = Matrix(weight, bias, self._format(weight), self.activation)
        self._gain = None
        if self.rms_eps is not None:
            self._gain = weight.new_ones(weight.shape[1]) if norm is None else norm

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return self._matrix.multiply(self._prepared(x), len(x), residual)

    def _format(self, weight: Tensor) -> Format:
        return exact_format(weight)

    def _prepared(self, x: Tensor) -> Tensor:
        return x if self._gain is None else self._launch(normalise, x, x.shape[1])

    def _launch(self, kernel: Kernel, x: Tensor, words: int) -> Tensor:
        rows, depth = x.shape
        out, task_rows = empty(rows, words), items_per_task(rows, 16 * depth)
        launch(
            kernel,
            math.ceil(rows / task_rows),
            x=x,
            x_stride=x.stride(0),
            rows=rows,
            depth=depth,
            eps=self.rms_eps,
            gain=self._gain,
            out=out,
            out_stride=words,
            task_rows=task_rows,
        )
        return out


class Int8Linear(CompiledLinear):
    """Rounds the weights to 8 bits and the inputs to 16, which changes the output."""

    def _format(self, weight: Tensor) -> Format:
        return INT8

    def _prepared(self, x: Tensor) -> Tensor:
        return self._launch(normalise_and_quantise, x, math.ceil(x.shape[1] / BLOCK) * BLOCK_WORDS)
