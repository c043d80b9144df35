"""Attends for a codec, whose batch holds a chunk of consecutive frames for each stream.

    positions   oldest ........ opened ........ first ........ first + steps
    keys from   the ring        `qkv`           `qkv`, and written to the ring

A program has the queries from `first` on. It reads the ring only below `opened`, where its chunk
begins, so no program waits for another one's writes.
"""

import triton
import triton.language as tl

from motet.kernels.cuda.launch import await_inputs, release_next
from motet.kernels.cuda.rope import read_heads, read_turns, rotated
from motet.kernels.cuda.softmax import add_keys, attended, empty_softmax


@triton.jit
def _read_ring(
    ring: tl.tensor,
    positions: tl.tensor,
    inside: tl.tensor,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    keys = ring + (positions % PAGE * WIDTH)[:, None]
    return tl.load(keys, inside, 0.0), tl.load(keys + PAGE * WIDTH, inside, 0.0)


@triton.jit(do_not_specialize=["slots", "positions", "before", "after", "window"])
def chunk_attention(
    qkv: tl.tensor,
    cache: tl.tensor,
    out: tl.tensor,
    slots: tl.tensor,
    positions: tl.tensor,
    before: tl.tensor,
    after: tl.tensor,
    turning: tl.tuple,
    strides: tl.tuple,
    window: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    PAGE: tl.constexpr,
    RATE: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Attend with one head of as many frames as fill a tensor core's 16 rows.

    There is a program for each frame and head, and those that do not begin such a run end at once.
    """
    BD: tl.constexpr = max(16, triton.next_power_of_2(D))
    BQ: tl.constexpr = max(16, triton.next_power_of_2(RATE))
    WIDTH: tl.constexpr = KV_HEADS * D
    FRAMES: tl.constexpr = BQ // RATE
    release_next(PDL)
    head, entry = tl.program_id(0), tl.program_id(1)
    slot, first = tl.load(slots + entry), tl.load(positions + entry) * RATE
    earlier, later = tl.load(before + entry), tl.load(after + entry)
    if earlier % FRAMES:
        return
    oldest, opened = tl.maximum(first - window + 1, 0), first - earlier * RATE
    i, j, d = tl.arange(0, BQ), tl.arange(0, BK), tl.arange(0, BD)[None, :]
    at, live = first + i, i < tl.minimum(later + 1, FRAMES) * RATE
    inside = live[:, None] & (d < D)
    ring = cache + slot.to(tl.int64) * strides[0] + head // GROUP * D + d
    # Earlier calls wrote these keys, so they can be read before the input exists.
    k, v = _read_ring(ring, oldest + j, (oldest + j < opened)[:, None] & (d < D), PAGE, WIDTH)
    query_turns = read_turns(at, live, turning[0], turning[1], D, BD)
    key_turns = query_turns
    if turning[2] is not None:
        key_turns = read_turns(at, live, turning[0], turning[2], D, BD)
    await_inputs(PDL)

    rows = qkv + (entry * RATE + i) * strides[2]
    new = rows + GROUP * WIDTH + head // GROUP * D
    query_parts, key_parts = read_heads(rows + head * D, live, D, BD), read_heads(new, live, D, BD)
    new_v = tl.load(new[:, None] + WIDTH + d, inside, 0.0)
    q = rotated(query_parts, query_turns, turning[3], D)
    new_k = rotated(key_parts, key_turns, turning[3], D)
    written = ring + (at % PAGE * WIDTH)[:, None]
    tl.store(written, new_k, inside & (head % GROUP == 0))
    tl.store(written + PAGE * WIDTH, new_v, inside & (head % GROUP == 0))
    distance = i[:, None] - i[None, :]
    seen = (distance >= 0) & (distance < window)
    softmax = add_keys(empty_softmax(BQ, BD), q, new_k, new_v, seen, D)

    if RATE > 1:  # Otherwise one program has the whole chunk.
        for back in range(BQ, first - tl.maximum(opened, oldest) + BQ, BQ):
            known, heads = at - back >= opened, new - back * strides[2]
            turns = read_turns(at - back, known, turning[0], turning[2], D, BD)
            chunk_v = tl.load(heads[:, None] + WIDTH + d, known[:, None] & (d < D), 0.0)
            chunk_k = rotated(read_heads(heads, known, D, BD), turns, turning[3], D)
            seen = known[None, :] & (distance + back < window)
            softmax = add_keys(softmax, q, chunk_k, chunk_v, seen, D)

    for start in range(oldest, opened, BK):
        past = start + j
        ahead = _read_ring(ring, past + BK, (past + BK < opened)[:, None] & (d < D), PAGE, WIDTH)
        visible = (past < opened)[None, :] & (at[:, None] - past[None, :] < window)
        softmax = add_keys(softmax, q, k, v, visible, D)
        k, v = ahead

    results = out + (entry * RATE + i) * GROUP * WIDTH + head * D
    tl.store(results[:, None] + d, attended(softmax), inside)
