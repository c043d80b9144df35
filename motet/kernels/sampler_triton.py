"""`Sampler` as one kernel, which finds the top-k and top-p floors bit by bit and sorts nothing."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from motet.kernels import sampler
from motet.kernels.launch import await_inputs, compiling_ahead, launch, release_next
from motet.kernels.sampler import Draws, Sampler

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
    """Unsigned integers that compare as the floats do."""
    bits = tl.where(scores == 0, 0.0, scores).to(tl.uint32, bitcast=True)  # -0 ties with 0
    return tl.where(scores < 0, bits ^ 0xFFFFFFFF, bits | 0x80000000)


@triton.jit
def _floor(ranks: tl.tensor, weights: tl.tensor, enough: tl.tensor) -> tl.tensor:
    """The highest rank such that those at or above it weigh `enough`."""
    floor, bit = tl.full((), 0, tl.uint32), tl.full((), 1 << 31, tl.uint32)
    for _ in range(32):
        weight = tl.sum(tl.where(ranks >= (floor | bit), weights, 0))
        floor = tl.where(weight >= enough, floor | bit, floor)
        bit >>= 1
    return floor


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
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    row, column = tl.program_id(0), tl.program_id(1)
    ids = tl.arange(0, triton.next_power_of_2(VOCAB))
    await_inputs(PDL)
    slot = tl.load(slots + row)
    logits += row * logit_strides[0] + column * logit_strides[1]
    scores = tl.load(logits + ids, ids < VOCAB, -float("inf"))
    settings += slot * slot_strides[0]
    temperature, top_k, top_p = tl.load(settings), tl.load(settings + 1), tl.load(settings + 2)
    seed = tl.load(seeds + slot * slot_strides[1]).to(tl.uint64)
    step = tl.load(steps + slot * slot_strides[2]).to(tl.uint64)
    if seen is not None:
        marks = tl.load(
            seen + slot * seen_strides[0] + column * seen_strides[1] + ids, ids < VOCAB, 0
        )
        penalty = tl.load(settings + 3)
        penalised = tl.where(scores > 0, tl.div_rn(scores, penalty), scores * penalty)
        scores = tl.where(marks != 0, penalised, scores)

    if temperature > GREEDY_BELOW:
        scores = tl.div_rn(scores, temperature)
        ranks = _ordered(scores)
        floor = tl.full((), 0, tl.uint32)
        if (top_k > 0) & (top_k < VOCAB):
            floor = _floor(ranks, 1, top_k.to(tl.int32))
        if top_p < 1:
            chances = tl.where(ranks >= floor, tl.exp(scores - tl.max(scores)), 0.0)
            floor = _floor(ranks, chances, top_p * tl.sum(chances))
        key = _mix(_mix(seed) + (step + 1) * GOLDEN)
        counters = ((channel + column).to(tl.uint64) << 32) + ids.to(tl.uint64)
        bits = (_mix(key + counters * GOLDEN) >> 41).to(tl.int32)
        gumbel = -tl.log(-tl.log((bits.to(tl.float32) + 0.5) * 2.0**-23))
        scores = tl.where(ranks >= floor, scores + gumbel, -float("inf"))
    chosen = tl.min(tl.where(scores == tl.max(scores), ids, VOCAB - 1))

    tl.store(out + row * out_stride + column, chosen)
    if table is not None:
        d = tl.arange(0, triton.next_power_of_2(WIDTH))
        found = tl.load(table + chosen * WIDTH + d, d < WIDTH)
        tl.store(embedded + row * WIDTH + d, found, d < WIDTH)


class TritonSampler(Sampler):
    def __call__(
        self, logits: Tensor, draws: Draws, channel: int, seen: Tensor | None = None
    ) -> Tensor:
        out = logits.new_empty(logits.shape[:2], dtype=torch.int32)
        self._launch(logits, draws, channel, seen, out, None, None)
        return out

    def and_embed(
        self, logits: Tensor, draws: Draws, channel: int, out: Tensor, table: Tensor
    ) -> Tensor:
        embedded = table.new_empty(len(logits), table.shape[1])
        self._launch(logits[:, None], draws, channel, None, out, table, embedded)
        return embedded

    def _launch(
        self,
        logits: Tensor,
        draws: Draws,
        channel: int,
        seen: Tensor | None,
        out: Tensor,
        table: Tensor | None,
        embedded: Tensor | None,
    ) -> None:
        if compiling_ahead():
            out.zero_()  # callers index with it, so it must not be junk
        by_slot = (draws.settings, draws.seeds, draws.steps)
        launch(
            _sample,
            logits.shape[:2],
            *(logits, logits.stride()[:2], seen, None if seen is None else seen.stride()[:2]),
            *(out, out.stride(0), draws.slots.contiguous(), *by_slot),
            *(tuple(field.stride(0) for field in by_slot), channel, table, embedded),
            WIDTH=0 if table is None else table.shape[1],
            VOCAB=logits.shape[2],
            num_warps=8,
        )
