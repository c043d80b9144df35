"""The half of the model interface that runs on the device: the step, the codec, the encoder."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from motet.kernels.reference.bookkeeping import Bookkeeping, Outcome, Progress
from motet.kernels.reference.sampler import SamplingBatch
from motet.kernels.rows import Frames, Rows, StateLayout
from motet.models.clip_encoder import ClipEncoder
from motet.models.layers.decoder import Decoder
from motet.models.placement import HOST
from motet.models.prompt import Prompt, Sampling
from motet.models.slots import Field, Record, Slots


@dataclass(frozen=True)
class Batch:
    """One step's input. The first rows decode and sample; the others only prefill the cache."""

    rows: Rows
    ids: Tensor  # [rows, columns] int32
    decode: Tensor  # [batch] int32: the slots of the rows that sample; padding has the spare slot
    slots: Slots
    cache: Sequence[Tensor]  # one for each layer
    pages: Tensor | None = None
    """[rows] int32: each row's page, if the table of `rows` may not have it yet."""


class Model(ABC):
    """A family's autoregressive step. It never branches on a tensor, or copies one to the host.

    The step may run once more on a slot that is done. It also runs for padding rows on the spare
    slot, whose record starts as zeros and is written by many rows at once. In both cases, every
    index must stay within bounds.
    """

    backbone: Decoder
    bookkeeping: Bookkeeping
    columns: int
    codebooks: int
    own_fields: Sequence[Field] = ()
    """What the family keeps in a slot, besides the `fields` that all have."""

    @property
    def fields(self) -> list[Field]:
        return [
            ("seed", np.int64, ()),
            ("main", np.float32, (4,)),
            ("secondary", np.float32, (4,)),
            ("step", np.int32, ()),  # steps done before this one
            ("row", np.int32, (self.columns,)),
            *self.own_fields,
        ]

    def admit(self, record: Record, prompt: Prompt, sampling: Sampling) -> None:
        """Fill in a new request's record, which starts as zeros. A family adds its own fields."""
        record["seed"] = sampling.seed
        for name, params in (("main", sampling.main), ("secondary", sampling.secondary)):
            # Bounded so that float32 turns none of them into zero, or into too large an integer.
            top_p, penalty = max(params.top_p, 1e-6), max(params.repetition_penalty, 1e-6)
            record[name] = params.temperature, min(params.top_k, 1 << 24), top_p, penalty

    @abstractmethod
    def embed(self, ids: Tensor, slot: Tensor, slots: Slots) -> Tensor:
        """Turn ids [rows, columns] into [rows, hidden]. `slot` [rows] has each row's slot."""

    @abstractmethod
    def sample(self, hidden: Tensor, slot: Tensor, slots: Slots) -> Outcome:
        """Sample the next row from the backbone's output [batch, hidden], after its final norm."""

    def step(self, batch: Batch) -> Tensor:
        """Run one step, and return [batch, columns + codebooks + 3] int32.

        Those are the fields of an `Outcome`, and a flag that is set if the output was NaN.
        """
        rows, slots, slot = batch.rows, batch.slots, batch.decode
        progress, page_size = Progress(slots["row"], slots["step"]), batch.cache[0].shape[2]
        ids = self.bookkeeping.begin(progress, batch.ids, rows, batch.pages, page_size)
        x = self.backbone(self.embed(ids, rows.slots, slots), rows, batch.cache)
        hidden = self.backbone.norm(x.values[: len(slot)])
        return self.bookkeeping.end(progress, slot, self.sample(hidden, slot, slots), hidden[:, 0])


def sampling_batch(stage: str, slot: Tensor, slots: Slots) -> SamplingBatch:
    """Describe a batch to the sampler, with the settings of the `main` or `secondary` stage."""
    return SamplingBatch(slot, slots[stage], slots["seed"], slots["step"])


class Codec(ABC):
    """A streaming decoder: for any chunking, its output equals a whole decode."""

    layout: StateLayout
    dtype: torch.dtype
    frame_values: int
    """The number of values in one frame of its largest activation. The engine sizes its workspace
    by this."""
    lag: int = 0
    """The output of a codec that looks ahead is late by this many samples. The vocoder drops them
    at the start, and feeds frames of zeros past `Frames.totals` to get the last samples."""

    @abstractmethod
    def decode(self, codes: Tensor, frames: Frames) -> Tensor:
        """Turn [entries, codebooks] int32 into [entries, hop] float32, with no copy to the host."""


@dataclass(frozen=True)
class Loaded:
    model: Model
    codec: Codec
    encode: ClipEncoder | None = None
    """Only a checkpoint that clones has one."""
    encoder_device: torch.device = HOST
    """Where `encode` keeps its weights and runs."""
