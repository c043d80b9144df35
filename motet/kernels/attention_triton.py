"""`Attention` in one kernel when every entry is decoding, and otherwise in two: write, attend."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from motet.kernels.attention import Attention
from motet.kernels.launch import await_inputs, chip, launch, release_next
from motet.kernels.rope_triton import read_heads, rotated
from motet.kernels.rows import Rows

NO_WINDOW = 1 << 30
SHORT_PAGE = 16
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _located(
    positions: tl.tensor,
    end: tl.tensor,
    slot: tl.tensor,
    table: tl.tensor,
    strides: tl.tuple,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Offsets in the cache, for the `positions` below `end`."""
    page = slot
    if table is not None:
        page = tl.load(table + slot * strides[1] + positions // PAGE, positions < end, 0)
    return (page.to(tl.int64) * strides[0] + positions % PAGE * WIDTH)[:, None]


@triton.jit(do_not_specialize=["slots", "positions", "table", "window"])
def _attention(
    qkv: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    turning: tl.tuple,
    table: tl.tensor,
    strides: tl.tuple,
    window: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    RATE: tl.constexpr,
    WRITE: tl.constexpr,
    QUERY: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program for each entry and KV head, whose GROUP query heads and RATE steps share the keys.

    It attends to BK keys at a time, or with BK 0 only rotates. It may both WRITE and attend if
    RATE is 1 and no other program needs this entry's key.
    """
    BD: tl.constexpr = max(16, triton.next_power_of_2(D))
    BQ: tl.constexpr = triton.next_power_of_2(RATE * GROUP)
    WIDTH: tl.constexpr = KV_HEADS * D
    ROW: tl.constexpr = (GROUP + 2) * WIDTH
    release_next(PDL)
    entry, head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    d = tl.arange(0, BD)[None, :]
    keys = cache + head * D + d
    await_inputs(PDL)
    slot, first = tl.load(slots + entry), tl.load(positions + entry) * RATE

    # Everything is asked for before anything is used, so that the waits overlap.
    if BK:
        begin, end = tl.maximum(first - window + 1, 0), first if WRITE else first + RATE
        j = begin + tl.arange(0, BK)
        past = _located(j, end, slot, table, strides, PAGE, WIDTH)
    if QUERY:
        i = tl.arange(0, BQ)
        step, query_head, asks = i // GROUP, head * GROUP + i % GROUP, i < RATE * GROUP
        heads = qkv + (entry * RATE + step) * ROW + query_head * D
        query_parts = read_heads(heads, first + step, asks, turning[0], turning[1], D, BD)
    if WRITE:
        t = tl.arange(0, triton.next_power_of_2(RATE))
        heads = qkv + (entry * RATE + t) * ROW + GROUP * WIDTH + head * D
        inside = (t < RATE)[:, None] & (d < D)
        new_v = tl.load(heads[:, None] + WIDTH + d, inside, 0.0)
        key_parts = read_heads(heads, first + t, t < RATE, turning[0], turning[2], D, BD)
        at = _located(first + t, first + RATE, slot, table, strides, PAGE, WIDTH)
    if BK:
        k = tl.load(keys + past, (j < end)[:, None] & (d < D), 0.0)
        v = tl.load(keys + past + PAGE * WIDTH, (j < end)[:, None] & (d < D), 0.0)
        past = _located(j + BK, end, slot, table, strides, PAGE, WIDTH)

    if QUERY:
        q = rotated(query_parts, turning[3], D)
        result = q.to(tl.float32)
    if WRITE:
        new_k = rotated(key_parts, turning[3], D)
        tl.store(keys + at, new_k, inside)
        tl.store(keys + at + PAGE * WIDTH, new_v, inside)
    if BK:
        SCALE: tl.constexpr = D**-0.5 * LOG2_E
        top = tl.full((BQ,), -1e30, tl.float32)
        total, mixed = tl.zeros((BQ,), tl.float32), tl.zeros((BQ, BD), tl.float32)
        if WRITE:  # the softmax starts from the entry's own key, which is still in registers
            top = tl.sum(q.to(tl.float32) * new_k.to(tl.float32), 1) * SCALE
            total, mixed = total + 1, mixed + new_v.to(tl.float32)
        for start in range(begin, end, BK):
            j = start + tl.arange(0, BK)
            stored = (j + BK < end)[:, None] & (d < D)
            next_k = tl.load(keys + past, stored, 0.0)
            next_v = tl.load(keys + past + PAGE * WIDTH, stored, 0.0)
            past = _located(j + 2 * BK, end, slot, table, strides, PAGE, WIDTH)
            seen = (j < end)[None, :]
            if RATE > 1:
                distance = (first + step)[:, None] - j[None, :]
                seen = (distance >= 0) & (distance < window)
            scores = tl.where(seen, tl.dot(q, k.T, input_precision="ieee") * SCALE, -float("inf"))
            higher = tl.maximum(top, tl.max(scores, 1))
            fade, weights = tl.exp2(top - higher), tl.exp2(scores - higher[:, None])
            top, total = higher, total * fade + tl.sum(weights, 1)
            mixed = tl.dot(weights.to(v.dtype), v, mixed * fade[:, None], input_precision="ieee")
            k, v = next_k, next_v
        result = mixed / total[:, None]
    if QUERY:
        rows = out + (entry * RATE + step) * GROUP * WIDTH + query_head * D
        tl.store(rows[:, None] + d, result, asks[:, None] & (d < D))


@triton.jit
def _eight(
    keys: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    inside: tl.tensor,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    """Key, value, key, value... from `start` on."""
    held: tl.tuple = ()
    for i in tl.static_range(8):
        where, seen = keys + (start + i) * WIDTH, inside & (start + i < end)
        held += (tl.load(where, seen, 0.0), tl.load(where + PAGE * WIDTH, seen, 0.0))
    return held


@triton.jit(do_not_specialize=["slots", "positions"])
def _short_attention(
    qkv: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    turning: tl.tuple,
    page_stride: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    WRITE: tl.constexpr,
    BQ: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For a few keys in one page. Every tensor is [BQ query heads, D] in one warp: no barriers."""
    BD: tl.constexpr = max(16, triton.next_power_of_2(D))
    WIDTH: tl.constexpr = KV_HEADS * D
    release_next(PDL)
    entry, query_head = tl.program_id(1), tl.program_id(0) * BQ + tl.arange(0, BQ)
    d, live = tl.arange(0, BD)[None, :], query_head < GROUP * KV_HEADS
    inside, head = live[:, None] & (d < D), query_head // GROUP
    row = qkv + entry * (GROUP + 2) * WIDTH
    await_inputs(PDL)
    slot, own = tl.load(slots + entry).to(tl.int64), tl.load(positions + entry)
    keys, at = cache + slot * page_stride + head[:, None] * D + d, own + tl.zeros((BQ,), tl.int32)
    query_parts = read_heads(row + query_head * D, at, live, turning[0], turning[1], D, BD)
    key_parts = read_heads(row + GROUP * WIDTH + head * D, at, live, turning[0], turning[2], D, BD)
    new_v = tl.load(row + (GROUP + 1) * WIDTH + head[:, None] * D + d, inside, 0.0)
    start = own * 0
    held = _eight(keys, start, own, inside, PAGE, WIDTH)

    q = rotated(query_parts, turning[3], D).to(tl.float32) * (D**-0.5 * LOG2_E)
    new_k = rotated(key_parts, turning[3], D)
    if WRITE:
        first = inside & (query_head % GROUP == 0)[:, None]
        tl.store(keys + own * WIDTH, new_k, first)
        tl.store(keys + (PAGE + own) * WIDTH, new_v, first)
    top = tl.sum(q * new_k.to(tl.float32), 1, keep_dims=True)
    total, mixed = tl.full((BQ, 1), 1, tl.float32), new_v.to(tl.float32)
    while start < own:
        scores: tl.tuple = ()
        higher = top
        for i in tl.static_range(8):
            score = tl.sum(q * held[2 * i].to(tl.float32), 1, keep_dims=True)
            scores += (tl.where(start + i < own, score, -float("inf")),)
            higher = tl.maximum(higher, scores[i])
        fade = tl.exp2(top - higher)
        top, total, mixed = higher, total * fade, mixed * fade
        for i in tl.static_range(8):
            weight = tl.exp2(scores[i] - top)
            total, mixed = total + weight, mixed + weight * held[2 * i + 1].to(tl.float32)
        start += 8
        if start < own:
            held = _eight(keys, start, own, inside, PAGE, WIDTH)
    tl.store(out + entry * GROUP * WIDTH + query_head[:, None] * D + d, mixed / total, inside)


class TritonAttention(Attention):
    def __call__(self, qkv: Tensor, cache: Tensor, rows: Rows) -> Tensor:
        out = qkv.new_empty(len(qkv), self.heads * self.head_dim)
        at_once = rows.distinct and self.rate == 1
        if not at_once:
            self._launch(qkv, cache, rows, None, write=True)
        short = rows.table is None and self.window is None and cache.shape[2] <= SHORT_PAGE
        if short and self.rate == 1:
            heads = max(1, 256 // triton.next_power_of_2(self.head_dim))
            launch(
                _short_attention,
                (triton.cdiv(self.heads, heads), len(qkv)),
                *(qkv, cache, out, *self._per_entry(rows), cache.stride(0)),
                *(*self._sizes(cache), at_once, heads),
                num_warps=1,
            )
        else:
            keys, warps = self._shape(len(rows.slots) * self.kv_heads, qkv.dtype)
            self._launch(qkv, cache, rows, out, write=at_once, keys=keys, warps=warps)
        return out

    def _shape(self, programs: int, dtype: torch.dtype) -> tuple[int, int]:
        """Keys at a time, and warps. Many small programs hide each other's waits."""
        few = programs <= chip().processors and dtype != torch.float32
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
        strides = (cache.stride(0), None if rows.table is None else rows.table.stride(0))
        launch(
            _attention,
            (len(rows.slots) * self.kv_heads,),
            *(
                qkv,
                cache,
                out,
                *self._per_entry(rows),
                rows.table,
                strides,
                self.window or NO_WINDOW,
            ),
            *(*self._sizes(cache), self.rate, write, out is not None, keys),
            num_warps=warps,
            num_stages=1,
        )

    def _per_entry(self, rows: Rows) -> tuple[object, ...]:
        norm = (self.norm.query, self.norm.key, self.norm.eps) if self.norm else (None,) * 3
        return rows.slots.contiguous(), rows.positions.contiguous(), (self.rope, *norm)

    def _sizes(self, cache: Tensor) -> tuple[int, ...]:
        return self.heads // self.kv_heads, self.kv_heads, self.head_dim, cache.shape[2]
