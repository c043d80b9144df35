"""Finds a slot's positions in the KV cache, for the attention kernels.

`where` is (slot, table, strides), and `strides` begins with those of the cache's pages and of the
table's rows. Without a table, slot s has page s to itself, as a ring.
"""

import triton
import triton.language as tl

from motet.kernels.cuda.launch import prefetch

FETCH_POSITIONS = tl.constexpr(128)
"""At most this many positions of an entry are prefetched, because a whole batch shares L2."""


@triton.jit
def located(
    positions: tl.tensor,
    end: tl.tensor,
    where: tl.tuple,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """Return the offsets in the cache of those `positions` that are below `end`."""
    slot, table, strides = where
    page = slot
    if table is not None:
        page = tl.load(table + slot * strides[1] + positions // PAGE, positions < end, 0)
    return (page.to(tl.int64) * strides[0] + positions % PAGE * WIDTH)[:, None]


@triton.jit
def fetch_ahead(
    cache: tl.tensor,
    end: tl.tensor,
    where: tl.tuple,
    share: tl.tensor,
    SHARES: tl.constexpr,
    PAGE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Ask L2 for this program's share of the keys and values below `end`."""
    slot, table, strides = where
    if WIDTH % 8 == 0:
        for half in range(share, 2 * tl.cdiv(tl.minimum(end, FETCH_POSITIONS), PAGE), SHARES):
            page = slot if table is None else tl.load(table + slot * strides[1] + half // 2)
            start = cache + page.to(tl.int64) * strides[0] + half % 2 * PAGE * WIDTH
            prefetch(start, tl.minimum(end - half // 2 * PAGE, PAGE) * WIDTH)
