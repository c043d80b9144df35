"""Causal attention over a cache: head norms, RoPE, the cache write and the attention itself."""

from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from motet.kernels.reference.norm import RmsNorm
from motet.kernels.rows import Rows

Places: TypeAlias = tuple[Tensor, Tensor]
"""Pages, and offsets in them."""


def rope_table(positions: int, head_dim: int, theta: float, device: torch.device) -> Tensor:
    """[positions, head_dim] float32: the cosines, then the sines. Element i pairs with i + d/2."""
    exponents = torch.arange(0, head_dim, 2, device=device).float() / head_dim
    angles = torch.arange(positions, device=device).float()[:, None] * (1.0 / theta**exponents)
    return torch.cat([angles.cos(), angles.sin()], dim=1)


@dataclass(frozen=True)
class HeadNorm:
    query: Tensor  # [head_dim]
    key: Tensor  # [head_dim]
    eps: float


@dataclass(frozen=True)
class _Layout:
    """Where a batch's positions lie in the cache, and which of them each query sees."""

    cos: Tensor  # [queries, 1, head_dim]
    sin: Tensor
    write: Places  # [queries]
    reads: list[tuple[slice, Places, Tensor]]
    """For each block: its queries, its keys [runs, keys], and a mask [runs, 1, length, keys]."""


class Attention:
    """One layer, for a paged cache (the backbones) or a ring for each slot (codecs, predictor).

    A query sees `window` positions, its own included, or all if that is None. An entry of the
    batch stands for `rate` consecutive positions. Cache contents that no query may see can be
    anything, NaN included.
    """

    def __init__(
        self,
        heads: int,
        kv_heads: int,
        rope: Tensor,
        *,
        norm: HeadNorm | None = None,
        window: int | None = None,
        rate: int = 1,
    ) -> None:
        self.heads = heads
        self.kv_heads = kv_heads
        self.head_dim = rope.shape[1]
        self.rope = rope
        self.norm = norm
        self.window = window
        self.rate = rate

    def __call__(self, qkv: Tensor, cache: Tensor, rows: Rows) -> Tensor:
        """`qkv` is [entries * rate, (heads + 2 * kv_heads) * head_dim], with strided rows.

        `cache` is [pages, 2, page size, kv_heads, head_dim], keys then values; its first axis may
        be strided. The result is [entries * rate, heads * head_dim].
        """
        qkv = qkv.reshape(len(qkv), -1, self.head_dim)
        layout = self._layout(rows, cache.shape[2])
        qk, v = qkv.split_with_sizes([self.heads + self.kv_heads, self.kv_heads], dim=1)
        if self._head_norm:
            qk = self._head_norm(qk)
        qk = (qk * layout.cos).addcmul_(qk.roll(self.head_dim // 2, 2), layout.sin).type_as(qk)
        q, k = qk.split_with_sizes([self.heads, self.kv_heads], dim=1)
        cache = cache.transpose(1, 2)
        cache[layout.write] = torch.stack([k, v], dim=1)

        outputs = []
        for part, places, visible in layout.reads:
            keys, values = cache[places].permute(2, 0, 3, 1, 4).unbind()
            queries = q[part].view(len(keys), -1, self.heads, self.head_dim).transpose(1, 2)
            mixed = F.scaled_dot_product_attention(queries, keys, values, visible, enable_gqa=True)
            outputs.append(mixed.transpose(1, 2).reshape(-1, self.heads * self.head_dim))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    @cached_property
    def _head_norm(self) -> RmsNorm | None:
        if not self.norm:
            return None
        weight = torch.stack([self.norm.query] * self.heads + [self.norm.key] * self.kv_heads)
        return RmsNorm(self.head_dim, self.norm.eps, weight, weight.device)

    def _layout(self, rows: Rows, page_size: int) -> _Layout:
        key = (id(self.rope), self.window, self.rate, page_size)
        if key in rows.memo:
            return cast(_Layout, rows.memo[key])

        def locate(slots: Tensor, positions: Tensor) -> Places:
            slots = slots[:, None].expand_as(positions)
            pages = slots if rows.table is None else rows.table[slots, positions // page_size]
            return pages.long(), positions % page_size

        def count(steps: int) -> Tensor:
            return torch.arange(steps, device=self.rope.device)

        reads = []
        for block in rows.blocks:
            length, end = block.length * self.rate, block.end * self.rate
            window, starts = min(self.window or end, end), block.starts[:, None] * self.rate
            queries = starts + count(length)  # [runs, length]
            keys = (starts - window + 1).clamp(min=0) + count(min(end, window + length - 1))
            distance = queries[:, None, :, None] - keys[:, None, None, :]
            part = slice(block.entries.start * self.rate, block.entries.stop * self.rate)
            own = keys.minimum(queries[:, -1:])  # a mask alone would let a stale NaN through
            reads.append((part, locate(block.slots, own), (distance >= 0) & (distance < window)))

        positions = rows.positions[:, None] * self.rate + count(self.rate)
        pages, offsets = locate(rows.slots, positions)
        cos, sin = self.rope[positions.flatten(), None].chunk(2, dim=2)
        cos, sin = torch.cat([cos, cos], dim=2), torch.cat([-sin, sin], dim=2)
        layout = rows.memo[key] = _Layout(cos, sin, (pages.flatten(), offsets.flatten()), reads)
        return layout
