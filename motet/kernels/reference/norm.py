"""The norms that no matmul takes in."""

import torch
import torch.nn.functional as F
from torch import Tensor


class Norm:
    """A layer norm if it has a bias, and an RMS norm if it has none."""

    def __init__(self, weight: Tensor, bias: Tensor | None, eps: float) -> None:
        self.weight = weight
        self.bias = bias
        self.eps = eps

    def __call__(self, x: Tensor) -> Tensor:
        """`x` is [rows, width], with strided rows."""
        if self.bias is None:
            return F.rms_norm(x, self.weight.shape, self.weight, self.eps)
        return F.layer_norm(x, self.weight.shape, self.weight, self.bias, self.eps)


class RmsNorm:
    """The RMS norm over the last axis, of `width` entries. It is computed in float32.

    On a CPU it takes a third of the operations that torch's own does.
    """

    def __init__(
        self, width: int, eps: float, weight: Tensor | float, device: torch.device
    ) -> None:
        self._floor = torch.tensor(width * eps, device=device).sqrt()
        self._gain = torch.as_tensor(weight, device=device).float() * width**0.5

    def __call__(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scaled: Tensor = (x / length.hypot_(self._floor)).mul_(self._gain)
        return scaled.type_as(x)
