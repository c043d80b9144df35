"""HuBERT, which gives the codec's encoder what is said in a clip, and the way to its 16 kHz."""

from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from motet.models.checkpoint import Weights
from motet.models.layers.whole import (
    Layer,
    affine,
    attend,
    chain,
    conv,
    dense,
    layer_norm,
    residual,
)

HEADS = 12
TAPS_AND_STRIDES = ((10, 5), (3, 2), (3, 2), (3, 2), (3, 2), (2, 2), (2, 2))


def to_16k(samples: Tensor) -> Tensor:
    """From 24 kHz, by torchaudio's default filter: with any other the codes come out differently.

    It is a sinc with 6 zero crossings under a Hann window. Three samples in give two out.
    """
    cutoff = 0.99 * 2 / 3
    offsets = torch.arange(-10, 13).double() - torch.tensor([[0], [1.5]])  # [phases, taps]
    u = (cutoff * offsets).clamp(-6, 6)
    kernels = cutoff * u.sinc() * (u * torch.pi / 12).cos().square()
    phases = F.conv1d(F.pad(samples[None], (10, 13)), kernels[:, None].to(samples), stride=3)
    return phases.T.flatten()[: (2 * len(samples) + 2) // 3]


def _features(w: Weights, channels: int) -> Layer:
    layers: list[Layer] = []
    for i, (taps, stride) in enumerate(TAPS_AND_STRIDES):
        before = channels if i else 1
        layers.append(conv(w, f"{i}.conv", channels, before, taps, bias=False, stride=stride))
        if i == 0:
            weight, bias = affine(w, "0.layer_norm", channels)  # each channel over all time
            layers.append(partial(F.instance_norm, weight=weight, bias=bias))
        layers.append(F.gelu)
    return chain(*layers)


def _positions(w: Weights, width: int) -> Layer:
    *_, grouped, taps = w.shape("parametrizations.weight.original1")
    direction = w.take("parametrizations.weight.original1", width, grouped, taps)
    size = w.take("parametrizations.weight.original0", 1, 1, taps)
    weight = direction * (size / direction.square().sum((0, 1)).sqrt())
    bias = w.take("bias", width)

    def positions(x: Tensor) -> Tensor:
        y = F.conv1d(x.T, weight, bias, padding=taps // 2, groups=width // grouped)
        return y.T[: len(x)]

    return residual(positions, F.gelu)


def _layer(w: Weights, width: int) -> Layer:
    mlp = w.shape("feed_forward.intermediate_dense.weight")[0]
    qkv = [dense(w, f"attention.{name}_proj", width, width) for name in "qkv"]
    return chain(
        residual(
            lambda x: attend(*(layer(x).view(len(x), HEADS, -1) for layer in qkv)),
            dense(w, "attention.out_proj", width, width),
        ),
        layer_norm(w, "layer_norm", width),
        residual(
            dense(w, "feed_forward.intermediate_dense", mlp, width),
            F.gelu,
            dense(w, "feed_forward.output_dense", width, mlp),
        ),
        layer_norm(w, "final_layer_norm", width),
    )


class Hubert:
    def __init__(self, w: Weights) -> None:
        self.width, channels = w.shape("feature_projection.projection.weight")
        w.skip("masked_spec_embed", self.width)
        self.features = _features(w.under("feature_extractor.conv_layers"), channels)
        self.embed = chain(
            layer_norm(w, "feature_projection.layer_norm", channels),
            dense(w, "feature_projection.projection", self.width, channels),
            _positions(w.under("encoder.pos_conv_embed.conv"), self.width),
            layer_norm(w, "encoder.layer_norm", self.width),
        )
        w = w.under("encoder.layers")
        stored = {
            n.removeprefix(w.prefix).split(".")[0] for n in w.shapes if n.startswith(w.prefix)
        }
        self.layers = [_layer(w.under(str(i)), self.width) for i in range(max(len(stored), 1))]

    def __call__(self, samples: Tensor) -> Tensor:
        """At 16 kHz, to [frames, width]: the mean of all hidden states, at the codec's rate."""
        states = [self.embed(self.features(F.pad(samples, (160, 160))[None, None])[0].T)]
        for layer in self.layers:
            states.append(layer(states[-1]))
        return torch.stack(states).mean(0)[::2]
