"""The encoding half of Qwen's codec, which is Mimi's: convolutions, a transformer, quantisers."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from motet.kernels.reference.attention import rope_table
from motet.models.checkpoint import Weights
from motet.models.layers.whole import (
    Layer,
    attend,
    chain,
    conv,
    dense,
    layer_norm,
    nearest,
    residual,
    within,
)

DEFAULTS = {  # Mimi's own, for the keys that a config may leave out
    "upsampling_ratios": (8, 6, 5, 4),
    "kernel_size": 7,
    "last_kernel_size": 3,
    "residual_kernel_size": 3,
    "num_residual_layers": 1,
    "dilation_growth_rate": 2,
    "compress": 2,
    "norm_eps": 1e-5,
    "rope_theta": 1e4,
    "sliding_window": 250,
    "num_semantic_quantizers": 1,
}


def _causal(
    w: Weights,
    name: str,
    *shape: int,
    stride: int = 1,
    dilation: int = 1,
    bias: bool = True,
    mode: str = "constant",
) -> Layer:
    """Build a causal convolution that pads its own input to whole strides.

    Padding the clip only once, before the first layer, would give other codes.
    """
    out, width, taps = shape
    layer = conv(w, f"{name}.conv", out, width, taps, bias=bias, stride=stride, dilation=dilation)
    left = (taps - 1) * dilation + 1 - stride
    return lambda x: layer(F.pad(x, (left, -x.shape[1] % stride), mode))


def _convolutions(c: Mapping[str, Any], w: Weights) -> list[tuple[Layer, int]]:
    """List the layers, each with its stride. A layer's name is its place in the list."""
    width, strides = c["num_filters"], {}
    layers = [_causal(w, "0", width, 1, c["kernel_size"])]
    for ratio in reversed(c["upsampling_ratios"]):
        for depth in range(c["num_residual_layers"]):
            block, inner = w.under(f"{len(layers)}.block"), width // c["compress"]
            dilation = c["dilation_growth_rate"] ** depth
            first = _causal(block, "1", inner, width, c["residual_kernel_size"], dilation=dilation)
            layers.append(residual(F.elu, first, F.elu, _causal(block, "3", width, inner, 1)))
        layers.append(F.elu)
        strides[len(layers)] = ratio
        layers.append(_causal(w, str(len(layers)), 2 * width, width, 2 * ratio, stride=ratio))
        width *= 2
    layers.append(F.elu)
    layers.append(_causal(w, str(len(layers)), c["hidden_size"], width, c["last_kernel_size"]))
    return [(layer, strides.get(place, 1)) for place, layer in enumerate(layers)]


