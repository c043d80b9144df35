"""The online softmax of the attention kernels that use tensor cores.

Its state is (top, total, mixed): each query's highest score in base 2, the sum of its weights, and
the sum of its weighted values.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def empty_softmax(QUERIES: tl.constexpr, BD: tl.constexpr) -> tl.tuple:
    top = tl.full((QUERIES,), -1e30, tl.float32)
    return top, tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, BD), tl.float32)


@triton.jit
def add_keys(
    softmax: tl.tuple, q: tl.tensor, k: tl.tensor, v: tl.tensor, seen: tl.tensor, D: tl.constexpr
) -> tl.tuple:
    """Add a block of keys and values. `seen` [queries, keys] marks the pairs that count."""
    top, total, mixed = softmax
    scores = tl.dot(q, k.T, input_precision="ieee") * (D**-0.5 * LOG2_E)
    scores = tl.where(seen, scores, -float("inf"))
    higher = tl.maximum(top, tl.max(scores, 1))
    fade, weights = tl.exp2(top - higher), tl.exp2(scores - higher[:, None])
    mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
    return higher, total * fade + tl.sum(weights, 1), mixed


@triton.jit
def attended(softmax: tl.tuple) -> tl.tensor:
    return softmax[2] * (1 / softmax[1])[:, None]
