"""The code predictor: a small decoder that runs once for each code after a frame's first."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from motet.kernels.reference.linear import Hidden
from motet.kernels.reference.sampler import SamplingBatch
from motet.kernels.rows import Rows
from motet.models.checkpoint import Weights
from motet.models.layers.decoder import Decoder, DecoderConfig
from motet.models.placement import Placement


class Predictor:
    """`tables` are the embeddings of all the codebooks, at the talker's width."""

    def __init__(
        self,
        config: Mapping[str, Any],
        tables: Sequence[Tensor],
        weights: Weights,
        placement: Placement,
    ) -> None:
        c = DecoderConfig.read(config, positions=len(tables))
        self.decoder = Decoder(c, weights.under("model"), placement)
        self.sampler = placement.kernels.sampler()
        self.project = None
        if (width := tables[0].shape[1]) != c.hidden:
            weight = weights.take("small_to_mtp_projection.weight", c.hidden, width)
            bias = weights.take("small_to_mtp_projection.bias", c.hidden)
            self.project = placement.linear(weight, bias)
            tables = [F.linear(table, weight, bias) for table in tables]  # once, not in every pass
        self.tables = [table.to(placement.dtype) for table in tables]
        # A later pass's input is one code, so its first matmul can be looked up beside it.
        qkv = self.decoder.layers[0].qkv
        self.tables[1:-1] = (torch.cat([table, qkv(table)], dim=1) for table in self.tables[1:-1])
        heads = (
            weights.take(f"lm_head.{i}.weight", config["vocab_size"], c.hidden)
            for i in range(len(tables) - 1)
        )
        norm = self.decoder.norm.weight
        self.heads = [
            placement.linear(head, norm=norm, rms_eps=c.eps, fp32_out=True) for head in heads
        ]
        self._passes: dict[int, list[Rows]] = {}
        self._replay = placement.kernels.replay()

    def __call__(
        self, hidden: Tensor, first: Tensor, codes: Tensor, sampling: SamplingBatch
    ) -> None:
        """Fill in `codes[:, 1:]`. `first` is the entry of `tables[0]` for each first code."""
        batch, groups = codes.shape
        config = self.decoder.config
        cache = hidden.new_empty(config.layers, batch, *config.page_shape(groups)).unbind()
        x = torch.cat([self.project(hidden) if self.project else hidden, first])
        self._replay(self._run_passes, x, cache, codes, sampling)

    def _run_passes(
        self, x: Tensor, cache: Sequence[Tensor], codes: Tensor, sampling: SamplingBatch
    ) -> None:
        batch, config = len(codes), self.decoder.config
        for group, rows in enumerate(self._rows(batch, self.tables[0].device), start=1):
            if group == 1:
                out = Hidden(self.decoder(x, rows, cache).values[batch:])
            else:
                out = self.decoder(x[:, : config.hidden], rows, cache, qkv=x[:, config.hidden :])
            logits = self.heads[group - 1].read(out)
            x = self.sampler.and_embed(logits, sampling, group, codes[:, group], self.tables[group])

    def _rows(self, batch: int, device: torch.device) -> list[Rows]:
        """The first pass takes positions 0 and 1, and each later pass one more."""
        if batch not in self._passes:
            own = torch.arange(batch, dtype=torch.int32, device=device)
            at = [torch.full_like(own, position) for position in range(len(self.tables))]
            self._passes[batch] = [
                Rows(slots=own.repeat(2), positions=torch.cat(at[:2])),
                *(Rows(slots=own, positions=positions, distinct=True) for positions in at[2:]),
            ]
        return self._passes[batch]
