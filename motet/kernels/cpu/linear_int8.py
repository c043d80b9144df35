"""`Linear` for CPUs with weights in 8 bits, a quarter of float32's bytes. It changes the output."""

import warnings
from typing import Any

import torch
from torch import Tensor

from motet.kernels.cpu.linear_packed import PackedLinear
from motet.kernels.reference.linear import Linear

DIGIT = 63
"""The largest input of an integer matmul: with an eighth bit, AVX2's sums would overflow."""


class Int8Linear(Linear):
    """A scale for each row of the weights. The inputs lose next to nothing."""

    def __init__(self, weight: Tensor, bias: Tensor | None = None, **options: Any) -> None:
        scale = weight.float().abs().amax(1).clamp(min=1e-12) / 127
        super().__init__((weight / scale[:, None]).round().to(torch.int8), bias, **options)
        self._scale, self._packed = scale, None
        if PackedLinear.available():
            with warnings.catch_warnings(action="ignore"):  # quantised tensors are deprecated
                zeros = torch.zeros(len(scale), dtype=torch.long)
                whole = torch.quantize_per_channel(weight.float(), scale, zeros, 0, torch.qint8)
            self._packed = torch.ops.quantized.linear_prepack(whole, None)
            self.weight = self.weight.to("meta")

    def multiply(self, x: Tensor) -> Tensor:
        if self._packed is None:
            y = torch._weight_int8pack_mm(x.float().contiguous(), self.weight, self._scale)
        else:
            y = self._by_digits(x.float())
        return (y if self.bias is None else y + self.bias).to(x.dtype)

    def _by_digits(self, x: Tensor) -> Tensor:
        """x86 multiplies integers by integers. A row has values far above the rest, which one
        digit of 7 bits could not hold, so each row is written in two, on a scale of its own.
        """
        unit = x.abs().amax(1, keepdim=True).clamp_(min=1e-20).div_(DIGIT)
        x = x / unit
        whole = x.round()
        digits = torch.cat([whole, (x - whole).mul_(2 * DIGIT)])  # the matmul rounds the second
        multiply = torch.ops.quantized.linear_with_input_q_dq_qweight_dq_output_fp32
        high, low = multiply(digits, 1.0, DIGIT + 1, self._packed).chunk(2)
        return torch.add(high, low, alpha=1 / (2 * DIGIT)).mul_(unit)