class _TransformerLayer:
    def __init__(self, c: Mapping[str, Any], w: Weights) -> None:
        hidden, mlp, head_dim = c["hidden_size"], c["intermediate_size"], c["head_dim"]
        q, kv = c["num_attention_heads"] * head_dim, c["num_key_value_heads"] * head_dim
        self.norm = layer_norm(w, "input_layernorm", hidden, c["norm_eps"])
        self.heads = [q // head_dim, kv // head_dim]
        self.qkv = torch.cat(
            [
                w.take(f"self_attn.{name}_proj.weight", size, hidden)
                for name, size in (("q", q), ("k", kv), ("v", kv))
            ]
        )
        self.out = dense(w, "self_attn.o_proj", hidden, q, bias=False)
        self.out_scale = w.take("self_attn_layer_scale.scale", hidden)
        self.mlp = chain(
            layer_norm(w, "post_attention_layernorm", hidden, c["norm_eps"]),
            dense(w, "mlp.fc1", mlp, hidden, bias=False),
            F.gelu,
            dense(w, "mlp.fc2", hidden, mlp, bias=False),
        )
        self.mlp_scale = w.take("mlp_layer_scale.scale", hidden)

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, mask: Tensor) -> Tensor:
        """Apply the layer. Queries and keys are rotated together, which saves kernel launches."""
        head_dim, (heads, kv_heads) = cos.shape[2], self.heads
        qkv = F.linear(self.norm(x), self.qkv).view(len(x), -1, head_dim)
        qk, v = qkv.split_with_sizes([heads + kv_heads, kv_heads], dim=1)
        qk = (qk * cos).addcmul_(qk.roll(head_dim // 2, 2), sin)
        q, k = qk.split_with_sizes([heads, kv_heads], dim=1)
        x = x.addcmul(self.out(attend(q, k, v, mask)), self.out_scale)
        return x.addcmul(self.mlp(x), self.mlp_scale)


class _Quantiser:
    """A residual quantiser: each of the first `used` codebooks encodes what earlier ones left."""

    def __init__(self, c: Mapping[str, Any], w: Weights, count: int, used: int) -> None:
        size, width = c["codebook_size"], c["vector_quantization_hidden_dimension"]
        self.project = conv(w, "input_proj", width, c["hidden_size"], 1, bias=False)
        w.skip("output_proj.weight", c["hidden_size"], width, 1)
        self.codebooks = []
        for index in range(count):
            book = w.under(f"layers.{index}.codebook")
            book.skip("initialized", 1)
            sums, usage = book.take("embed_sum", size, width), book.take("cluster_usage", size)
            if index < used:
                entries = sums / usage.clamp(min=1e-5)[:, None]
                self.codebooks.append((entries, nearest(entries)))

    def __call__(self, x: Tensor) -> list[Tensor]:
        left, codes = self.project(x).T, []
        for entries, search in self.codebooks:
            codes.append(search(left))
            left = left - entries[codes[-1]]
        return codes


class MimiEncoder:
    """Takes the config and the weights of the whole codec, and uses every `encoder.` tensor."""

    def __init__(self, codec_config: Mapping[str, Any], codec_weights: Weights) -> None:
        given, w = codec_config["encoder_config"], codec_weights.under("encoder")
        c: dict[str, Any] = {**DEFAULTS, **given, **(given.get("rope_parameters") or {})}
        hidden = c["hidden_size"]
        c["head_dim"] = c.get("head_dim") or hidden // c["num_attention_heads"]
        self.head_dim, self.theta, self.window = c["head_dim"], c["rope_theta"], c["sliding_window"]
        self.convolutions = _convolutions(c, w.under("encoder.layers"))
        self.layers = [
            _TransformerLayer(c, w.under(f"encoder_transformer.layers.{i}"))
            for i in range(c["num_hidden_layers"])
        ]
        self.halve = _causal(
            w, "downsample", hidden, hidden, 4, stride=2, bias=False, mode="replicate"
        )
        semantic, used = c["num_semantic_quantizers"], codec_config["encoder_valid_num_quantizers"]
        self.quantisers = [
            _Quantiser(c, w.under(f"quantizer.{kind}_residual_vector_quantizer"), *counts)
            for kind, counts in (
                ("semantic", (semantic, used)),
                ("acoustic", (c["num_quantizers"] - semantic, used - semantic)),
            )
        ]

    def __call__(self, samples: Tensor, length: Tensor) -> Tensor:
        """Turn [samples] into [frames, codebooks]. The clip's last frame may be incomplete.

        Every layer is causal, so what follows the clip matters only in its last, partial stride.
        """
        x = samples[None]
        for convolve, stride in self.convolutions:
            if stride > 1:
                x, length = x * within(x, length), (length + stride - 1) // stride
            x = convolve(x)
        x = x.T.contiguous()
        cos, sin = rope_table(len(x), self.head_dim, self.theta, x.device)[:, None].chunk(2, dim=2)
        cos, sin = torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2)
        visible = x.new_ones(len(x), len(x), dtype=torch.bool).tril().triu(1 - self.window)
        mask = x.new_zeros(visible.shape).masked_fill_(~visible, -torch.inf)
        for layer in self.layers:
            x = layer(x, cos, sin, mask)
        steps = torch.arange(len(x), device=x.device)
        x = self.halve(x[steps.minimum(length - 1)].T)  # this layer pads with the clip's last step
        return torch.stack([codes for quantiser in self.quantisers for codes in quantiser(x)], 1)
