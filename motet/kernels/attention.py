"""Causal attention over a cache: head norms, RoPE, the cache write and the attention itself."""

from dataclasses import dataclass
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor

from motet.kernels.rows import Block, Rows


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
class _Plan:
    """Where a block's positions lie in the cache, and which of them each query sees."""

    cos: Tensor  # [queries, 1, head_dim]
    sin: Tensor
    write: tuple[Tensor, Tensor]  # page and offset, [queries]
    read: tuple[Tensor, Tensor]  # [runs, keys]
    visible: Tensor  # [runs, 1, length, keys]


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
        """`qkv` is [entries * rate, (heads + 2 * kv_heads) * head_dim].

        `cache` is [pages, 2, page size, kv_heads, head_dim], keys then values; its first axis may
        be strided. The result is [entries * rate, heads * head_dim].
        """
        qkv = qkv.unflatten(1, (-1, self.head_dim))
        keys, values = cache.unbind(1)
        plans = self._plans(rows, keys.shape[1])
        queries = []
        for block, plan in zip(rows.blocks, plans, strict=True):
            part = qkv[block.entries.start * self.rate : block.entries.stop * self.rate]
            qk, v = part.split([self.heads + self.kv_heads, self.kv_heads], dim=1)
            q, k = self._rotate(qk, plan).split([self.heads, self.kv_heads], dim=1)
            keys[plan.write], values[plan.write] = k, v
            queries.append(q.unflatten(0, (block.runs, -1)))
        outputs = [
            F.scaled_dot_product_attention(
                q.transpose(1, 2),
                keys[plan.read].transpose(1, 2),
                values[plan.read].transpose(1, 2),
                plan.visible,
                enable_gqa=True,
            )
            .transpose(1, 2)
            .reshape(-1, self.heads * self.head_dim)
            for q, plan in zip(queries, plans, strict=True)
        ]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _rotate(self, qk: Tensor, plan: _Plan) -> Tensor:
        if self.norm:
            qk = F.rms_norm(qk, qk.shape[2:], eps=self.norm.eps)
            qk[:, : self.heads] *= self.norm.query
            qk[:, self.heads :] *= self.norm.key
        return (qk * plan.cos + qk.roll(self.head_dim // 2, 2) * plan.sin).to(qk.dtype)

    def _plans(self, rows: Rows, page_size: int) -> list[_Plan]:
        key = (id(self.rope), self.window, self.rate, page_size)
        if key not in rows.memo:
            rows.memo[key] = [self._plan(block, rows.table, page_size) for block in rows.blocks]
        return cast(list[_Plan], rows.memo[key])

    def _plan(self, block: Block, table: Tensor | None, page_size: int) -> _Plan:
        device, length, end = block.slots.device, block.length * self.rate, block.end * self.rate
        window = min(self.window or end, end)
        starts = block.starts[:, None] * self.rate
        queries = starts + torch.arange(length, device=device)  # [runs, length]
        span = torch.arange(min(end, window + length - 1), device=device)
        keys = (starts - window + 1).clamp(min=0) + span  # [runs, keys]
        distance = queries[:, None, :, None] - keys[:, None, None, :]

        def locate(positions: Tensor) -> tuple[Tensor, Tensor]:
            slots = block.slots[:, None].expand_as(positions)
            pages = slots if table is None else table[slots, positions // page_size].long()
            return pages, positions % page_size

        pages, offsets = locate(queries)
        cos, sin = self.rope[queries.flatten(), None].chunk(2, dim=2)
        return _Plan(
            cos=torch.cat([cos, cos], dim=2),
            sin=torch.cat([-sin, sin], dim=2),
            write=(pages.flatten(), offsets.flatten()),
            read=locate(keys.minimum(queries[:, -1:])),  # a mask alone would let NaN through
            visible=(distance >= 0) & (distance < window),
        )
