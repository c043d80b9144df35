"""The encoder of Higgs's codec. It quantises a clip's acoustic and semantic features together."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from motet.models.checkpoint import Weights
from motet.models.clip_encoder import ClipEncoder
from motet.models.higgs_tts.codec import Codebook, read_snake
from motet.models.higgs_tts.config import HOP, SAMPLE_RATE, STRIDES
from motet.models.higgs_tts.hubert import Count, Hubert, count_steps, length_at_16k
from motet.models.layers.upsampler import DILATIONS
from motet.models.layers.whole import Layer, chain, conv, dense, nearest, residual, within
from motet.models.prompt import EncodedClip, Ids


def _snake(w: Weights, name: str, channels: int) -> Layer:
    snake = read_snake(w, name, channels)
    return lambda x: snake(x.T).T


class _Acoustic:
    """Computes acoustic features. It zeroes the padding after each layer, as if there were none."""

    def __init__(self, w: Weights, out: int) -> None:
        width = w.shape("conv1.weight")[0]
        self.first = conv(w, "conv1", width, 1, 7, padding=3)
        self.blocks = []
        for i, stride in enumerate(STRIDES):
            block, edge = w.under(f"block.{i}"), (stride + 1) // 2
            units = [
                _unit(block.under(f"res_unit{j + 1}"), width, dilation)
                for j, dilation in enumerate(DILATIONS)
            ]
            down = conv(block, "conv1", 2 * width, width, 2 * stride, stride=stride, padding=edge)
            self.blocks.append([*units, chain(_snake(block, "snake1", width), down)])
            width *= 2
        self.last = chain(_snake(w, "snake1", width), conv(w, "conv2", out, width, 3, padding=1))

    def __call__(self, samples: Tensor, length: Tensor) -> Tensor:
        x = self.first(samples[None])
        for layers, stride in zip(self.blocks, STRIDES, strict=True):
            x = _masked(layers, x, length)
            length = (length + 2 * ((stride + 1) // 2)) // stride - 1
        return _masked([self.last], x, length)


def _unit(w: Weights, width: int, dilation: int) -> Layer:
    return residual(
        _snake(w, "snake1", width),
        conv(w, "conv1", width, width, 7, dilation=dilation, padding=3 * dilation),
        _snake(w, "snake2", width),
        conv(w, "conv2", width, width, 1),
    )


def _semantic(w: Weights, width: int) -> list[Layer]:
    def square(name: str, taps: int, bias: bool = False) -> Layer:
        return conv(w, name, width, width, taps, bias=bias, padding=taps // 2)

    layers = [square("conv", 3)]
    for block in ("conv_blocks.0", "conv_blocks.1"):
        for unit in (f"{block}.res_units.0", f"{block}.res_units.1"):
            wide, narrow = square(f"{unit}.conv1", 3), square(f"{unit}.conv2", 1)
            layers.append(residual(F.elu, wide, F.elu, narrow))
        layers.append(square(f"{block}.conv", 3, bias=True))
    return layers


def _masked(layers: Sequence[Layer], x: Tensor, length: Tensor) -> Tensor:
    """Run the layers over [width, steps], and give each one zeros after step `length`.

    A layer may hold one convolution of several taps, and all before that must map 0 to 0.
    """
    inside = within(x, length)
    for layer in layers:
        x = layer(x * inside)
    return x


def _skip_semantic_decoder(w: Weights, width: int, latent: int) -> None:
    """Skip the decoder that rebuilds HuBERT's states from the latent. Only training needs it."""
    w.skip("fc1.weight", width, latent)
    w.skip("fc1.bias", width)
    w = w.under("decoder_semantic")
    for name in ("conv1", "conv2", "conv_blocks.0.conv", "conv_blocks.1.conv"):
        w.skip(f"{name}.weight", width, width, 3)
    for block in ("conv_blocks.0", "conv_blocks.1"):
        w.skip(f"{block}.conv.bias", width)
        for unit in (f"{block}.res_units.0", f"{block}.res_units.1"):
            w.skip(f"{unit}.conv1.weight", width, width, 3)
            w.skip(f"{unit}.conv2.weight", width, width, 1)


def _count_frames(length: Count) -> Count:
    return (count_steps(length_at_16k(length)) + 1) // 2


class HiggsClipEncoder(ClipEncoder):
    def __init__(self, codebooks: Sequence[Codebook], w: Weights) -> None:
        acoustic, latent = w.shape("fc2.weight")
        self.device = w.device
        self.parts = (self._codes,)
        self.codebooks = [(book, nearest(book.entries)) for book in codebooks]
        self.hubert = Hubert(w.under("semantic_model"))
        self.semantic = _semantic(w.under("encoder_semantic"), self.hubert.width)
        self.acoustic = _Acoustic(w.under("acoustic_encoder"), acoustic)
        self.mix = dense(w, "fc", latent, acoustic + self.hubert.width)
        _skip_semantic_decoder(w, self.hubert.width, latent)

    def assemble(self, outputs: Sequence[Ids], length: int) -> EncodedClip:
        return EncodedClip(outputs[0][: _count_frames(max(length, SAMPLE_RATE))])

    def _codes(self, samples: Tensor, length: Tensor) -> Tensor:
        left, codes = self.mix(self.features(samples, length)), []
        for book, search in self.codebooks:
            codes.append(search(book.narrow(left)))
            left = left - book.widen(book.entries[codes[-1]])
        return torch.stack(codes, dim=1).int()

    def features(self, clip: Tensor, length: Tensor) -> Tensor:
        """Turn [samples] into [frames, acoustic + semantic]. A short clip is padded to 1 s."""
        clip = F.pad(clip, (0, max(SAMPLE_RATE - len(clip), 0)))
        length = length.clamp(min=SAMPLE_RATE)
        frames = _count_frames(length)
        said = _masked(self.semantic, self.hubert(clip, length).T, frames)
        # Where the acoustic path would be a frame short, it gets half a hop of zeros on each side.
        edge = ((length + 328) // HOP != frames) * (HOP // 2)
        places = torch.arange(len(clip) + HOP, device=self.device) + HOP // 2 - edge
        sound = self.acoustic(F.pad(clip, (HOP // 2, HOP))[places], length + 2 * edge)
        return torch.cat([sound[:, : said.shape[1]], said]).T
