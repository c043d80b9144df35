"""A matmul, with the norm before it and the activation and residual after it."""

from typing import Any, Literal, NamedTuple, TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

Activation: TypeAlias = Literal["silu", "gelu", "swiglu"]


class Hidden(NamedTuple):
    """A decoder's hidden state. Its values must not be changed in place."""

    values: Tensor  # [rows, width]
    squares: Tensor | None = None
    """[rows, parts] float32, which add up to each row's sum of squares. A kernel that has worked
    them out passes them on, so that the next RMS norm need not read the values twice."""


class Linear:
    """`residual + activation(rms(x) @ weight.T + bias)`, each part optional.

    The norm has no weight of its own: `build` folds that into `weight`. For `swiglu`, `weight` is
    the gate's rows and then the up projection's. `fp32_out` gives the result in float32.
    """

    following: "Linear | None" = None
    """The one that runs next. A kernel may fetch its weights ahead."""

    @classmethod
    def build(
        cls,
        weight: Tensor,
        bias: Tensor | None,
        norm: Tensor | None,
        dtype: torch.dtype,
        **options: Any,
    ) -> "Linear":
        """Build the layer from float32 weights, of which `norm` is that of its RMS norm."""
        folded = weight if norm is None else weight * norm
        return cls(
            folded.to(dtype).contiguous(), None if bias is None else bias.to(dtype), **options
        )

    def __init__(
        self,
        weight: Tensor,  # [out, in]
        bias: Tensor | None = None,
        *,
        rms_eps: float | None = None,
        activation: Activation | None = None,
        fp32_out: bool = False,
    ) -> None:
        self.weight = weight
        self.bias = bias
        self.rms_eps = rms_eps
        self.activation = activation
        self.fp32_out = fp32_out

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """`x` is [rows, in], and may be a slice of rows."""
        if self.rms_eps is not None:
            x = F.rms_norm(x, x.shape[1:], eps=self.rms_eps)
        y = F.linear(x, self.weight, self.bias)
        match self.activation:
            case "silu":
                y = F.silu(y)
            case "gelu":
                y = F.gelu(y)
            case "swiglu":
                gate, up = y.chunk(2, dim=1)
                y = F.silu(gate) * up
        if residual is not None:
            y = y + residual
        return y.float() if self.fp32_out else y

    def read(self, hidden: Hidden) -> Tensor:
        """Apply the layer to a hidden state."""
        return self(hidden.values)

    def add_to(self, hidden: Hidden, x: Tensor) -> Hidden:
        """Apply the layer to `x`, and add the result to a hidden state."""
        return Hidden(self(x, hidden.values))
