"""Where and how a model's layers are built."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from motet.kernels.linear import Activation, Linear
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
        rms_eps: float | None = None,
        activation: Activation | None = None,
        wide: bool = False,
    ) -> Linear:
        return self.kernels.linear(
            weight.to(self.dtype).contiguous(),
            None if bias is None else bias.to(self.dtype),
            rms_eps=rms_eps,
            activation=activation,
            wide=wide,
        )
