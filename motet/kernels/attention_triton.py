"""`Attention` with a program for each entry and KV head, which reads that head's cache once."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from motet.kernels.attention import Attention
from motet.kernels.launch import await_inputs, launch, release_next
from motet.kernels.rows import Rows

NO_WINDOW = 1 << 30


@triton.jit
def _read(heads, positions, live, rope, gains, D: tl.constexpr, BD: tl.constexpr):
    """All that `_rotated` needs for the heads at the pointers `heads`."""
    d = tl.arange(0, BD)[None, :]
    partner, angle = (d + D // 2) % D, d % (D // 2)
    inside = live[:, None] & (d < D)
    own, other = (
        tl.load(heads[:, None] + d, inside, 0.0),
        tl.load(heads[:, None] + partner, inside, 0.0),
    )
    angles = rope + positions[:, None] * D + angle
    parts = (own, other, tl.load(angles, inside, 0.0), tl.load(angles + D // 2, inside, 0.0))
    if gains is not None:
        gains += tl.zeros(own.shape, tl.int32)
        parts += (tl.load(gains + d, inside, 0.0), tl.load(gains + partner, inside, 0.0))
    return parts


@triton.jit
def _rotated(parts, eps, D: tl.constexpr):
    own, other, cos, sin = parts[0].to(tl.float32), parts[1].to(tl.float32), parts[2], parts[3]
    sin = tl.where(tl.arange(0, own.shape[1])[None, :] < D // 2, -sin, sin)
    if eps is None:
        turned = own * cos + other * sin
    else:
        turned = own * parts[4].to(tl.float32) * cos + other * parts[5].to(tl.float32) * sin
        turned *= tl.rsqrt(tl.sum(own * own, 1) / D + eps)[:, None]
    return turned.to(parts[0].dtype)


@triton.jit
def _located(positions, end, slot, table, table_stride, page_stride, PAGE, WIDTH):
    """Offsets in the cache, for the `positions` below `end`."""
    page = slot
    if table is not None:
        page = tl.load(table + slot * table_stride + positions // PAGE, positions < end, 0)
    return (page.to(tl.int64) * page_stride + positions % PAGE * WIDTH)[:, None]


@triton.jit(do_not_specialize=["slots", "positions", "table", "table_stride", "window"])
def _attention(
    qkv,
    cache,
    out,
    slots,
    positions,
    table,
    table_stride,
    page_stride,
    window,
    rope,
    query_gains,
    key_gains,
    eps,
    GROUP: tl.constexpr,  # query heads for each KV head
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    RATE: tl.constexpr,
    PAGE: tl.constexpr,
    WRITE: tl.constexpr,
    ATTEND: tl.constexpr,
    BQ: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
):
    """Both WRITE and ATTEND only if RATE is 1 and no other program needs this entry's key."""
    BD: tl.constexpr = max(16, triton.next_power_of_2(D))
    WIDTH: tl.constexpr = KV_HEADS * D
    ROW: tl.constexpr = (GROUP + 2) * WIDTH
    release_next(PDL)
    entry, head = tl.program_id(0) // KV_HEADS, tl.program_id(0) % KV_HEADS
    d = tl.arange(0, BD)[None, :]
    keys = cache + head * D + d
    await_inputs(PDL)
    first = tl.load(positions + entry) * RATE
    slot = tl.load(slots + entry)

    # Everything is asked for before anything is used, so that the waits overlap.
    if ATTEND:
        begin, end = tl.maximum(first - window + 1, 0), first if WRITE else first + RATE
        j = begin + tl.arange(0, BK)
        past = _located(j, end, slot, table, table_stride, page_stride, PAGE, WIDTH)
        i = tl.arange(0, BQ)
        step, query_head, asks = i // GROUP, head * GROUP + i % GROUP, i < RATE * GROUP
        heads = qkv + (entry * RATE + step) * ROW + query_head * D
        query_parts = _read(heads, first + step, asks, rope, query_gains, D, BD)
    if WRITE:
        t = tl.arange(0, triton.next_power_of_2(RATE))
        heads = qkv + (entry * RATE + t) * ROW + GROUP * WIDTH + head * D
        inside = (t < RATE)[:, None] & (d < D)
        new_v = tl.load(heads[:, None] + WIDTH + d, inside, 0.0)
        key_parts = _read(heads, first + t, t < RATE, rope, key_gains, D, BD)
        at = _located(first + t, first + RATE, slot, table, table_stride, page_stride, PAGE, WIDTH)
    if ATTEND:
        k = tl.load(keys + past, (j < end)[:, None] & (d < D), 0.0)
        v = tl.load(keys + past + PAGE * WIDTH, (j < end)[:, None] & (d < D), 0.0)
        past = _located(j + BK, end, slot, table, table_stride, page_stride, PAGE, WIDTH)
        q = _rotated(query_parts, eps, D)
    if WRITE:
        new_k = _rotated(key_parts, eps, D)
        tl.store(keys + at, new_k, inside)
        tl.store(keys + at + PAGE * WIDTH, new_v, inside)
    if ATTEND:
        SCALE: tl.constexpr = D**-0.5 * 1.4426950408889634  # for exp2
        top = tl.full((BQ,), -1e30, tl.float32)
        total, mixed = tl.zeros((BQ,), tl.float32), tl.zeros((BQ, BD), tl.float32)
        if WRITE:  # the softmax starts from the entry's own key, which is still in registers
            top = tl.sum(q.to(tl.float32) * new_k.to(tl.float32), 1) * SCALE
            total, mixed = total + 1, mixed + new_v.to(tl.float32)
        for start in range(begin, end, BK):
            j = start + tl.arange(0, BK)
            next_k, next_v = k, v
            if table is not None or PAGE > BK:
                stored = (j + BK < end)[:, None] & (d < D)
                next_k = tl.load(keys + past, stored, 0.0)
                next_v = tl.load(keys + past + PAGE * WIDTH, stored, 0.0)
                past = _located(
                    j + 2 * BK, end, slot, table, table_stride, page_stride, PAGE, WIDTH
                )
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
        rows = out + (entry * RATE + step) * GROUP * WIDTH + query_head * D
        tl.store(rows[:, None] + d, mixed / total[:, None], asks[:, None] & (d < D))


