"""Describes how to build a family's random checkpoint."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import torch
from torch import Tensor

from motet.models.checkpoint import Weights

Edit: TypeAlias = Callable[[Tensor], object]
"""An edit changes a tensor of standard normal values in place."""


def matrix(gain: float) -> Edit:
    """Scale a matrix so that its output is `gain` times as large as its input."""
    return lambda tensor: tensor.mul_(gain / math.sqrt(tensor[0].numel()))


def around(mean: float, deviation: float) -> Edit:
    return lambda tensor: tensor.mul_(deviation).add_(mean)


def head(barred: Sequence[int]) -> Edit:
    """Make logits as peaked as a trained model's. Barred ids get zero, far below the top."""

    def edit(tensor: Tensor) -> None:
        matrix(3)(tensor)
        tensor[list(barred)] = 0

    return edit


_USUAL = {
    r"bias$": around(0, 0.02),
    r"\.(scale|gamma)$": around(0.2, 0.02),  # Weighs a residual branch.
    r"\.(alpha|original0)$": around(1, 0.05),
}


@dataclass(frozen=True)
class Part:
    """The tensors of one folder."""

    dtype: torch.dtype
    edits: Mapping[str, Edit]
    """The keys are patterns for a tensor's name. The first that matches is used."""
    shards: int = 1
    prepare: Callable[[Weights], object] = lambda weights: None
    """This runs before the model is loaded, and records tensors that loading would not find."""

    def fill(self, name: str, tensor: Tensor) -> None:
        """Scale standard normal values so that activations keep their size from layer to layer."""
        for pattern, edit in (*self.edits.items(), *_USUAL.items()):
            if re.search(pattern, name):
                edit(tensor)
                return
        (around(1, 0.05) if tensor.dim() == 1 else matrix(1))(tensor)


@dataclass(frozen=True)
class Recipe:
    configs: Mapping[str, Mapping[str, object]]
    """JSON files, by their paths in the checkpoint."""
    parts: Mapping[str, Part]
    """The keys are folders, and the checkpoint's own folder is `.`."""
    special_tokens: Mapping[int, str]
    whole_tokenizer: bool
    """It has a `tokenizer.json`, not a `vocab.json` and a `merges.txt`."""
    codec_folder: str | None = None
    """This is set only for a family whose codec is published separately."""


def qwen3_sizes(
    layers: int, hidden: int, mlp: int, heads: int, positions: int
) -> dict[str, object]:
    """Return the config of the decoder that all families share."""
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "max_position_embeddings": positions,
        "rms_norm_eps": 1e-6,
    }
