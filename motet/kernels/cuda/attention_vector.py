"""Attends without tensor cores, which is fastest when there are few keys or few entries."""

import triton
import triton.language as tl

from motet.kernels.cuda.launch import await_inputs, pause, release_next
from motet.kernels.cuda.pages import fetch_ahead, located
from motet.kernels.cuda.rope import read_heads, read_turns, rotated
from motet.kernels.cuda.softmax import LOG2_E

HELD = tl.constexpr(8)
"""A thread holds a part of this many keys at once."""


@triton.jit
def _places(
    first: tl.tensor,
    end: tl.tensor,
    where: tl.tuple,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
    PARTS: tl.constexpr,
) -> tl.tuple:
    """Return the cache offset and the mask of HELD positions of each part, from `first` on."""
    places: tl.tuple = ()
    for i in tl.static_range(HELD):
        j = first + i * PARTS
        places += ((located(j, end, where, PAGE, WIDTH), (j < end)[:, None]),)
    return places


@triton.jit
def _read(keys: tl.tensor, values: tl.tensor, inside: tl.tensor, places: tl.tuple) -> tl.tuple:
    held: tl.tuple = ()
    for i in tl.static_range(HELD):
        at, seen = places[i]
        k, v = tl.load(keys + at, seen & inside, 0.0), tl.load(values + at, seen & inside, 0.0)
        held += ((k, v, seen),)
    return held


@triton.jit
def _attend(q: tl.tensor, held: tl.tuple, softmax: tl.tuple) -> tl.tuple:
    """Add the keys and values that `_read` returned to an online softmax."""
    top, total, mixed = softmax
    scores: tl.tuple = ()
    higher = top
    for i in tl.static_range(len(held)):
        score = tl.sum(q * held[i][0].to(tl.float32), 1, keep_dims=True)
        scores += (tl.where(held[i][2], score, -float("inf")),)
        higher = tl.maximum(higher, scores[i])
    fade = tl.exp2(top - higher)
    total, mixed = total * fade, mixed * fade
    for i in tl.static_range(len(held)):
        weight = tl.exp2(scores[i] - higher)
        total, mixed = total + weight, mixed + weight * held[i][1].to(tl.float32)
    return higher, total, mixed


@triton.jit(do_not_specialize=["slots", "positions", "table"])
def vector_attention(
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
    HEADS: tl.constexpr,
    PARTS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attend with HEADS query heads of one entry, or one head whose keys are split into PARTS.

    Every tensor is [HEADS * PARTS, D] with 16 bytes to a thread, and each of its rows keeps a
    softmax of its own. Only the merging of parts needs a barrier.
    """
    BD: tl.constexpr = max(16, triton.next_power_of_2(D))
    WIDTH: tl.constexpr = KV_HEADS * D
    ROUND: tl.constexpr = PARTS * HELD
    release_next(PDL)
    share, entry, i = tl.program_id(0), tl.program_id(1), tl.arange(0, HEADS * PARTS)
    query_head, part, d = share * HEADS + i // PARTS, i % PARTS, tl.arange(0, BD)[None, :]
    live, head = query_head < GROUP * KV_HEADS, query_head // GROUP * D
    inside, leads = live[:, None] & (d < D), (part == 0)[:, None]
    keys, row = cache + head[:, None] + d, qkv + entry * strides[2]
    slot, own = tl.load(slots + entry), tl.load(positions + entry)
    where, at = (slot, table, strides), own + i * 0
    if PDL:
        fetch_ahead(cache, own, where, share, triton.cdiv(GROUP * KV_HEADS, HEADS), PAGE, WIDTH)
    places = _places(part, own, where, PAGE, WIDTH, PARTS)
    own_key = keys + located(at, own + 1, where, PAGE, WIDTH)
    query_turns = read_turns(at, live, turning[0], turning[1], D, BD)
    key_turns = read_turns(at, live, turning[0], turning[2], D, BD)
    await_inputs(PDL)

    query_parts = read_heads(row + query_head * D, live, D, BD)
    key_parts = read_heads(row + GROUP * WIDTH + head, live, D, BD)
    new_v = tl.load(row + (GROUP + 1) * WIDTH + head[:, None] + d, inside, 0.0)
    held = _read(keys, keys + PAGE * WIDTH, inside, places)
    if PDL:
        pause(0)  # otherwise the assembler saves registers by waiting for each load in turn

    q = rotated(query_parts, query_turns, turning[3], D).to(tl.float32) * (D**-0.5 * LOG2_E)
    new_k = rotated(key_parts, key_turns, turning[3], D)
    if WRITE:
        writes = inside & leads & (query_head % GROUP == 0)[:, None]
        tl.store(own_key, new_k, writes)
        tl.store(own_key + PAGE * WIDTH, new_v, writes)
    top = tl.sum(q * new_k.to(tl.float32), 1, keep_dims=True)
    softmax = (top, leads.to(tl.float32), tl.where(leads, new_v.to(tl.float32), 0.0))
    for start in range(0, own, ROUND):
        softmax = _attend(q, held[: HELD // 2], softmax)
        if start + ROUND // 2 < own:
            softmax = _attend(q, held[HELD // 2 :], softmax)
        if start + ROUND < own:
            places = _places(start + ROUND + part, own, where, PAGE, WIDTH, PARTS)
            held = _read(keys, keys + PAGE * WIDTH, inside, places)

    top, total, mixed = softmax
    if PARTS > 1:
        fade = tl.exp2(top - tl.max(top, 0, keep_dims=True))
        total = tl.sum(total * fade, 0, keep_dims=True)
        mixed = tl.sum(mixed * fade, 0, keep_dims=True)
    heads = out + entry * GROUP * WIDTH + query_head[:, None] * D
    tl.store(heads + d, mixed / total, inside & leads)
