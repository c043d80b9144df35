"""The convolutional stack that ends the codecs of Qwen and Higgs: snakes, upsampling, units."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from motet.kernels.reference.conv import Conv, DepthwiseConv, Snake
from motet.kernels.rows import Frames, StateLayout
from motet.models.placement import Placement

DILATIONS = (1, 3, 9)


@dataclass(frozen=True)
class Taps:
    """A convolution as torch stores it, with the snake that comes before it."""

    snake: Snake | None
    weight: Tensor  # [out, in, taps]; [in, out, 2 * stride] if transposed
    bias: Tensor


@dataclass(frozen=True)
class Stage:
    up: Taps
    units: Sequence[tuple[Taps, Taps]]  # one for each of DILATIONS


def transposed_as_taps(weight: Tensor, stride: int) -> Tensor:
    """[in, out, n * stride] to [stride * out, n, in]: `stride` output steps from n input steps."""
    return torch.unflatten(weight, 2, (-1, stride)).flip(2).permute(3, 1, 2, 0).flatten(0, 1)


class Upsampler:
    """Every snake is applied by the convolution before it, while the values are in registers.

    A `centred` stack pads on both sides. It is run as a causal one whose output is `lag` samples
    late, so that n frames in always give n hops out and streams of any age share a batch.
    """

    def __init__(
        self,
        first: Taps,
        stages: Sequence[Stage],
        last: Taps,
        *,
        rate: int,
        centred: bool,
        layout: StateLayout,
        placement: Placement,
    ) -> None:
        self.lag = self.frame_values = 0
        self._rate, self._centred, self._layout, self._placement = rate, centred, layout, placement
        self.first = self._conv(first, then=stages[0].up.snake)
        self.stages = []
        for stage, following in zip(stages, [*(s.up for s in stages[1:]), last], strict=True):
            up = self._up(stage.up, then=stage.units[0][0].snake)
            nexts = [*(unit[0] for unit in stage.units[1:]), following]
            units = []
            for (wide, narrow), dilation, after in zip(stage.units, DILATIONS, nexts, strict=True):
                delay = self._delay(wide, dilation) if centred else None
                inner = self._conv(wide, then=narrow.snake, dilation=dilation)
                outer = self._conv(narrow, then=after.snake, keep_raw=after is not following)
                units.append(placement.kernels.residual_unit(inner, outer, delay))
            self.stages.append((up, units))
        self.last = self._conv(last, then=None, fp32_out=True)
        self._replay = placement.kernels.replay()

    def __call__(self, x: Tensor, frames: Frames) -> Tensor:
        """[entries * rate, channels] to [entries, hop] float32."""
        return self._replay(self._run_layers, x, frames)

    def _run_layers(self, x: Tensor, frames: Frames) -> Tensor:
        signal = self.first(x, frames)
        for up, units in self.stages:
            signal = up(signal.out, frames)
            for unit in units:
                signal = unit(signal, frames)
        return self.last(signal.out, frames).out.view(len(frames.slots), -1)

    def _conv(
        self,
        taps: Taps,
        then: Snake | None,
        dilation: int = 1,
        keep_raw: bool = False,
        fp32_out: bool = False,
    ) -> Conv:
        conv = self._placement.kernels.conv(
            self._layout,
            taps.weight.transpose(1, 2).to(self._placement.dtype),
            taps.bias.to(self._placement.dtype),
            rate=self._rate,
            dilation=dilation,
            lag=self.lag,
            snake=then,
            keep_raw=keep_raw,
            fp32_out=fp32_out,
        )
        self.lag += conv.tail // 2 if self._centred else 0
        return conv

    def _up(self, taps: Taps, then: Snake | None) -> Conv:
        assert then
        stride = taps.weight.shape[2] // 2
        conv = self._placement.kernels.conv(
            self._layout,
            transposed_as_taps(taps.weight, stride).to(self._placement.dtype),
            taps.bias.repeat(stride).to(self._placement.dtype),
            rate=self._rate,
            lag=self.lag,
            upsample=stride,
            snake=Snake(then.alpha.repeat(stride), then.gain.repeat(stride)),
            keep_raw=True,
        )
        self._rate *= stride
        self.frame_values = max(self.frame_values, self._rate * len(taps.bias))
        self.lag = self.lag * stride + (stride + 1) // 2 if self._centred else 0
        return conv

    def _delay(self, taps: Taps, dilation: int) -> DepthwiseConv:
        """Two taps, of which only the older counts."""
        ones = torch.ones_like(taps.bias, dtype=self._placement.dtype)
        return self._placement.kernels.depthwise_conv(
            self._layout,
            torch.stack([ones, ones * 0]),
            ones * 0,
            rate=self._rate,
            dilation=taps.weight.shape[2] // 2 * dilation,
            lag=self.lag,
        )
