"""Streaming causal convolutions over time-major signals, with the activation that follows them."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from motet.kernels.rows import Block, Frames, StateLayout


@dataclass(frozen=True)
class Snake:
    """`x + gain * sin²(alpha * x)`, per channel and always in float32."""

    alpha: Tensor
    gain: Tensor

    def __call__(self, x: Tensor) -> Tensor:
        return torch.addcmul(x, (x * self.alpha).sin_().square_(), self.gain).to(x.dtype)


class Signal(NamedTuple):
    """A convolution's result, [steps, channels]."""

    out: Tensor
    raw: Tensor | None = None
    """`out` before its snake, if a residual connection needs it."""


class Streaming:
    """A layer that reads `tail` steps back. Step t of a stream is kept at `t % tail` of its state.

    Its input is `lag` steps late (see `Upsampler`), so steps outside
    `lag <= t < lag + totals * rate` are read as zeros: that is the padding of a whole decode.
    """

    def __init__(
        self, layout: StateLayout, taps: int, channels: int, rate: int, dilation: int, lag: int
    ) -> None:
        self.taps = taps
        self.rate = rate
        self.dilation = dilation
        self.lag = lag
        self.tail = (taps - 1) * dilation
        self.history = layout.reserve(self.tail, channels)

    def _joined(self, x: Tensor, frames: Frames, block: Block) -> Tensor:
        """[runs, tail + steps, channels]: each chunk after its history, which is then renewed."""
        chunks = x.unflatten(0, (-1, self.rate))[block.entries].reshape(block.runs, -1, x.shape[1])
        history, slots = self.history.of(frames.state), block.slots[:, None]
        span = torch.arange(-self.tail, chunks.shape[1], device=x.device)
        steps = block.starts[:, None] * self.rate + span
        joined = torch.cat([history[slots, steps[:, : self.tail] % self.tail], chunks], dim=1)
        history[slots, steps[:, -self.tail :] % self.tail] = joined[:, -self.tail :]
        totals = frames.totals[block.entries][:: block.length, None]
        outside = (steps < self.lag) | (steps >= self.lag + totals * self.rate)
        joined[outside.nonzero(as_tuple=True)] = 0
        return joined


class Conv(Streaming):
    """`snake(residual + conv(x) + bias)`, for an input with `rate` steps a frame.

    The last tap reads the present step. With `upsample` r, each step's `out` values are r steps of
    `out / r` channels, which is how a transposed convolution is run; `bias` and `snake` then have
    `out` entries too. One tap keeps no state and ignores `lag`. `fp32_out` gives float32.
    """

    def __init__(
        self,
        layout: StateLayout,
        weight: Tensor,  # [out, taps, in]
        bias: Tensor,  # [out]
        *,
        rate: int,
        dilation: int = 1,
        lag: int = 0,
        upsample: int = 1,
        snake: Snake | None = None,
        keep_raw: bool = False,
        fp32_out: bool = False,
    ) -> None:
        super().__init__(layout, weight.shape[1], weight.shape[2], rate, dilation, lag)
        self.weight = weight.contiguous()
        self.bias = bias
        self.upsample = upsample
        self.snake = snake
        self.keep_raw = keep_raw
        self.fp32_out = fp32_out

    def __call__(self, x: Tensor, frames: Frames, residual: Tensor | None = None) -> Signal:
        if self.tail:
            parts = [self._convolve(self._joined(x, frames, block)) for block in frames.blocks]
            y = parts[0] if len(parts) == 1 else torch.cat(parts)
        else:
            y = F.linear(x, self.weight[:, 0], self.bias)
        if residual is not None:
            y += residual
        out = self.snake(y) if self.snake else y
        shape = (len(y) * self.upsample, -1)
        raw = y.view(shape) if self.keep_raw else None
        return Signal((out.float() if self.fp32_out else out).view(shape), raw)

    def _convolve(self, joined: Tensor) -> Tensor:
        out = len(self.weight)
        # Gathering the taps copies the signal; the library's convolution copies the weights.
        if joined.shape[0] * joined.shape[1] < out:
            taps = joined.unfold(1, self.tail + 1, 1)[..., :: self.dilation].transpose(2, 3)
            return F.linear(taps.flatten(2).flatten(0, 1), self.weight.flatten(1), self.bias)
        image, kernel = (t[:, None].permute(0, 3, 1, 2) for t in (joined, self.weight))
        y = F.conv2d(image, kernel, self.bias, dilation=(1, self.dilation))
        return y.permute(0, 2, 3, 1).reshape(-1, out).contiguous()


class DepthwiseConv(Streaming):
    """Each channel with taps of its own."""

    def __init__(
        self,
        layout: StateLayout,
        weight: Tensor,  # [taps, channels]
        bias: Tensor,  # [channels]
        *,
        rate: int,
        dilation: int = 1,
        lag: int = 0,
    ) -> None:
        super().__init__(layout, weight.shape[0], weight.shape[1], rate, dilation, lag)
        self.weight = weight.contiguous()
        self.bias = bias

    def __call__(self, x: Tensor, frames: Frames) -> Tensor:
        outputs = []
        for block in frames.blocks:
            taps = self._joined(x, frames, block).unfold(1, self.tail + 1, 1)[..., :: self.dilation]
            outputs.append((taps * self.weight.T.float()).sum(dim=3).flatten(0, 1))
        return (torch.cat(outputs) + self.bias).to(x.dtype)


class ResidualUnit:
    """`second(first(x.out)) + x.raw`; `delay` holds `x.raw` back as long as `first` looks ahead."""

    def __init__(self, first: Conv, second: Conv, delay: DepthwiseConv | None) -> None:
        self.first = first
        self.second = second
        self.delay = delay

    def __call__(self, x: Signal, frames: Frames) -> Signal:
        return self.second(self.first(x.out, frames).out, frames, self.residual(x, frames))

    def residual(self, x: Signal, frames: Frames) -> Tensor:
        assert x.raw is not None
        return self.delay(x.raw, frames) if self.delay else x.raw
