"""Where and how a model's layers are built."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from motet.kernels.reference.linear import Activation, Linear
from motet.kernels.reference.norm import Norm
from motet.kernels.suite import Kernels
from motet.models.checkpoint import Weights

HOST = torch.device("cpu")


@dataclass(frozen=True)
class Placement:
    device: torch.device = HOST
    dtype: torch.dtype = torch.float32
    kernels: Kernels = field(default_factory=Kernels)
    offload: bool = False
    """Keep the parts that are large and seldom read in the host's memory: the text embedding
    table and the clip encoder."""

    @property
    def offload_device(self) -> torch.device:
        """The device for those parts."""
        return HOST if self.offload else self.device

    def embedding(self, text: Tensor, audio: Sequence[Tensor] = ()) -> Callable[[Tensor], Tensor]:
        """Look a row's first id up in `text`, which is on `offload_device`, and add its codes'."""
        if not (self.offload and audio):
            return self.kernels.embedding([text, *audio], self.device)
        words, codes = self.kernels.embedding([text], self.device), self.kernels.embedding(audio)
        return lambda ids: words(ids[:, :1]) + codes(ids[:, 1:])

    def layer_norm(self, weights: Weights, width: int, eps: float) -> Norm:
        weight, bias = (weights.take(name, width, dtype=self.dtype) for name in ("weight", "bias"))
        return self.kernels.norm(weight, bias, eps)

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
        return self.kernels.linear.build(
            weight,
            bias,
            norm,
            self.dtype,
            rms_eps=rms_eps,
            activation=activation,
            fp32_out=fp32_out,
        )
