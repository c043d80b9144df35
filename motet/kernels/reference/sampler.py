"""Choosing codes: a pure function of (seed, step, channel, logits) and the row's own settings."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor

GREEDY_BELOW = 1e-5
"""A temperature up to this takes the arg-max, the lowest id on a tie."""

NOISE_AHEAD = 16

# SplitMix64's constants, as signed integers.
GOLDEN, MIX_1, MIX_2 = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15


@dataclass(frozen=True)
class SamplingBatch:
    """The streams that sample. All fields but `slots` are indexed by slot, and may be strided."""

    slots: Tensor  # [batch] int32
    settings: Tensor  # [slots, 4] float32: temperature, top-k (0 is off), top-p, penalty
    seeds: Tensor  # [slots] int64
    steps: Tensor  # [slots] int32

    @cached_property
    def columns(self) -> tuple[Tensor, ...]:
        """The four settings of this batch, each [batch, 1, 1]."""
        return self.settings[self.slots, None, None].unbind(3)

    @cached_property
    def keys(self) -> Tensor:
        return _mix(_mix(self.seeds[self.slots]) + (self.steps[self.slots].long() + 1) * GOLDEN)

    @cached_property
    def _noises(self) -> dict[tuple[int, int], Tensor]:
        return {}

    def noise(self, channel: int, count: int, vocab: int) -> Tensor:
        """Gumbel noise [batch, count, vocab], made a few channels ahead for the calls to come."""
        if (channel, vocab) not in self._noises or count > 1:
            ahead = NOISE_AHEAD if count == 1 and channel else count
            channels = torch.arange(channel, channel + ahead, device=self.slots.device)[:, None]
            counters = (channels << 32) + torch.arange(vocab, device=self.slots.device)
            bits = _mix(self.keys[:, None, None] + counters * GOLDEN) >> 41 & (1 << 23) - 1
            gumbel = -(-((bits.float() + 0.5) / (1 << 23)).log()).log()
            if count > 1:
                return gumbel
            self._noises.update({(channel + i, vocab): g for i, g in enumerate(gumbel.split(1, 1))})
        return self._noises[channel, vocab]


class Ending(NamedTuple):
    """The id that ends a stream. It is barred until the stream has done `least_steps`."""

    id: int
    least_steps: int


def _mix(z: Tensor) -> Tensor:
    z = (z ^ (z >> 30) & (1 << 34) - 1) * MIX_1  # masked, since torch's shift keeps the sign
    return (z ^ (z >> 27) & (1 << 37) - 1) * MIX_2


class Sampler:
    """Penalty, temperature, top-k, top-p, then Gumbel-max with counter-based noise.

    Ties with the last kept score are kept. Bar an id by giving it a logit of -inf. Whatever the
    logits hold, NaN included, the result is a valid id.
    """

    def __call__(
        self, logits: Tensor, sampling: SamplingBatch, channel: int, seen: Tensor | None = None
    ) -> Tensor:
        """Sample [batch, n] int32 from [batch, n, vocab] float32, for channels from `channel` up.

        `seen` is [slots, n, vocab] uint8, and marks the ids that the penalty applies to. It and
        `logits` may be strided in all but the last axis.
        """
        temperature, top_k, top_p, penalty = sampling.columns
        batch, n, vocab = logits.shape
        if seen is not None:
            penalised = torch.where(logits > 0, logits / penalty, logits * penalty)
            logits = torch.where(seen[sampling.slots] != 0, penalised, logits)
        scores = logits / temperature.clamp(min=GREEDY_BELOW)

        ranked = scores.sort(descending=True).values
        last = torch.where(top_k > 0, top_k, vocab).clamp(max=vocab).long() - 1
        floor = ranked.gather(2, last.expand(batch, n, 1))
        if (top_p < 1).any():
            chances = ranked.masked_fill(ranked < floor, -torch.inf).softmax(2)
            kept = (ranked >= floor) & ((chances.cumsum(2) - chances < top_p) | (top_p >= 1))
            floor = ranked.masked_fill(~kept, torch.inf).amin(2, keepdim=True)

        noisy = (scores + sampling.noise(channel, n, vocab)).masked_fill_(
            scores < floor, -torch.inf
        )
        return torch.where(temperature <= GREEDY_BELOW, logits, noisy).argmax(2).int()

    def and_embed(
        self, logits: Tensor, sampling: SamplingBatch, channel: int, out: Tensor, table: Tensor
    ) -> Tensor:
        """Sample from [batch, vocab] into the strided `out` [batch], and give `table[out]`."""
        out.copy_(self(logits[:, None], sampling, channel)[:, 0])
        return table[out]

    def lead(
        self,
        logits: Tensor,
        sampling: SamplingBatch,
        seen: Tensor,
        ending: Ending,
        out: Tensor,
        table: Tensor,
    ) -> Tensor:
        """Do as `and_embed` for channel 0, whose ids are penalised and can end the stream.

        The sampled id is marked in `seen` [slots, 1, vocab]. `logits` may be overwritten.
        """
        too_early = sampling.steps[sampling.slots] < ending.least_steps
        logits[:, ending.id].masked_fill_(too_early, -torch.inf)
        out.copy_(self(logits[:, None], sampling, 0, seen)[:, 0])
        seen[sampling.slots, 0, out] = seen.new_ones(())
        return table[out]
