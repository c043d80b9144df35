"""MOSS-Audio-Tokenizer: causal transformers at rising rates, with no convolution or look-ahead."""

import math
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import pairwise
from typing import TypeAlias

import torch
from torch import Tensor

from motet.kernels.reference.attention import rope_table
from motet.kernels.rows import MAX_CHUNK, Block, Frames, Region, Rows, StateLayout
from motet.models.checkpoint import Weights
from motet.models.clip_encoder import ClipEncoder
from motet.models.model import Codec
from motet.models.moss_tts.config import CodecConfig, Config, Patch, TransformerConfig
from motet.models.moss_tts.quantiser import Quantiser
from motet.models.moss_tts.transformer import Transformer
from motet.models.placement import Placement
from motet.models.prompt import EncodedClip, Ids

CLIP_LEVEL_DB = -20.0
MAX_GAIN_DB = 3.0
ATTENTION_BLOCK_FRAMES = 400
"""One clip fits in a block. Joined clips take several, so their memory grows only linearly."""

Ropes: TypeAlias = Callable[[TransformerConfig], Tensor]


class MossCodec(Codec):
    """A stream's state is a ring of keys and values for every layer."""

    def __init__(
        self,
        config: CodecConfig,
        w: Weights,
        quantiser: Quantiser,
        ropes: Ropes,
        placement: Placement,
    ) -> None:
        self.layout = StateLayout()
        self.dtype = placement.dtype
        self._hop = config.hop
        self._latent = placement.kernels.embedding(quantiser.tables())
        self._stages: list[Patch | tuple[Transformer, list[Region]]] = []
        transformers = [c for c in config.decoder if isinstance(c, TransformerConfig)]
        last = transformers[-1]
        self.frame_values = max(c.rate * c.mlp for c in transformers)
        for i, c in enumerate(config.decoder):
            if isinstance(c, Patch):
                self._stages.append(c)
                continue
            # Longer than the window, or a chunk would evict keys that its first queries need.
            ring = c.page_shape(c.window + MAX_CHUNK * c.rate)
            transformer = Transformer(c, w.under(str(i)), ropes(c), placement, fp32_out=c is last)
            self._stages.append(
                (transformer, [self.layout.reserve(*ring) for _ in range(c.layers)])
            )

    def decode(self, codes: Tensor, frames: Frames) -> Tensor:
        x = self._latent(codes).to(self.dtype)
        for stage in self._stages:
            match stage:
                case Patch(size):
                    x = x.unflatten(1, (-1, size)).transpose(1, 2).flatten(0, 1).contiguous()
                case transformer, rings:
                    x = transformer(x, frames, [ring.of(frames.state) for ring in rings])
        return x.float().view(-1, self._hop)


class MossClipEncoder(ClipEncoder):
    """Encodes with the plain kernels. It is causal, so padding after the clip changes nothing."""

    def __init__(self, config: CodecConfig, w: Weights, quantiser: Quantiser, ropes: Ropes) -> None:
        self.device = w.device
        self.parts = (self._codes,)
        self._hop = config.hop
        self._quantiser = quantiser
        placement = Placement(w.device)
        self._stages = [
            c if isinstance(c, Patch) else Transformer(c, w.under(str(i)), ropes(c), placement)
            for i, c in enumerate(config.encoder)
        ]

    def assemble(self, outputs: Sequence[Ids], length: int) -> EncodedClip:
        return EncodedClip(outputs[0][: length // self._hop])

    def latent(self, samples: Tensor, length: Tensor) -> Tensor:
        """Return [frames, channels]. A last, partial frame counts only towards the loudness."""
        frames = len(samples) // self._hop
        x = _levelled(samples, length)[: frames * self._hop, None]
        positions = torch.arange(frames, dtype=torch.int32, device=self.device)
        rows = _OneRun(slots=torch.zeros_like(positions), positions=positions)
        for stage in self._stages:
            if isinstance(stage, Patch):
                x = x.unflatten(0, (-1, stage.size)).transpose(1, 2).flatten(1)
            else:  # no layer needs its keys again, so they all write to one page
                page = x.new_empty(1, *stage.config.page_shape(len(x)))
                x = stage(x, rows, [page] * len(stage.layers))
        return x

    def _codes(self, samples: Tensor, length: Tensor) -> Tensor:
        return self._quantiser.codes(self.latent(samples, length)).int()


class _OneRun(Rows):
    """The rows of one stream, from position 0. The host knows its blocks without a device read."""

    @cached_property
    def blocks(self) -> list[Block]:
        count, zero = len(self.positions), self.positions[:1].long()
        return [
            Block(slice(start, end), 1, end - start, slots=zero, starts=zero + start, end=end)
            for start, end in pairwise([*range(0, count, ATTENTION_BLOCK_FRAMES), count])
        ]


def _levelled(samples: Tensor, length: Tensor) -> Tensor:
    level = 10 * (samples.square().sum() / length + 1e-9).log10()
    gain = (CLIP_LEVEL_DB - level).clamp(-MAX_GAIN_DB, MAX_GAIN_DB)
    return samples * (gain * (math.log(10) / 20)).exp()


def load_codec(
    config: Config, w: Weights, placement: Placement
) -> tuple[MossCodec, MossClipEncoder]:
    table = cache(rope_table)  # The encoder and the decoder can share their tables.

    def ropes(device: torch.device, c: TransformerConfig) -> Tensor:
        """A frame takes a position of the model, so no stream outlasts the model's context."""
        return table(config.context * c.rate, c.head_dim, c.theta, device)

    def half(name: str, device: torch.device) -> tuple[Weights, Quantiser, Ropes]:
        there = w.on(device)
        quantiser = Quantiser(config.codec.quantiser, there.under("quantizer"), config.codebooks)
        return there.under(name), quantiser, partial(ropes, device)

    codec = MossCodec(config.codec, *half("decoder", placement.device), placement)
    encoder = MossClipEncoder(config.codec, *half("encoder", placement.offload_device))
    w.finish()
    return codec, encoder