class TritonAttention(Attention):
    def __call__(self, qkv: Tensor, cache: Tensor, rows: Rows) -> Tensor:
        out = qkv.new_empty(len(qkv), self.heads * self.head_dim)
        if rows.distinct and self.rate == 1:
            self._launch(qkv, cache, rows, out, write=True, attend=True)
        else:
            self._launch(qkv, cache, rows, out, write=True, attend=False)
            self._launch(qkv, cache, rows, out, write=False, attend=True)
        return out

    def _launch(
        self, qkv: Tensor, cache: Tensor, rows: Rows, out: Tensor, *, write: bool, attend: bool
    ) -> None:
        group, page = self.heads // self.kv_heads, cache.shape[2]
        programs = len(rows.slots) * self.kv_heads
        reach = page if rows.table is None else NO_WINDOW
        keys, warps, stages = self._shape(programs, reach, qkv.dtype) if attend else (0, 1, 1)
        norm = (self.norm.query, self.norm.key, self.norm.eps) if self.norm else (None,) * 3
        launch(
            _attention,
            (programs,),
            *(qkv, cache, out, rows.slots.contiguous(), rows.positions.contiguous(), rows.table),
            *(0 if rows.table is None else rows.table.stride(0), cache.stride(0)),
            *(self.window or NO_WINDOW, self.rope, *norm),
            *(group, self.kv_heads, self.head_dim, self.rate, page, write, attend),
            BQ=triton.next_power_of_2(self.rate * group),
            BK=keys,
            num_warps=warps,
            num_stages=stages,
        )

    def _shape(self, programs: int, reach: int, dtype: torch.dtype) -> tuple[int, int, int]:
        """Keys at a time, warps and pipeline stages."""
        if reach <= 16 or dtype == torch.float32:
            return 16, 2, 1
        return (64, 4, 1) if programs <= 256 else (32, 4, 1)
