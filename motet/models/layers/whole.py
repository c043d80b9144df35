"""Layers for clip encoders, which see a whole signal once, in float32, and keep no state.

Each builder loads the `weight` and `bias` under a name, and returns a function of one tensor.
"""

from collections.abc import Callable
from functools import partial, reduce
from typing import TypeAlias

import torch
import torch.nn.functional as F
from torch import Tensor

from motet.models.checkpoint import Weights

Layer: TypeAlias = Callable[[Tensor], Tensor]


def affine(w: Weights, name: str, *shape: int) -> tuple[Tensor, Tensor]:
    """Load a weight of this shape, and the bias for its first axis."""
    return w.take(f"{name}.weight", *shape), w.take(f"{name}.bias", shape[0])


def dense(w: Weights, name: str, out: int, width: int, *, bias: bool = True) -> Layer:
    """Build a linear layer whose input is [steps, width]."""
    return partial(
        F.linear,
        weight=w.take(f"{name}.weight", out, width),
        bias=w.take(f"{name}.bias", out) if bias else None,
    )


def layer_norm(w: Weights, name: str, width: int, eps: float = 1e-5) -> Layer:
    """Build a layer norm whose input is [steps, width]."""
    weight, bias = affine(w, name, width)
    return partial(F.layer_norm, normalized_shape=(width,), weight=weight, bias=bias, eps=eps)


def conv(
    w: Weights, name: str, out: int, width: int, taps: int, *, bias: bool = True, **options: int
) -> Layer:
    """Build a convolution whose input is [width, steps]. `options` are passed to `conv1d`."""
    return partial(
        F.conv1d,
        weight=w.take(f"{name}.weight", out, width, taps),
        bias=w.take(f"{name}.bias", out) if bias else None,
        **options,
    )


def chain(*layers: Layer) -> Layer:
    return lambda x: reduce(lambda y, layer: layer(y), layers, x)


def residual(*layers: Layer) -> Layer:
    branch = chain(*layers)
    return lambda x: x + branch(x)


def within(x: Tensor, length: Tensor) -> Tensor:
    """Mark the first `length` steps of [width, steps], which are the clip's, in a mask [steps]."""
    return torch.arange(x.shape[-1], device=x.device) < length


def attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor | None = None) -> Tensor:
    """Attend with inputs of [steps, heads, head_dim], and return [steps, heads * head_dim]."""
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    grouped = q.shape[1] != k.shape[1]
    mixed = F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=grouped)
    return mixed[0].transpose(0, 1).flatten(1)


def nearest(codebook: Tensor) -> Layer:
    """Build a search that finds the index of the closest entry for each row of [steps, width].

    |x - c|² is |x|² - 2 x·c + |c|², and the first term is the same for every c.
    """
    squares = codebook.square().sum(1)
    return lambda x: torch.addmm(squares, x, codebook.T, alpha=-2).argmin(1)
