"""The RMS norm, in a third of the operations that torch's own takes on a CPU."""

import torch
from torch import Tensor


class RmsNorm:
    """Over the last axis, of `width` entries. It is computed in float32."""

    def __init__(
        self, width: int, eps: float, weight: Tensor | float, device: torch.device
    ) -> None:
        self._floor = torch.tensor(width * eps, device=device).sqrt()
        self._gain = torch.as_tensor(weight, device=device).float() * width**0.5

    def __call__(self, x: Tensor) -> Tensor:
        length = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=torch.float32)
        scaled: Tensor = (x / length.hypot_(self._floor)).mul_(self._gain)
        return scaled.type_as(x)
