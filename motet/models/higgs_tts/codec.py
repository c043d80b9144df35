"""The decoder of Higgs's codec: a table for each codebook, then convolutions that look ahead."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from motet.kernels.reference.conv import Snake
from motet.kernels.rows import Frames, StateLayout
from motet.models.checkpoint import Weights
from motet.models.higgs_tts.config import STRIDES, Config
from motet.models.layers.upsampler import DILATIONS, Stage, Taps, Upsampler
from motet.models.layers.whole import Layer, affine, dense
from motet.models.model import Codec
from motet.models.placement import Placement


@dataclass(frozen=True)
class Codebook:
    """One stage of the residual quantiser, whose entries are narrower than the latent."""

    entries: Tensor  # [codes, width]
    narrow: Layer
    widen: Layer


def read_codebooks(config: Config, w: Weights) -> list[Codebook]:
    latent = w.shape("fc2.weight")[-1]
    width = w.shape("quantizer.quantizers.0.codebook.embed")[-1]
    codebooks = []
    for index in range(config.codebooks):
        stage = w.under(f"quantizer.quantizers.{index}")
        stage.skip("codebook.inited", 1)
        stage.skip("codebook.cluster_size", config.codes)
        stage.skip("codebook.embed_avg", config.codes, width)
        codebooks.append(
            Codebook(
                stage.take("codebook.embed", config.codes, width),
                dense(stage, "project_in", width, latent),
                dense(stage, "project_out", latent, width),
            )
        )
    return codebooks


def read_snake(w: Weights, name: str, channels: int) -> Snake:
    alpha = w.take(f"{name}.alpha", 1, channels, 1).flatten()
    return Snake(alpha, 1 / (alpha + 1e-9))


def _stage(w: Weights, before: int, stride: int) -> Stage:
    width = before // 2
    up = Taps(
        read_snake(w, "snake1", before),
        w.take("conv_t1.weight", before, width, 2 * stride),
        w.take("conv_t1.bias", width),
    )
    units = [
        (
            Taps(read_snake(unit, "snake1", width), *affine(unit, "conv1", width, width, 7)),
            Taps(read_snake(unit, "snake2", width), *affine(unit, "conv2", width, width, 1)),
        )
        for unit in (w.under(f"res_unit{i + 1}") for i in range(len(DILATIONS)))
    ]
    return Stage(up, units)


class HiggsCodec(Codec):
    def __init__(self, codebooks: Sequence[Codebook], w: Weights, placement: Placement) -> None:
        # Everything before the first convolution is linear, so it is folded into the tables.
        weight, bias = affine(w, "fc2", *w.shape("fc2.weight"))
        tables = [F.linear(book.widen(book.entries), weight) for book in codebooks]
        tables[0] += bias
        self.embedding = placement.kernels.embedding(
            [table.to(placement.dtype) for table in tables]
        )

        w = w.under("acoustic_decoder")
        channels = w.shape("conv1.weight")[0]
        last = channels >> len(STRIDES)
        self.layout, self.dtype = StateLayout(), placement.dtype
        self.upsampler = Upsampler(
            Taps(None, *affine(w, "conv1", channels, len(weight), 7)),
            [_stage(w.under(f"block.{i}"), channels >> i, s) for i, s in enumerate(STRIDES)],
            Taps(read_snake(w, "snake1", last), *affine(w, "conv2", 1, last, 7)),
            rate=1,
            centred=True,
            layout=self.layout,
            placement=placement,
        )
        self.lag, self.frame_values = self.upsampler.lag, self.upsampler.frame_values

    def decode(self, codes: Tensor, frames: Frames) -> Tensor:
        return self.upsampler(self.embedding(codes), frames)
