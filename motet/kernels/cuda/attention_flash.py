"""Runs the backbone's attention in `flash-attn`, after motet's kernel has written the cache."""

from typing import cast

from flash_attn import flash_attn_with_kvcache
from torch import Tensor

from motet.errors import StartupError
from motet.kernels.cuda.attention import TritonAttention
from motet.kernels.rows import Rows

PAGE_SIZE = 256
"""This is the smallest page that the package accepts."""


class FlashAttention(TritonAttention):
    """Each entry is a sequence of its own, so prompts and decoding streams mix freely."""

    def __call__(self, qkv: Tensor, cache: Tensor, rows: Rows) -> Tensor:
        if rows.table is None:  # the package cannot read a ring buffer
            return super().__call__(qkv, cache, rows)
        if qkv.itemsize != 2:
            raise StartupError("--attention flash needs --dtype bfloat16.")
        queries = qkv.new_empty(len(qkv), 1, self.heads, self.head_dim)
        self._launch(qkv, cache, rows, queries, write=True)
        if FlashAttention not in rows.memo:
            rows.memo[FlashAttention] = rows.table[rows.slots], rows.positions + 1
        table, lengths = cast(tuple[Tensor, Tensor], rows.memo[FlashAttention])
        out: Tensor = flash_attn_with_kvcache(
            queries, *cache.unbind(1), cache_seqlens=lengths, block_table=table
        )
        return out.flatten(1)
