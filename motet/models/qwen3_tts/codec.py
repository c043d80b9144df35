"""Qwen's codec decoder: a windowed transformer, ConvNeXt upsampling, then the snake stack."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor

from motet.kernels.reference.conv import Snake
from motet.kernels.rows import MAX_CHUNK, Frames, StateLayout
from motet.models.checkpoint import Weights
from motet.models.layers.decoder import Decoder, DecoderConfig
from motet.models.layers.upsampler import Stage, Taps, Upsampler, transposed_as_taps
from motet.models.model import Codec
from motet.models.placement import Placement


class ConvNeXtUp:
    """Raises `rate` steps a frame by `ratio`, then runs a ConvNeXt block."""

    def __init__(
        self,
        width: int,
        rate: int,
        ratio: int,
        w: Weights,
        layout: StateLayout,
        placement: Placement,
    ) -> None:
        self.up = placement.linear(
            transposed_as_taps(w.take("0.conv.weight", width, width, ratio), ratio)[:, 0],
            w.take("0.conv.bias", width).repeat(ratio),
        )
        w = w.under("1")
        self.mix = placement.kernels.depthwise_conv(
            layout,
            w.take("dwconv.conv.weight", width, 1, 7, dtype=placement.dtype)[:, 0].T,
            w.take("dwconv.conv.bias", width, dtype=placement.dtype),
            rate=rate * ratio,
        )
        self.norm = placement.layer_norm(w.under("norm"), width, eps=1e-6)
        self.widen = placement.linear(
            w.take("pwconv1.weight", 4 * width, width),
            w.take("pwconv1.bias", 4 * width),
            activation="gelu",
        )
        gamma = w.take("gamma", width)
        self.narrow = placement.linear(
            w.take("pwconv2.weight", width, 4 * width) * gamma[:, None],
            w.take("pwconv2.bias", width) * gamma,
        )

    def __call__(self, x: Tensor, frames: Frames) -> Tensor:
        x = self.up(x).view(-1, x.shape[1])
        return self.narrow(self.widen(self.norm(self.mix(x, frames))), residual=x)


class QwenCodec(Codec):
    def __init__(
        self, c: Mapping[str, Any], positions: int, w: Weights, placement: Placement
    ) -> None:
        self.layout, self.dtype = StateLayout(), placement.dtype
        width, hidden = c["latent_dim"], c["hidden_size"]
        tables = _codebooks(c, w.under("quantizer.rvq_first"), 1)
        tables += _codebooks(c, w.under("quantizer.rvq_rest"), c["num_quantizers"] - 1)
        self.embed = placement.kernels.embedding([table.to(placement.dtype) for table in tables])
        self.pre_conv = placement.kernels.conv(
            self.layout,
            w.take("pre_conv.conv.weight", width, c["codebook_dim"], 3, dtype=placement.dtype).mT,
            w.take("pre_conv.conv.bias", width, dtype=placement.dtype),
            rate=1,
        )

        t, window = w.under("pre_transformer"), c["sliding_window"]
        config = replace(
            DecoderConfig.read(c, positions), window=window, head_norms=False, layer_scales=True
        )
        self.enter = placement.linear(
            t.take("input_proj.weight", hidden, width), t.take("input_proj.bias", hidden)
        )
        self.transformer = Decoder(config, t, placement)
        ring = config.page_shape(window + MAX_CHUNK)  # a chunk is written before it is read
        self.rings = [self.layout.reserve(*ring) for _ in range(config.layers)]
        self.leave = placement.linear(
            t.take("output_proj.weight", width, hidden),
            t.take("output_proj.bias", width),
            norm=self.transformer.norm.weight,
            rms_eps=config.eps,
        )

        self.ups, rate = [], 1
        for i, ratio in enumerate(c["upsampling_ratios"]):
            self.ups.append(
                ConvNeXtUp(width, rate, ratio, w.under(f"upsample.{i}"), self.layout, placement)
            )
            rate *= ratio
        self.upsampler = Upsampler(
            *_stack(c, w.under("decoder")),
            rate=rate,
            centred=False,
            layout=self.layout,
            placement=placement,
        )
        self.frame_values = self.upsampler.frame_values

    def decode(self, codes: Tensor, frames: Frames) -> Tensor:
        x = self.enter(self.pre_conv(self.embed(codes), frames).out)
        rings = [ring.of(frames.state) for ring in self.rings]
        x = self.leave.read(self.transformer(x, frames, rings))
        for up in self.ups:
            x = up(x, frames)
        return self.upsampler(x, frames).clamp(-1, 1)


def _codebooks(c: Mapping[str, Any], w: Weights, count: int) -> list[Tensor]:
    """Each with the quantiser's output projection already applied."""
    size, width = c["codebook_size"], c["codebook_dim"]
    w.skip("input_proj.weight", width // 2, width, 1)
    project = w.take("output_proj.weight", width, width // 2, 1)[..., 0]
    tables = []
    for i in range(count):
        book = w.under(f"vq.layers.{i}._codebook")
        usage = book.take("cluster_usage", size).clamp(min=1e-5)
        tables.append(book.take("embedding_sum", size, width // 2) / usage[:, None] @ project.T)
    return tables


def _stack(c: Mapping[str, Any], w: Weights) -> tuple[Taps, list[Stage], Taps]:
    def snake(name: str, width: int) -> Snake:
        alpha, beta = (w.take(f"{name}.{part}", width).exp() for part in ("alpha", "beta"))
        return Snake(alpha, 1 / (beta + 1e-9))

    def conv(before: Snake | None, name: str, out: int, *shape: int) -> Taps:
        weight = w.take(f"{name}.conv.weight", *shape)
        return Taps(before, weight, w.take(f"{name}.conv.bias", out))

    def unit(name: str, n: int) -> tuple[Taps, Taps]:
        return (
            conv(snake(f"{name}.act1", n), f"{name}.conv1", n, n, n, 7),
            conv(snake(f"{name}.act2", n), f"{name}.conv2", n, n, n, 1),
        )

    width = c["decoder_dim"]
    first, stages = conv(None, "0", width, width, c["latent_dim"], 7), []
    for i, stride in enumerate(c["upsample_rates"], start=1):
        half = width // 2
        up = conv(snake(f"{i}.block.0", width), f"{i}.block.1", half, width, half, 2 * stride)
        stages.append(Stage(up, [unit(f"{i}.block.{j}", half) for j in (2, 3, 4)]))
        width = half
    end = len(stages) + 1
    return first, stages, conv(snake(str(end), width), str(end + 1), 1, 1, width, 7)
