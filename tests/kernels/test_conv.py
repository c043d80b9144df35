import pytest
import torch

pytest.importorskip("triton")

from motet.kernels.cuda import tiles
from motet.kernels.cuda.fused import triton_kernels
from motet.kernels.cuda.tiles import Tile
from motet.kernels.reference.conv import Signal, Snake
from motet.kernels.rows import StateLayout
from motet.kernels.suite import Kernels
from tests.kernels.batches import CUDA, DEVICE, assert_close, frames_of, normal

# (slot, first position, length). Stream 1 ends after 4 frames, and is then fed past its end.
BATCHES = [[(1, 0, 1), (0, 0, 3)], [(0, 3, 1), (2, 0, 2), (1, 1, 2)], [(1, 3, 3), (0, 4, 1)]]
TOTALS = {1: 4}
PADDING = [(3, 0, 1)] * 2


def check(build, channels, rate, dtype, fused=None):
    """`build(kernels, layout, random)` gives a function from two signals and frames to tensors."""
    layers, states = [], []
    for kernels, kind in ((fused or triton_kernels(), dtype), (Kernels(), torch.float32)):
        torch.manual_seed(1)
        layout = StateLayout()

        def random(*shape, scale=1.0, kind=kind):
            return normal(*shape, dtype=dtype, scale=scale).to(kind)

        layers.append(build(kernels, layout, random))
        states.append(torch.full((4, layout.size), torch.nan, dtype=kind, device=DEVICE))
    for chunks in BATCHES:
        padded, exact = (
            frames_of(chunks + PADDING, states[0], TOTALS),
            frames_of(chunks, states[1], TOTALS),
        )
        signals = normal(2, len(padded.slots) * rate, channels, dtype=dtype)
        found = layers[0](*signals, padded)
        expected = layers[1](*signals[:, : len(exact.slots) * rate].float(), exact)
        for ours, theirs in zip(found, expected, strict=True):
            assert (ours is None) == (theirs is None)
            if ours is not None:
                assert_close(ours[: len(theirs)], theirs, dtype)


def conv(kernels, layout, random, out, taps, channels, snake=True, **options):
    weight = random(out, taps, channels, scale=(taps * channels) ** -0.5)
    snake = Snake(normal(out, scale=0.5), normal(out, scale=0.5)) if snake else None
    return kernels.conv(layout, weight, random(out), snake=snake, **options)


def check_conv(out, taps, channels, rate, options, dtype, fused=None):
    def build(*parts):
        layer = conv(*parts, out, taps, channels, rate=rate, **options)
        return lambda x, other, frames: layer(x, frames, other if out == channels else None)

    check(build, channels, rate, dtype, fused)


def check_unit(channels, rate, dilation, lag, dtype, fused=None):
    def build(kernels, layout, random):
        parts, timing = (kernels, layout, random), {"rate": rate, "lag": lag}
        first = conv(*parts, channels, 7, channels, dilation=dilation, **timing)
        second = conv(*parts, channels, 1, channels, keep_raw=True, **timing)
        ones = torch.ones_like(second.bias)
        older = (torch.stack([ones, ones * 0]), ones * 0)
        delay = (
            kernels.depthwise_conv(layout, *older, dilation=3 * dilation, **timing) if lag else None
        )
        unit = kernels.residual_unit(first, second, delay)
        return lambda x, raw, frames: unit(Signal(x, raw), frames)

    check(build, channels, rate, dtype, fused)


@pytest.mark.parametrize(
    ("out", "taps", "channels", "rate", "options"),
    [
        (40, 3, 12, 1, {"snake": False}),
        (2, 3, 2, 5, {"dilation": 9, "lag": 4}),  # the history is longer than a chunk
        (6, 2, 40, 4, {"upsample": 3, "keep_raw": True, "lag": 1}),
        (12, 1, 12, 3, {"keep_raw": True}),
        (1, 7, 1, 8, {"snake": False, "fp32_out": True}),
    ],
)
def test_conv_matches_its_twin(out, taps, channels, rate, options, dtype):
    check_conv(out, taps, channels, rate, options, dtype)


def test_depthwise_conv_matches_its_twin(dtype):
    def build(kernels, layout, random):
        layer = kernels.depthwise_conv(layout, random(7, 12), random(12), rate=2, lag=3)
        return lambda x, _, frames: [layer(x, frames)]

    check(build, 12, 2, dtype)


@pytest.mark.parametrize(
    ("channels", "lag", "tile"), [(2, 2, tiles.FLOAT32), (40, 0, Tile(32, 32, 64, extra=16))]
)
def test_a_unit_in_one_kernel_matches_its_twin(channels, lag, tile, dtype, monkeypatch):
    monkeypatch.setattr(tiles, "unit_tile", lambda *_: tile)
    check_unit(channels, 3, 3, lag, dtype)


@pytest.mark.skipif(not CUDA, reason="too large for the interpreter")
@pytest.mark.parametrize(
    ("channels", "rate"), [(768, 32), (384, 160), (384, 3200), (192, 6400), (96, 19200), (32, 960)]
)
def test_codec_layers_at_full_size(channels, rate):
    check_unit(channels, rate, 9, 0, torch.bfloat16)
    options = {"upsample": 4, "keep_raw": True}
    check_conv(channels * 2, 2, channels, rate, options, torch.bfloat16)
