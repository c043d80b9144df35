"""Where and how a model's layers are built."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from motet.kernels.cpu.linear_packed import PackedLinear
from motet.kernels.reference.linear import Activation, Linear
from motet.kernels.suite import Kernels


@dataclass(frozen=True)
class Placement:
    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    dtype: torch.dtype = torch.float32
    kernels: Kernels = field(default_factory=Kernels)

    def linear(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        norm: Tensor | None = None,
        rms_eps: float | None = None,
        activation: Activation | None = None,
        fp32_out: bool = False,
    ) -> Linear:
        """`norm` is the weight of the RMS norm that `rms_eps` asks for."""
        if self.kernels.packs and self.dtype == torch.float32 and PackedLinear.holds(weight):
            return PackedLinear(weight, bias, norm, rms_eps=rms_eps, activation=activation)
        if norm is not None:
            weight = weight * norm
        return self.kernels.linear(
            weight.to(self.dtype).contiguous(),
            None if bias is None else bias.to(self.dtype),
            rms_eps=rms_eps,
            activation=activation,
            fp32_out=fp32_out,
        )
