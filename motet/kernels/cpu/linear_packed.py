"""`Linear` for x86 CPUs: weights stored in 16 bits, arithmetic in float32.

A step on a CPU is bound by reading its weights. Checkpoints come in bfloat16, whose values float16
holds exactly, so half of float32's bytes can be left unread at no loss.
"""

from typing import Any

import torch
from torch import Tensor

from motet.kernels.reference.linear import Linear
from motet.kernels.reference.norm import RmsNorm


class PackedLinear(Linear):
    """The norm's weight stays apart, since folding it in would need more than 16 bits."""

    def __init__(
        self, weight: Tensor, bias: Tensor | None, norm: Tensor | None, **options: Any
    ) -> None:
        super().__init__(weight.to("meta"), bias, **options)
        gain = 1.0 if norm is None else norm
        self._norm = RmsNorm(weight.shape[1], self.rms_eps or 0, gain, weight.device)
        self._packed = torch.ops.quantized.linear_prepack_fp16(weight.contiguous(), bias)

    @staticmethod
    def available() -> bool:
        return torch.backends.quantized.engine in ("x86", "fbgemm")

    @staticmethod
    def holds(weight: Tensor) -> bool:
        """Whether packing loses less than float32's own rounding does."""
        return bool((weight.half() - weight).norm() <= 2**-24 * weight.norm())

    def normalise(self, x: Tensor) -> Tensor:
        return self._norm(x)

    def multiply(self, x: Tensor) -> Tensor:
        product: Tensor = torch.ops.quantized.linear_dynamic_fp16(x, self._packed)
        return product
