"""The Qwen3 decoder: every family's backbone, Qwen's code predictor and its codec's transformer."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor

from motet.kernels.reference.attention import HeadNorm, rope_table
from motet.kernels.reference.linear import Hidden
from motet.kernels.rows import Rows
from motet.models.checkpoint import Weights
from motet.models.placement import Placement


@dataclass(frozen=True)
class DecoderConfig:
    hidden: int
    mlp: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    eps: float
    theta: float
    positions: int
    window: int | None = None
    head_norms: bool = True
    layer_scales: bool = False

    @classmethod
    def read(cls, config: Mapping[str, Any], positions: int) -> Self:
        theta = (config.get("rope_parameters") or {}).get("rope_theta") or config.get("rope_theta")
        heads = config["num_attention_heads"]
        return cls(
            hidden=config["hidden_size"],
            mlp=config["intermediate_size"],
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config["num_key_value_heads"],
            head_dim=config.get("head_dim") or config["hidden_size"] // heads,
            eps=config["rms_norm_eps"],
            theta=theta or 1e6,
            positions=positions,
        )

    def page_shape(self, positions: int) -> tuple[int, ...]:
        """One layer's keys and values for so many positions."""
        return 2, positions, self.kv_heads, self.head_dim


class Layer:
    """One decoder layer, in five kernels. Unfused, it computes

        q, k, v = qkv_proj(rms_norm(x) * input_layernorm)
        x = x + attention_scale * o_proj(attention(rope(q_norm(q)), rope(k_norm(k)), v))
        h = rms_norm(x) * post_attention_layernorm
        x = x + mlp_scale * down_proj(silu(gate_proj(h)) * up_proj(h))

    The scales are folded into the matrices as these are read. `Linear.build` places the norms.
    """

    def __init__(self, c: DecoderConfig, w: Weights, rope: Tensor, placement: Placement) -> None:
        q, kv = c.heads * c.head_dim, c.kv_heads * c.head_dim
        sizes = {"q": q, "k": kv, "v": kv}
        qkv = [w.take(f"self_attn.{n}_proj.weight", size, c.hidden) for n, size in sizes.items()]
        out = w.take("self_attn.o_proj.weight", c.hidden, q)
        gate_up = [w.take(f"mlp.{n}_proj.weight", c.mlp, c.hidden) for n in ("gate", "up")]
        down = w.take("mlp.down_proj.weight", c.hidden, c.mlp)
        if c.layer_scales:
            out = out * w.take("self_attn_layer_scale.scale", c.hidden)[:, None]
            down = down * w.take("mlp_layer_scale.scale", c.hidden)[:, None]
        norm = None
        if c.head_norms:
            query, key = (w.take(f"self_attn.{n}_norm.weight", c.head_dim) for n in "qk")
            norm = HeadNorm(query, key, c.eps)

        first = w.take("input_layernorm.weight", c.hidden)
        second = w.take("post_attention_layernorm.weight", c.hidden)
        self.qkv = placement.linear(torch.cat(qkv), norm=first, rms_eps=c.eps)
        self.attend = placement.kernels.attention(
            c.heads, c.kv_heads, rope, norm=norm, window=c.window
        )
        self.out = placement.linear(out)
        self.gate_up = placement.linear(
            torch.cat(gate_up), norm=second, rms_eps=c.eps, activation="swiglu"
        )
        self.down = placement.linear(down)

    def __call__(self, x: Hidden, rows: Rows, cache: Tensor, qkv: Tensor | None = None) -> Hidden:
        mixed = self.attend(self.qkv.read(x) if qkv is None else qkv, cache, rows)
        x = self.out.add_to(x, mixed)
        return self.down.add_to(x, self.gate_up.read(x))


class Decoder:
    """The layers under `layers.{i}`. The final norm is apart, since few rows need it."""

    def __init__(self, config: DecoderConfig, weights: Weights, placement: Placement) -> None:
        self.config = config
        self.rope = rope_table(config.positions, config.head_dim, config.theta, placement.device)
        self.layers = [
            Layer(config, weights.under(f"layers.{i}"), self.rope, placement)
            for i in range(config.layers)
        ]
        chain = [part for n in self.layers for part in (n.qkv, n.out, n.gate_up, n.down)]
        for linear, following in pairwise(chain):
            linear.following = following
        gains = weights.take("norm.weight", config.hidden, dtype=placement.dtype)
        self.norm = placement.kernels.norm(gains, None, config.eps)
        self._replay = placement.kernels.replay()

    def __call__(
        self, x: Tensor, rows: Rows, cache: Sequence[Tensor], qkv: Tensor | None = None
    ) -> Hidden:
        """`qkv` is the first layer's projection of `x`, if the caller has it."""
        return self._replay(self._run_layers, x, rows, cache, qkv)

    def _run_layers(
        self, x: Tensor, rows: Rows, cache: Sequence[Tensor], qkv: Tensor | None
    ) -> Hidden:
        hidden = Hidden(x)
        for layer, pages in zip(self.layers, cache, strict=True):
            hidden, qkv = layer(hidden, rows, pages, qkv), None
        return hidden
