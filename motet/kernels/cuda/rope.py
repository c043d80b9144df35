"""Applies the head norm and RoPE inside kernels. Loads are separate, so they can start early."""

import triton
import triton.language as tl


@triton.jit
def read_turns(
    positions: tl.tensor,
    live: tl.tensor,
    rope: tl.tensor,
    gains: tl.tensor,
    D: tl.constexpr,
    BD: tl.constexpr,
) -> tl.tuple:
    """Load the factors of each element and of its RoPE partner, each [len(positions), BD]."""
    d = tl.arange(0, BD)[None, :]
    inside = live[:, None] & (d < D)
    angles = rope + positions[:, None] * D + d % (D // 2)
    cos, sin = tl.load(angles, inside, 0.0), tl.load(angles + D // 2, inside, 0.0)
    if gains is not None:
        gains += tl.zeros(cos.shape, tl.int32)
        cos *= tl.load(gains + d, inside, 0.0).to(tl.float32)
        sin *= tl.load(gains + (d + D // 2) % D, inside, 0.0).to(tl.float32)
    return cos, tl.where(d < D // 2, -sin, sin)


@triton.jit
def read_heads(heads: tl.tensor, live: tl.tensor, D: tl.constexpr, BD: tl.constexpr) -> tl.tuple:
    """Load the elements at the pointers `heads`, and their RoPE partners, each [len(heads), BD]."""
    d = tl.arange(0, BD)[None, :]
    inside = live[:, None] & (d < D)
    own = tl.load(heads[:, None] + d, inside, 0.0)
    return own, tl.load(heads[:, None] + (d + D // 2) % D, inside, 0.0)


@triton.jit
def rotated(heads: tl.tuple, turns: tl.tuple, eps: tl.tensor, D: tl.constexpr) -> tl.tensor:
    own = heads[0].to(tl.float32)
    turned = own * turns[0] + heads[1].to(tl.float32) * turns[1]
    if eps is not None:
        turned *= tl.rsqrt(tl.sum(own * own, 1) / D + eps)[:, None]
    return turned.to(heads[0].dtype)
