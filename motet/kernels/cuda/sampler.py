"""Implements `Sampler` as one kernel. It sorts nothing, and makes its noise ahead of the logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from motet.kernels.cuda.launch import await_inputs, compiling_ahead, computed, launch, release_next
from motet.kernels.reference import sampler
from motet.kernels.reference.sampler import Ending, Sampler, SamplingBatch

GREEDY_BELOW = tl.constexpr(sampler.GREEDY_BELOW)
GOLDEN = tl.constexpr(sampler.GOLDEN % 2**64)
MIX_1 = tl.constexpr(sampler.MIX_1 % 2**64)
MIX_2 = tl.constexpr(sampler.MIX_2 % 2**64)


@triton.jit
def _mix(z: tl.tensor) -> tl.tensor:
    z = (z ^ (z >> 30)) * MIX_1
    return (z ^ (z >> 27)) * MIX_2


@triton.jit
def _ordered(scores: tl.tensor) -> tl.tensor:
    """Map floats to unsigned integers that have the same order. These are called ranks."""
    bits = tl.where(scores == 0, 0.0, scores).to(tl.uint32, bitcast=True)  # -0 ties with 0
    return tl.where(scores < 0, bits ^ 0xFFFFFFFF, bits | 0x80000000)


@triton.jit
def _floor(ranks: tl.tensor, top_k: tl.tensor) -> tl.tensor:
    """Find a rank that only the `top_k` highest reach, and those that tie with the last of them."""
    floor, bit = tl.full((), 0, tl.uint32), tl.full((), 1 << 31, tl.uint32)
    while bit != 0:
        count = tl.sum((ranks >= (floor | bit)).to(tl.int32))
        floor = tl.where(count >= top_k, floor | bit, floor)
        bit = tl.where(count == top_k, 0, bit >> 1)
    return floor


@triton.jit
def _tally(weight: tl.tensor, bid: tl.tensor, more: tl.tensor, other: tl.tensor) -> tl.tuple:
    return weight + more, tl.maximum(bid, other)


@triton.jit
def _wins(noisy: tl.tensor, scores: tl.tensor, weights: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Mark the highest `noisy` among the ids whose betters by score weigh less than `limit`.

    With weights of 1 that is top-k, and with the ids' chances it is top-p. An id that weighs
    nothing cannot win.

    If the highest of all has too much weight above it, the winner is one of those ids, and the
    search repeats on them. The noise does not depend on the rank, so on average each round divides
    their number by e or more.
    """
    ranks = _ordered(scores)
    bids = _ordered(noisy).to(tl.uint64) << 32 | ranks.to(tl.uint64)
    best = tl.max(tl.where(weights > 0, bids, 0))
    rejected = tl.full((), True, tl.int1)
    while rejected:
        above = ranks > best.to(tl.uint32)
        tally = tl.where(above, weights, 0.0), tl.where(above, bids, 0)
        weight, better = tl.reduce(tally, 0, _tally)
        rejected = (weight >= limit) & (weight > 0)
        best = tl.where(rejected, better, best)
    return bids == best


