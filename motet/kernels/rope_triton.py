"""The head norm and RoPE, for use inside kernels. Reading is apart, so that it can come early."""

import triton
import triton.language as tl


@triton.jit
def read_heads(
    heads: tl.tensor,
    positions: tl.tensor,
    live: tl.tensor,
    rope: tl.tensor,
    gains: tl.tensor,
    D: tl.constexpr,
    BD: tl.constexpr,
) -> tl.tuple:
    """All that `rotated` needs for the heads at the pointers `heads`, each [len(heads), BD]."""
    d = tl.arange(0, BD)[None, :]
    partner, angle = (d + D // 2) % D, d % (D // 2)
    inside = live[:, None] & (d < D)
    own, other = (
        tl.load(heads[:, None] + d, inside, 0.0),
        tl.load(heads[:, None] + partner, inside, 0.0),
    )
    angles = rope + positions[:, None] * D + angle
    parts: tl.tuple = (
        own,
        other,
        tl.load(angles, inside, 0.0),
        tl.load(angles + D // 2, inside, 0.0),
    )
    if gains is not None:
        gains += tl.zeros(own.shape, tl.int32)
        parts += (tl.load(gains + d, inside, 0.0), tl.load(gains + partner, inside, 0.0))
    return parts


@triton.jit
def rotated(parts: tl.tuple, eps: tl.tensor, D: tl.constexpr) -> tl.tensor:
    own, other, cos, sin = parts[0].to(tl.float32), parts[1].to(tl.float32), parts[2], parts[3]
    sin = tl.where(tl.arange(0, own.shape[1])[None, :] < D // 2, -sin, sin)
    if eps is None:
        turned = own * cos + other * sin
    else:
        turned = own * parts[4].to(tl.float32) * cos + other * parts[5].to(tl.float32) * sin
        turned *= tl.rsqrt(tl.sum(own * own, 1) / D + eps)[:, None]
    return turned.to(parts[0].dtype)
