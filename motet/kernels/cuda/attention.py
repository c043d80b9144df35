"""Implements `Attention` in Triton.

When every entry is decoding, one kernel writes the cache and attends. With prompt rows in the
batch, one launch writes and a second one attends. A codec has a kernel of its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from motet.kernels.cuda.attention_chunk import chunk_attention
from motet.kernels.cuda.attention_vector import vector_attention
from motet.kernels.cuda.chips import chip
from motet.kernels.cuda.launch import await_inputs, launch, release_next
from motet.kernels.cuda.pages import fetch_ahead, located
from motet.kernels.cuda.rope import read_heads, read_turns, rotated
from motet.kernels.cuda.softmax import LOG2_E, add_keys, attended, empty_softmax
from motet.kernels.reference.attention import Attention
from motet.kernels.rows import Frames, Rows

SHORT_PAGE = 16


@triton.jit(do_not_specialize=["slots", "positions", "table"])
def _attention(
    qkv: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    turning: tl.tuple,
    table: tl.tensor,
    strides: tl.tuple,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    WRITE: tl.constexpr,
    QUERY: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attend with one program for each entry and KV head.

    The program's GROUP query heads share one read of the keys. It takes BK keys at a time, and with
    BK = 0 it only applies RoPE. It may both WRITE and attend if no other program needs this entry's
    key. D is the head dimension. `turning` is (RoPE table, query norm's weight, key norm's weight,
    eps), and the last three are None without head norms.
    """
    BD: tl.constexpr = max(16, triton.next_power_of_2(D))
    BQ: tl.constexpr = triton.next_power_of_2(GROUP)
    WIDTH: tl.constexpr = KV_HEADS * D
    release_next(PDL)
    entry, head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    d = tl.arange(0, BD)[None, :]
    keys, row = cache + head * D + d, qkv + entry * strides[2]
    slot, own = tl.load(slots + entry), tl.load(positions + entry)
    where = slot, table, strides
    if BK:
        end, j = own if WRITE else own + 1, tl.arange(0, BK)
        past = located(j, end, where, PAGE, WIDTH)
        if PDL and table is not None:
            fetch_ahead(cache, end, where, head, KV_HEADS, PAGE, WIDTH)
    if QUERY:
        i = tl.arange(0, BQ)
        query_head, asks = head * GROUP + i, i < GROUP
        query_turns = read_turns(own + i * 0, asks, turning[0], turning[1], D, BD)
    if WRITE:
        t = tl.arange(0, 1)
        key_turns = read_turns(own + t, t < 1, turning[0], turning[2], D, BD)
        at = located(own + t, own + 1, where, PAGE, WIDTH)
    await_inputs(PDL)

    # Issue every load before any result is used, so that their latencies overlap.
    if QUERY:
        query_parts = read_heads(row + query_head * D, asks, D, BD)
    if WRITE:
        new = row + GROUP * WIDTH + head * D + t
        new_v = tl.load(new[:, None] + WIDTH + d, d < D, 0.0)
        key_parts = read_heads(new, t < 1, D, BD)
    if BK:
        k = tl.load(keys + past, (j < end)[:, None] & (d < D), 0.0)
        v = tl.load(keys + past + PAGE * WIDTH, (j < end)[:, None] & (d < D), 0.0)
        past = located(j + BK, end, where, PAGE, WIDTH)

    if QUERY:
        q = rotated(query_parts, query_turns, turning[3], D)
        result = q.to(tl.float32)
    if WRITE:
        new_k = rotated(key_parts, key_turns, turning[3], D)
        tl.store(keys + at, new_k, d < D)
        tl.store(keys + at + PAGE * WIDTH, new_v, d < D)
    if BK:
        softmax = empty_softmax(BQ, BD)
        if WRITE:  # The softmax starts from the entry's own key, which is still in registers.
            top = tl.sum(q.to(tl.float32) * new_k.to(tl.float32), 1) * (D**-0.5 * LOG2_E)
            softmax = top, softmax[1] + 1, softmax[2] + new_v.to(tl.float32)
        for start in range(0, end, BK):
            j = start + tl.arange(0, BK)
            stored = (j + BK < end)[:, None] & (d < D)
            next_k = tl.load(keys + past, stored, 0.0)
            next_v = tl.load(keys + past + PAGE * WIDTH, stored, 0.0)
            past = located(j + 2 * BK, end, where, PAGE, WIDTH)
            softmax = add_keys(softmax, q, k, v, (j < end)[None, :], D)
            k, v = next_k, next_v
        result = attended(softmax)
    if QUERY:
        results = out + entry * GROUP * WIDTH + query_head * D
        tl.store(results[:, None] + d, result, asks[:, None] & (d < D))


