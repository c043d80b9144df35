"""A causal transformer with a window. MOSS's codec is built from several of them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from motet.kernels.rows import Rows
from motet.models.checkpoint import Weights
from motet.models.moss_tts.config import TransformerConfig
from motet.models.placement import Placement


class Layer:
    """Layer scales are folded into the matrices before them."""

    def __init__(
        self, c: TransformerConfig, w: Weights, rope: Tensor, placement: Placement
    ) -> None:
        qk, v = w.take("self_attn.in_projs.0.weight", 3 * c.width, c.width).split(2 * c.width)
        # The checkpoint's RoPE pairs neighbouring channels, and motet's pairs a head's two halves.
        # Reordering queries and keys alike changes no dot product.
        qk = qk.view(2 * c.heads, -1, 2, c.width).transpose(1, 2).flatten(0, 2)
        out = w.take("self_attn.out_projs.0.weight", c.width, c.width)
        down = w.take("linear2.weight", c.width, c.mlp)

        self.first_norm = placement.layer_norm(w.under("norm1"), c.width, eps=1e-5)
        self.qkv = placement.linear(torch.cat([qk, v]))
        self.attend = placement.kernels.attention(
            c.heads, c.heads, rope, window=c.window, rate=c.rate
        )
        self.out = placement.linear(out * w.take("layer_scale_1.scale", c.width)[:, None])
        self.second_norm = placement.layer_norm(w.under("norm2"), c.width, eps=1e-5)
        self.up = placement.linear(w.take("linear1.weight", c.mlp, c.width), activation="gelu")
        self.down = placement.linear(down * w.take("layer_scale_2.scale", c.width)[:, None])

    def __call__(self, x: Tensor, rows: Rows, cache: Tensor) -> Tensor:
        x = self.out(self.attend(self.qkv(self.first_norm(x)), cache, rows), residual=x)
        return self.down(self.up(self.second_norm(x)), residual=x)


class Transformer:
    """Layers between two projections. A projection that would not change the width is left out.

    With `fp32_out`, the last projection gives float32.
    """

    def __init__(
        self,
        c: TransformerConfig,
        w: Weights,
        rope: Tensor,
        placement: Placement,
        fp32_out: bool = False,
    ) -> None:
        self.config = c
        self.enter = self.leave = None
        if c.inputs != c.width:
            self.enter = placement.linear(w.take("input_proj.weight", c.width, c.inputs))
        self.layers = [
            Layer(c, w.under(f"transformer.layers.{i}"), rope, placement) for i in range(c.layers)
        ]
        if c.outputs != c.width:
            self.leave = placement.linear(
                w.take("output_proj.weight", c.outputs, c.width), fp32_out=fp32_out
            )

    def __call__(self, x: Tensor, rows: Rows, caches: Sequence[Tensor]) -> Tensor:
        """Turn [entries * rate, inputs] into [entries * rate, outputs]."""
        x = self.enter(x) if self.enter else x
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, rows, cache)
        return self.leave(x) if self.leave else x