@triton.jit(
    do_not_specialize=["out", "out_stride", "slots", "settings", "seeds", "steps", "channel"]
)
def _sample(
    logits: tl.tensor,
    logit_strides: tl.tuple,
    seen: tl.tensor,
    seen_strides: tl.tuple,
    out: tl.tensor,
    out_stride: tl.tensor,
    slots: tl.tensor,
    settings: tl.tensor,
    seeds: tl.tensor,
    steps: tl.tensor,
    slot_strides: tl.tuple,
    channel: tl.tensor,
    table: tl.tensor,
    embedded: tl.tensor,
    WIDTH: tl.constexpr,
    VOCAB: tl.constexpr,
    END: tl.constexpr,
    LEAST_STEPS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """END and LEAST_STEPS are the `Ending` of `Sampler.lead`, and None for the other methods."""
    release_next(PDL)
    row, column = tl.program_id(0), tl.program_id(1)
    ids = tl.arange(0, triton.next_power_of_2(VOCAB))
    slot = tl.load(slots + row)
    settings += slot * slot_strides[0]
    temperature, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    top_k = tl.where(top_k > 0, tl.minimum(top_k, VOCAB), VOCAB).to(tl.int32)
    seed = tl.load(seeds + slot * slot_strides[1]).to(tl.uint64)
    step = tl.load(steps + slot * slot_strides[2]).to(tl.uint64)
    key = _mix(_mix(seed) + (step + 1) * GOLDEN)
    counters = ((channel + column).to(tl.uint64) << 32) + ids.to(tl.uint64)
    bits = (_mix(key + counters * GOLDEN) >> 41).to(tl.int32)
    noise = computed(-tl.log(-tl.log((bits.to(tl.float32) + 0.5) * 2.0**-23)), PDL)
    await_inputs(PDL)

    logits += row * logit_strides[0] + column * logit_strides[1]
    scores = tl.load(logits + ids, ids < VOCAB, -float("inf"))
    if END is not None:
        scores = tl.where((ids == END) & (step < LEAST_STEPS), -float("inf"), scores)
    if seen is not None:
        seen += slot * seen_strides[0] + column * seen_strides[1]
        marks = tl.load(seen + ids, ids < VOCAB, 0)
        penalty = tl.load(settings + 3)
        penalised = tl.where(scores > 0, tl.div_rn(scores, penalty), scores * penalty)
        scores = tl.where(marks != 0, penalised, scores)

    noisy, weights, limit = scores, tl.full(scores.shape, 1, tl.float32), top_k.to(tl.float32)
    if temperature > GREEDY_BELOW:
        scores = tl.div_rn(scores, temperature)
        noisy = scores + noise
        if top_p < 1:
            ranks = _ordered(scores)
            weights = tl.where(ranks >= _floor(ranks, top_k), tl.exp(scores - tl.max(scores)), 0.0)
            limit = top_p * tl.sum(weights)
    chosen = tl.min(tl.where(_wins(noisy, scores, weights, limit), ids, VOCAB - 1))

    tl.store(out + row * out_stride + column, chosen)
    if END is not None:
        tl.store(seen + chosen, 1)
    if table is not None:
        d = tl.arange(0, triton.next_power_of_2(WIDTH))
        found = tl.load(table + chosen * WIDTH + d, d < WIDTH)
        tl.store(embedded + row * WIDTH + d, found, d < WIDTH)


class TritonSampler(Sampler):
    def __call__(
        self, logits: Tensor, sampling: SamplingBatch, channel: int, seen: Tensor | None = None
    ) -> Tensor:
        out = logits.new_empty(logits.shape[:2], dtype=torch.int32)
        self._launch(logits, sampling, channel, seen, out, None, None)
        return out

    def and_embed(
        self, logits: Tensor, sampling: SamplingBatch, channel: int, out: Tensor, table: Tensor
    ) -> Tensor:
        embedded = table.new_empty(len(logits), table.shape[1])
        self._launch(logits[:, None], sampling, channel, None, out, table, embedded)
        return embedded

    def lead(
        self,
        logits: Tensor,
        sampling: SamplingBatch,
        seen: Tensor,
        ending: Ending,
        out: Tensor,
        table: Tensor,
    ) -> Tensor:
        embedded = table.new_empty(len(logits), table.shape[1])
        self._launch(logits[:, None], sampling, 0, seen, out, table, embedded, ending)
        return embedded

    def _launch(
        self,
        logits: Tensor,
        sampling: SamplingBatch,
        channel: int,
        seen: Tensor | None,
        out: Tensor,
        table: Tensor | None,
        embedded: Tensor | None,
        ending: Ending | None = None,
    ) -> None:
        if compiling_ahead():
            out.zero_()  # the kernel will not run, and callers use the result as an index
        by_slot = (sampling.settings, sampling.seeds, sampling.steps)
        launch(
            _sample,
            logits.shape[:2],
            *(logits, logits.stride()[:2], seen, None if seen is None else seen.stride()[:2]),
            *(out, out.stride(0), sampling.slots.contiguous(), *by_slot),
            *(tuple(field.stride(0) for field in by_slot), channel, table, embedded),
            WIDTH=0 if table is None else table.shape[1],
            VOCAB=logits.shape[2],
            END=ending and ending.id,
            LEAST_STEPS=ending and ending.least_steps,
            num_warps=8,
        )
