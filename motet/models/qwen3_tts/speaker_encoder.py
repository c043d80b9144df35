"""The speaker encoder of Base checkpoints: an ECAPA-TDNN, from a clip's mel to one vector."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from motet.models.checkpoint import Weights
from motet.models.layers.whole import chain, conv

WINDOW, HOP, HIGHEST_HZ = 1024, 256, 12_000

DEFAULTS = {  # the published configs leave all of these out
    "sample_rate": 24_000,
    "mel_dim": 128,
    "enc_channels": (512, 512, 512, 512, 1536),
    "enc_kernel_sizes": (5, 3, 3, 3, 1),
    "enc_dilations": (1, 2, 3, 4, 1),
    "enc_res2net_scale": 8,
    "enc_se_channels": 128,
    "enc_attention_channels": 128,
}


def mel_filters(count: int, sample_rate: int) -> Tensor:
    """Build Slaney's mel filters [count, bins]: linear up to 1 kHz (15 mel), then logarithmic."""
    per_mel = np.log(6.4) / 27
    mels = np.linspace(0, 15 + np.log(HIGHEST_HZ / 1000) / per_mel, count + 2)
    corners = np.where(mels < 15, mels * 200 / 3, 1000 * np.exp((mels - 15) * per_mel))
    bins = np.fft.rfftfreq(WINDOW, 1 / sample_rate)
    triangles = [
        np.interp(bins, (low, peak, high), (0, 2 / (high - low), 0))
        for low, peak, high in np.lib.stride_tricks.sliding_window_view(corners, 3)
    ]
    return torch.from_numpy(np.stack(triangles)).float()


class _Span:
    """Marks the first `length` of `steps` time steps as the clip. The rest are padding."""

    def __init__(self, steps: int, length: Tensor) -> None:
        self.inside = torch.arange(steps, device=length.device) < length
        self.weights = self.inside / length
        """A sum with these weights [steps] is the mean over the clip."""
        self._last = length - 1
        self._mirrors: dict[int, Tensor] = {}

    def reflect(self, x: Tensor, reach: int) -> Tensor:
        """Pad [width, steps] by `reach` on each side, with the clip's mirror images."""
        if not reach:
            return x
        if reach not in self._mirrors:
            places = torch.arange(-reach, x.shape[1] + reach, device=x.device).abs()
            self._mirrors[reach] = (self._last - (self._last - places).abs()).clamp(min=0)
        return x.index_select(1, self._mirrors[reach])


def _tdnn(
    w: Weights, name: str, out: int, width: int, taps: int = 1, dilation: int = 1
) -> Callable[[Tensor, _Span], Tensor]:
    layer = conv(w, f"{name}.conv", out, width, taps, dilation=dilation)
    reach = (taps - 1) * dilation // 2
    return lambda x, span: layer(span.reflect(x, reach)).relu_()


def _moments(z: Tensor, weights: Tensor) -> Tensor:
    """Return the weighted mean over time and then the deviation, as [2 * channels, 1]."""
    mean = (weights * z).sum(1, keepdim=True)
    variance = (weights * (z - mean).square()).sum(1, keepdim=True)
    return torch.cat([mean, variance.clamp(min=1e-12).sqrt()])


class _Block:
    """An SE-Res2Net block. Each slice of channels also gets the previous one, and all are gated."""

    def __init__(self, c: Mapping[str, Any], w: Weights, index: int) -> None:
        before, width = c["enc_channels"][index - 1 : index + 1]
        taps, dilation = c["enc_kernel_sizes"][index], c["enc_dilations"][index]
        scale, squeezed = c["enc_res2net_scale"], c["enc_se_channels"]
        self.first = _tdnn(w, "tdnn1", width, before)
        self.slices = [
            _tdnn(w, f"res2net_block.blocks.{j}", width // scale, width // scale, taps, dilation)
            for j in range(scale - 1)
        ]
        self.second = _tdnn(w, "tdnn2", width, width)
        self.gate = chain(
            conv(w, "se_block.conv1", squeezed, width, 1),
            F.relu,
            conv(w, "se_block.conv2", width, squeezed, 1),
            torch.sigmoid,
        )

    def __call__(self, x: Tensor, span: _Span) -> Tensor:
        parts = list(self.first(x, span).chunk(len(self.slices) + 1))
        for j, layer in enumerate(self.slices, start=1):
            parts[j] = layer(parts[j] + parts[j - 1] if j > 1 else parts[j], span)
        y = self.second(torch.cat(parts), span)
        return x + y * self.gate(y @ span.weights[:, None])


class SpeakerEncoder:
    def __init__(self, config: Mapping[str, Any], w: Weights) -> None:
        c: dict[str, Any] = {**DEFAULTS, **config}
        channels, taps, dilations = c["enc_channels"], c["enc_kernel_sizes"], c["enc_dilations"]
        width, narrow = channels[-1], c["enc_attention_channels"]
        self.window = torch.hann_window(WINDOW).to(w.device)
        self.filters = mel_filters(c["mel_dim"], c["sample_rate"]).to(w.device)
        self.first = _tdnn(w, "blocks.0", channels[0], c["mel_dim"], taps[0], dilations[0])
        self.blocks = [_Block(c, w.under(f"blocks.{i}"), i) for i in range(1, len(channels) - 1)]
        self.merge = _tdnn(w, "mfa", width, sum(channels[1:-1]), taps[-1], dilations[-1])
        self.summarize = _tdnn(w, "asp.tdnn", narrow, 3 * width)
        self.score = chain(torch.tanh, conv(w, "asp.conv", width, narrow, 1))
        self.out = conv(w, "fc", c["enc_dim"], 2 * width, 1)

    def __call__(self, samples: Tensor, length: Tensor) -> Tensor:
        """Turn [samples], of which the first `length` are the clip, into a vector [enc_dim]."""
        mel = self.mel(samples, length)
        span = _Span(mel.shape[1], length // HOP)
        x, outputs = self.first(mel, span), []
        for block in self.blocks:
            x = block(x, span)
            outputs.append(x)
        z = self.merge(torch.cat(outputs), span)
        overall = _moments(z, span.weights).expand(-1, z.shape[1])
        scores = self.score(self.summarize(torch.cat([z, overall]), span))
        attention = scores.masked_fill(~span.inside, -torch.inf).softmax(1)
        return self.out(_moments(z, attention))[:, 0]

    def mel(self, samples: Tensor, length: Tensor) -> Tensor:
        """Return the log mel spectrogram, as [filters, samples // HOP]."""
        padded = _Span(len(samples), length).reflect(samples[None], (WINDOW - HOP) // 2)[0]
        bins = torch.stft(
            padded, WINDOW, HOP, window=self.window, center=False, return_complex=True
        )
        magnitudes = (torch.view_as_real(bins).square().sum(2) + 1e-9).sqrt()
        return (self.filters @ magnitudes).clamp(min=1e-5).log()
