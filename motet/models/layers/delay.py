"""The delay pattern on the device: one head samples a row of N codes, and N rows make a frame.

Codebook j runs j rows late, so a frame is a diagonal of the last N rows:

    row     0   1   2   3
    cb 0    A0  B0  C0  D0
    cb 1    .   A1  B1  C1
    cb 2    .   .   A2  B2      row 2 completes frame A, row 3 frame B

Each family decides for itself what fills the corners, and when to stop.
"""

import numpy as np
import torch
from torch import Tensor

from motet.kernels.reference.sampler import SamplingBatch
from motet.models.placement import Placement
from motet.models.prompt import Ids
from motet.models.slots import Field, Record, Slots


class DelayedCodebooks:
    """Samples rows in the delay pattern, and assembles frames from them.

    Ids below `codes` are sound. The others are markers, which the repetition penalty ignores. The
    head may have logits for some markers, and a row may hold one more id than the head has.
    """

    def __init__(self, head: Tensor, codes: int, placement: Placement) -> None:
        """`head` is [codebooks, vocab, hidden]."""
        self.count, self._vocab, _ = head.shape
        self._codes = codes
        self._head = placement.linear(head.flatten(0, 1), fp32_out=True)
        self._sampler = placement.kernels.sampler()
        self._columns = torch.arange(self.count, device=placement.device)
        self.fields: list[Field] = [
            ("recent", np.int32, (self.count, self.count)),  # the last rows, oldest first
            ("seen", np.uint8, (self.count, self._vocab + 1)),
        ]

    def resume(self, record: Record, rows: Ids) -> None:
        """Start a request as if it had sampled these rows [at least `count`, codebooks]."""
        record["recent"] = rows[-self.count :]
        record["seen"][np.arange(self.count), rows] = rows < self._codes

    def sample(
        self, hidden: Tensor, sampling: SamplingBatch, slots: Slots, channel: int = 0
    ) -> Tensor:
        """Sample each codebook on its own: [batch, hidden] gives [batch, codebooks] int32."""
        logits = self._head(hidden).unflatten(1, (self.count, self._vocab))
        return self._sampler(logits, sampling, channel, slots["seen"][..., : self._vocab])

    def push(self, row: Tensor, slot: Tensor, slots: Slots) -> Tensor:
        """Record a step's final `row` [batch, codebooks], and give the frame that it completes."""
        slot = slot.long()
        slots["seen"][slot[:, None], self._columns, row] = (row < self._codes).view(torch.uint8)
        recent = torch.cat([slots["recent"][slot, 1:], row[:, None]], dim=1)
        slots["recent"][slot] = recent
        return recent.diagonal(dim1=1, dim2=2)
