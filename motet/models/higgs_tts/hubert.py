"""HuBERT gives the codec's encoder its semantic features. The clip is resampled to 16 kHz first."""

from collections.abc import Callable
from typing import TypeVar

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
    within,
)

HEADS = 12
TAPS_AND_STRIDES = ((10, 5), (3, 2), (3, 2), (3, 2), (3, 2), (2, 2), (2, 2))
EDGE = 160
"""The zeros that are put on each side of a clip, at 16 kHz."""

Count = TypeVar("Count", int, Tensor)


def length_at_16k(length: Count) -> Count:
    return (2 * length + 2) // 3


def count_steps(length: Count, layers: int = len(TAPS_AND_STRIDES)) -> Count:
    """Count the steps that the first convolutions make of `length` samples at 16 kHz."""
    length = length + 2 * EDGE
    for taps, stride in TAPS_AND_STRIDES[:layers]:
        length = (length - taps) // stride + 1
    return length


def resampling_filter() -> Tensor:
    """Build torchaudio's default filter from 24 kHz to 16 kHz, as [phases, 1, taps].

    Any other filter gives other codes. It is a sinc with 6 zero crossings under a Hann window, and
    makes two samples out of every three.
    """
    cutoff = 0.99 * 2 / 3
    offsets = torch.arange(-10, 13).double() - torch.tensor([[0], [1.5]])
    u = (cutoff * offsets).clamp(-6, 6)
    return (cutoff * u.sinc() * (u * torch.pi / 12).cos().square())[:, None].float()


def _features(w: Weights, channels: int) -> Callable[[Tensor, Tensor], Tensor]:
    """Build the feature extractor. Its convolutions have no padding, so only its norm is masked."""
    first, *later = (
        conv(w, f"{i}.conv", channels, channels if i else 1, taps, bias=False, stride=stride)
        for i, (taps, stride) in enumerate(TAPS_AND_STRIDES)
    )
    scale, bias = affine(w, "0.layer_norm", channels)
    rest = chain(F.gelu, *(chain(layer, F.gelu) for layer in later))

    def features(samples: Tensor, length: Tensor) -> Tensor:
        x, steps = first(F.pad(samples, (EDGE, EDGE))[None]), count_steps(length, layers=1)
        weights = within(x, steps) / steps  # each channel is normalized over the clip's time
        x = x - (x @ weights)[:, None]
        gain = scale * (x.square() @ weights + 1e-5).rsqrt()
        return rest(torch.addcmul(bias[:, None], x, gain[:, None]))

    return features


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


def _layer(w: Weights, width: int) -> Callable[[Tensor, Tensor], Tensor]:
    mlp = w.shape("feed_forward.intermediate_dense.weight")[0]
    qkv = [dense(w, f"attention.{name}_proj", width, width) for name in "qkv"]
    out = dense(w, "attention.out_proj", width, width)
    after_attention = chain(
        layer_norm(w, "layer_norm", width),
        residual(
            dense(w, "feed_forward.intermediate_dense", mlp, width),
            F.gelu,
            dense(w, "feed_forward.output_dense", width, mlp),
        ),
        layer_norm(w, "final_layer_norm", width),
    )

    def layer(x: Tensor, visible: Tensor) -> Tensor:
        q, k, v = (project(x).view(len(x), HEADS, -1) for project in qkv)
        return after_attention(x + out(attend(q, k, v, visible)))

    return layer


class Hubert:
    def __init__(self, w: Weights) -> None:
        self.width, channels = w.shape("feature_projection.projection.weight")
        w.skip("masked_spec_embed", self.width)
        self.features = _features(w.under("feature_extractor.conv_layers"), channels)
        self.filter = resampling_filter().to(w.device)
        self.project = chain(
            layer_norm(w, "feature_projection.layer_norm", channels),
            dense(w, "feature_projection.projection", self.width, channels),
        )
        self.embed = chain(
            _positions(w.under("encoder.pos_conv_embed.conv"), self.width),
            layer_norm(w, "encoder.layer_norm", self.width),
        )
        w = w.under("encoder.layers")
        stored = {
            n.removeprefix(w.prefix).split(".")[0] for n in w.shapes if n.startswith(w.prefix)
        }
        self.layers = [_layer(w.under(str(i)), self.width) for i in range(max(len(stored), 1))]

    def to_16k(self, samples: Tensor) -> Tensor:
        phases = F.conv1d(F.pad(samples[None], (10, 13)), self.filter, stride=3)
        return phases.T.flatten()[: length_at_16k(len(samples))]

    def __call__(self, samples: Tensor, length: Tensor) -> Tensor:
        """Turn 24 kHz samples into the mean of all hidden states, as [codec frames, width]."""
        samples, length = self.to_16k(samples), length_at_16k(length)
        x = self.features(samples * within(samples, length), length)
        inside = within(x, count_steps(length))
        states = [self.embed(self.project(x.T) * inside[:, None])]
        for layer in self.layers:
            states.append(layer(states[-1], inside[None]))
        return torch.stack(states).mean(0)[::2]
