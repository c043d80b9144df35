"""`Sampler` for CPUs. It finds the cuts of top-k and top-p by bisection, and so sorts nothing."""

import math

import torch
from torch import Tensor

from motet.kernels.cpu.jit.compiler import Bytes, Floats, Int, Ints, Kernel, Longs
from motet.kernels.cpu.jit.functions import exp, log, maximum
from motet.kernels.cpu.jit.language import (
    F32,
    I32,
    Pointer,
    Value,
    Variable,
    constant,
    span,
    vectors,
    when,
    where,
    zeros,
)
from motet.kernels.cpu.jit.program import empty, launch
from motet.kernels.reference.sampler import (
    GOLDEN,
    GREEDY_BELOW,
    MIX_1,
    MIX_2,
    Sampler,
    SamplingBatch,
)


class _Sample:
    logits: Floats
    row_stride: Int
    channel_stride: Int
    channels: Int
    first_channel: Int
    vocab: Int
    slots: Ints
    settings: Floats
    settings_stride: Int
    seeds: Longs
    seeds_stride: Int
    steps: Ints
    steps_stride: Int
    seen: Bytes
    seen_slot_stride: Int
    seen_channel_stride: Int
    scratch: Floats
    """[tasks, 2, vocab], for the scores and their weights."""
    ids: Ints
    ids_stride: Int
    table: Floats
    width: Int
    embedded: Floats


def _mix(z: Value) -> Value:
    z = (z ^ (z >> 30)) * MIX_1
    return (z ^ (z >> 27)) * MIX_2


def _weight_from(floor: Value, scores: Pointer, weights: Pointer, vocab: Value) -> Value:
    """Add up the weights of the scores that are at least `floor`."""
    total = Variable(zeros())
    for part in vectors(vocab):
        total.value += where(scores[part] >= floor, weights[part], 0.0)
    return total.value.reduce()


def _floor_for(weight: Value, scores: Pointer, weights: Pointer, vocab: Value) -> Value:
    """Find the highest floor that keeps this much weight. It is built bit by bit, from the top.

    For top-k each weight is 1, and for top-p it is the score's unnormalised probability. If nothing
    can be cut, the result is NaN, which keeps every score because none compares as below it.
    """

    def as_float(rank: Value) -> Value:
        return where(rank >= 1 << 31, rank - (1 << 31), ~rank).to(I32).view(F32)

    rank = Variable(0)  # among all floats, in rising order
    for bit in span(32):
        higher = rank.value | (constant(1 << 31) >> bit)
        is_enough = _weight_from(as_float(higher), scores, weights, vocab) >= weight
        rank.value = where(is_enough, higher, rank.value)
    return as_float(rank.value)


@Kernel
def sample(a: _Sample, task: Value) -> None:
    """Sample one channel of one row: penalty, temperature, top-k, top-p, and then Gumbel-max."""
    row, channel = task // a.channels, task % a.channels
    slot, logits = a.slots[row], a.logits + row * a.row_stride + channel * a.channel_stride
    temperature, top_k, top_p, penalty = (
        a.settings[slot * a.settings_stride + i] for i in range(4)
    )
    seen = a.seen + slot * a.seen_slot_stride + channel * a.seen_channel_stride
    scores = a.scratch + 2 * task * a.vocab
    weights, is_random = scores + a.vocab, temperature > GREEDY_BELOW

    highest = Variable(-math.inf)
    for index in span(a.vocab):
        logit = Variable(logits[index])
        with when(a.seen.is_given), when(seen[index].differs_from(0)):
            logit.value = where(logit.value > 0.0, logit.value / penalty, logit.value * penalty)
        scores[index] = score = logit.value / where(is_random, temperature, 1.0)
        weights[index], highest.value = 1.0, maximum(highest.value, score)

    floor = Variable(where(is_random, -math.inf, highest.value))
    with when(is_random & (top_k > 0.0) & (top_k < a.vocab.to(F32))):
        floor.value = _floor_for(top_k, scores, weights, a.vocab)
    with when(is_random & (top_p < 1.0)):
        for part in vectors(a.vocab):
            weights[part] = where(
                scores[part] < floor.value, 0.0, exp(scores[part] - highest.value)
            )
        total = _weight_from(constant(-math.inf), scores, weights, a.vocab)
        floor.value = _floor_for(total * top_p, scores, weights, a.vocab)

    seed, step = a.seeds[slot * a.seeds_stride], a.steps[slot * a.steps_stride]
    key = _mix(_mix(seed) + (step + 1) * GOLDEN)
    best, chosen = Variable(-math.inf), Variable(0)
    for index in span(a.vocab):
        with when(~(scores[index] < floor.value)):
            bits = _mix(key + (((a.first_channel + channel) << 32) + index) * GOLDEN) >> 41
            gumbel = -log(-log((bits.to(F32) + 0.5) / (1 << 23)))
            noisy = scores[index] + where(is_random, gumbel, 0.0)
            with when(noisy > best.value):
                best.value, chosen.value = noisy, index
    a.ids[row * a.ids_stride + channel] = chosen.value

    with when(a.table.is_given):
        for part in vectors(a.width):
            (a.embedded + row * a.width)[part] = (a.table + chosen.value * a.width)[part]


class CompiledSampler(Sampler):
    def __call__(
        self, logits: Tensor, sampling: SamplingBatch, channel: int, seen: Tensor | None = None
    ) -> Tensor:
        ids = empty(*logits.shape[:2], dtype=torch.int32)
        slot_stride, channel_stride = (0, 0) if seen is None else seen.stride()[:2]
        strides = {"seen_slot_stride": slot_stride, "seen_channel_stride": channel_stride}
        self._launch(logits, sampling, channel, ids, seen=seen, **strides)
        return ids

    def and_embed(
        self, logits: Tensor, sampling: SamplingBatch, channel: int, out: Tensor, table: Tensor
    ) -> Tensor:
        assert table.is_contiguous()
        embedded = empty(len(logits), width := table.shape[1])
        lookup: dict[str, Tensor | int] = {"table": table, "width": width, "embedded": embedded}
        self._launch(logits[:, None], sampling, channel, out[:, None], **lookup)
        return embedded

    def _launch(
        self,
        logits: Tensor,
        sampling: SamplingBatch,
        channel: int,
        ids: Tensor,
        **more: Tensor | int | None,
    ) -> None:
        batch, channels, vocab = logits.shape
        launch(
            sample,
            batch * channels,
            logits=logits,
            row_stride=logits.stride(0),
            channel_stride=logits.stride(1),
            channels=channels,
            first_channel=channel,
            vocab=vocab,
            slots=sampling.slots,
            settings=sampling.settings,
            settings_stride=sampling.settings.stride(0),
            seeds=sampling.seeds[:, None],
            seeds_stride=sampling.seeds.stride(0),
            steps=sampling.steps[:, None],
            steps_stride=sampling.steps.stride(0),
            scratch=empty(batch * channels, 2, vocab),
            ids=ids,
            ids_stride=ids.stride(0),
            **more,
        )