class TritonAttention(Attention):
    def __call__(self, qkv: Tensor, cache: Tensor, rows: Rows) -> Tensor:
        out = qkv.new_empty(len(qkv), self.heads * self.head_dim)
        if isinstance(rows, Frames):
            self._attend_in_chunks(qkv, cache, rows, out)
        else:
            self._attend_by_entry(qkv, cache, rows, out)
        return out

    def _attend_in_chunks(self, qkv: Tensor, cache: Tensor, frames: Frames, out: Tensor) -> None:
        slots, positions, turning, _, strides = self._per_entry(qkv, cache, frames)
        places = slots, positions, frames.before.contiguous(), frames.after.contiguous()
        few = len(frames.slots) * self.heads <= chip().sms and qkv.dtype != torch.float32
        keys, warps = (64, 4) if few else (32, 2)
        launch(
            chunk_attention,
            (self.heads, len(frames.slots)),
            *(qkv, cache, out, *places, turning, strides, self.window),
            *(*self._sizes(cache), self.rate, keys),
            num_warps=warps,
            num_stages=1,
        )

    def _attend_by_entry(self, qkv: Tensor, cache: Tensor, rows: Rows, out: Tensor) -> None:
        assert self.rate == 1 and not self.window, "Only a codec has a rate or a window."
        if not rows.distinct:
            self._launch(qkv, cache, rows, None, write=True)
        if shape := self._vector_shape(len(qkv), cache, rows):
            heads, parts, warps = shape
            launch(
                vector_attention,
                (triton.cdiv(self.heads, heads), len(qkv)),
                *(qkv, cache, out, *self._per_entry(qkv, cache, rows)),
                *(*self._sizes(cache), rows.distinct, heads, parts),
                num_warps=warps,
                num_stages=1,
            )
        else:
            keys, warps = self._shape(len(rows.slots) * self.kv_heads, qkv.dtype)
            self._launch(qkv, cache, rows, out, write=rows.distinct, keys=keys, warps=warps)

    def _vector_shape(self, entries: int, cache: Tensor, rows: Rows) -> tuple[int, int, int] | None:
        """Choose heads, parts and warps for `vector_attention`, or None if tensor cores win."""
        in_a_warp = max(1, 256 // max(16, triton.next_power_of_2(self.head_dim)))
        if rows.table is None and cache.shape[2] <= SHORT_PAGE:
            return in_a_warp, 1, 1
        return (1, 8 * in_a_warp, 8) if entries * self.heads <= chip().sms / 2 else None

    def _shape(self, programs: int, dtype: torch.dtype) -> tuple[int, int]:
        """Choose the keys in a block, and the warps. Many small programs hide memory latency."""
        few = programs <= chip().sms and dtype != torch.float32
        return (64, 4) if few else (16, 2)

    def _launch(
        self,
        qkv: Tensor,
        cache: Tensor,
        rows: Rows,
        out: Tensor | None,
        *,
        write: bool,
        keys: int = 0,
        warps: int = 1,
    ) -> None:
        launch(
            _attention,
            (len(rows.slots) * self.kv_heads,),
            *(qkv, cache, out, *self._per_entry(qkv, cache, rows)),
            *(*self._sizes(cache), write, out is not None, keys),
            num_warps=warps,
            num_stages=1,
        )

    def _per_entry(self, qkv: Tensor, cache: Tensor, rows: Rows) -> tuple[object, ...]:
        norm = (self.norm.query, self.norm.key, self.norm.eps) if self.norm else (None,) * 3
        strides = (cache.stride(0), None if rows.table is None else rows.table.stride(0))
        entries = rows.slots.contiguous(), rows.positions.contiguous()
        return *entries, (self.rope, *norm), rows.table, (*strides, qkv.stride(0))

    def _sizes(self, cache: Tensor) -> tuple[int, ...]:
        return self.heads // self.kv_heads, self.kv_heads, self.head_dim, cache.shape[2]
