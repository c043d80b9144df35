"""`Attention` for CPUs, in two kernels. The first writes the cache, and the second reads it."""

import math
from collections.abc import Iterator

from torch import Tensor

from motet.kernels.cpu.jit.compiler import Float, Floats, Int, Ints, Kernel
from motet.kernels.cpu.jit.functions import exp, maximum, minimum, multiply_add, sqrt
from motet.kernels.cpu.jit.language import (
    F32,
    I64,
    Part,
    Value,
    Variable,
    local_array,
    span,
    target,
    vectors,
    when,
    where,
    zeros,
)
from motet.kernels.cpu.jit.program import empty, items_of_task, items_per_task, launch
from motet.kernels.cpu.linear import inverse_rms
from motet.kernels.reference.attention import Attention
from motet.kernels.rows import Rows

TYPICAL_KEYS = 64
"""Tasks are sized as if each query saw this many keys. Only the kernel knows the real number."""


class _Attention:
    qkv: Floats
    qkv_stride: Int
    queries: Floats
    """[rows, heads, head_dim], after the norm and RoPE."""
    out: Floats
    cache: Floats
    page_stride: Int
    page_size: Int
    table: Ints
    table_stride: Int
    slots: Ints
    positions: Ints
    rate: Int
    window: Int
    heads: Int
    kv_heads: Int
    head_dim: Int
    rope: Floats
    query_gain: Floats
    key_gain: Floats
    eps: Float
    items: Int
    """An item is one row's key head, with the query heads that share it."""
    task_items: Int


def _items(a: _Attention, task: Value) -> Iterator[tuple[Value, Value, Value, Value]]:
    """Loop over a task's items, and give each one's row, key head, slot and position."""
    rows = a.items // a.kv_heads
    for item in items_of_task(task, a.task_items, a.items):
        row, kv_head = item % rows, item // rows  # Neighbouring rows often read the same keys.
        entry = row // a.rate
        yield row, kv_head, a.slots[entry], a.positions[entry] * a.rate + row % a.rate


def _key_offset(a: _Attention, slot: Value, position: Value, kv_head: Value) -> Value:
    """Find a key in the cache. Without a page table, each slot has one page, used as a ring."""
    page = Variable(slot)
    with when(a.table.is_given):
        page.value = a.table[slot * a.table_stride + position // a.page_size]
    within = position % a.page_size * a.kv_heads + kv_head
    return page.value * a.page_stride + within * a.head_dim


def _values(a: _Attention) -> Floats:
    """Give the cache, moved so that a key's offset finds its value."""
    return a.cache + a.page_size * a.kv_heads * a.head_dim


def _rotate(a: _Attention, x: Floats, gain: Floats, position: Value, out: Floats) -> None:
    """Apply the head norm, if there is one, and RoPE."""
    half, angles, factor = a.head_dim // 2, a.rope + position * a.head_dim, Variable(1.0)
    with when(gain.is_given):
        factor.value = inverse_rms(x, a.head_dim, a.eps)
    for part in vectors(half):
        first, second = Variable(x[part]), Variable((x + half)[part])
        with when(gain.is_given):
            first.value *= gain[part] * factor.value
            second.value *= (gain + half)[part] * factor.value
        cos, sin = angles[part], (angles + half)[part]
        out[part] = first.value * cos - second.value * sin
        (out + half)[part] = second.value * cos + first.value * sin


@Kernel
def write_cache(a: _Attention, task: Value) -> None:
    """Rotate the queries into `queries`, and store the rotated keys and the values in the cache."""
    group = a.heads // a.kv_heads
    for row, kv_head, slot, position in _items(a, task):
        qkv, at = a.qkv + row * a.qkv_stride, _key_offset(a, slot, position, kv_head)
        for head in span((kv_head + 1) * group, start=kv_head * group):
            query = a.queries + (row * a.heads + head) * a.head_dim
            _rotate(a, qkv + head * a.head_dim, a.query_gain, position, query)
        key = qkv + (a.heads + kv_head) * a.head_dim
        _rotate(a, key, a.key_gain, position, a.cache + at)
        for part in vectors(a.head_dim):
            (_values(a) + at)[part] = (key + a.kv_heads * a.head_dim)[part]


@Kernel
def attend(a: _Attention, task: Value) -> None:
    """Attend to the cache with an online softmax, one vector of scores at a time."""
    width, group = target().width, a.heads // a.kv_heads
    offsets, scores, every = local_array(I64, width), local_array(F32, width), Part(0, width)
    scale = 1.0 / sqrt(a.head_dim.to(F32))
    for row, kv_head, slot, position in _items(a, task):
        oldest = where(a.window > 0, maximum(position + 1 - a.window, 0), 0)
        for head in span((kv_head + 1) * group, start=kv_head * group):
            query, out = (each + (row * a.heads + head) * a.head_dim for each in (a.queries, a.out))
            highest, mass = Variable(-math.inf), Variable(0.0)
            for part in vectors(a.head_dim):
                out[part] = 0.0
            for first in span(position + 1, start=oldest, step=width):
                count = minimum(position + 1 - first, width)
                scores[every] = -math.inf
                for index in span(count):
                    offsets[index] = at = _key_offset(a, slot, first + index, kv_head)
                    products = Variable(zeros())
                    for part in vectors(a.head_dim):
                        (_values(a) + at + part.start).prefetch()
                        key = (a.cache + at)[part]
                        products.value = multiply_add(query[part], key, products.value)
                    scores[index] = products.value.reduce() * scale
                new_highest = maximum(highest.value, scores[every].reduce(maximum))
                fading, highest.value = exp(highest.value - new_highest), new_highest
                scores[every] = weights = exp(scores[every] - new_highest)
                mass.value = mass.value * fading + weights.reduce()
                for part in vectors(a.head_dim):
                    mixed = Variable(out[part] * fading)
                    for index in span(count):
                        value = (_values(a) + offsets[index])[part]
                        mixed.value = multiply_add(value, scores[index], mixed.value)
                    out[part] = mixed.value
            for part in vectors(a.head_dim):
                out[part] /= mass.value


class CompiledAttention(Attention):
    def __call__(self, qkv: Tensor, cache: Tensor, rows: Rows) -> Tensor:
        width, items = self.heads * self.head_dim, len(qkv) * self.kv_heads
        queries, out = empty(len(qkv), width), empty(len(qkv), width)
        item_values = width // self.kv_heads
        for kernel, work in ((write_cache, 32), (attend, 8 * TYPICAL_KEYS)):
            task_items = items_per_task(items, work * item_values)
            launch(
                kernel,
                math.ceil(items / task_items),
                qkv=qkv,
                qkv_stride=qkv.stride(0),
                queries=queries,
                out=out,
                cache=cache,
                page_stride=cache.stride(0),
                page_size=cache.shape[2],
                table=rows.table,
                table_stride=None if rows.table is None else rows.table.stride(0),
                slots=rows.slots,
                positions=rows.positions,
                rate=self.rate,
                window=self.window,
                heads=self.heads,
                kv_heads=self.kv_heads,
                head_dim=self.head_dim,
                rope=self.rope,
                query_gain=self.norm.query if self.norm else None,
                key_gain=self.norm.key if self.norm else None,
                eps=self.norm.eps if self.norm else None,
                items=items,
                task_items=task_items,
            )
        return out
