from dataclasses import replace

import pytest
import torch

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

from motet.kernels.cuda import conv as triton_conv
from motet.kernels.cuda.chips import Chip
from motet.kernels.cuda.fused import triton_kernels
from motet.kernels.hopper import narrow_conv, wide_conv
from motet.kernels.hopper.conv import HopperConv, HopperResidualUnit
from motet.kernels.hopper.narrow_conv import NarrowConv
from motet.kernels.hopper.wide_conv import Tile
from tests.kernels.batches import CUDA, lengthy
from tests.kernels.test_conv import check_conv, check_unit

BF16 = torch.bfloat16
UPSAMPLES = {"upsample": 3, "keep_raw": True}


@pytest.fixture
def kernels():
    return replace(triton_kernels(), conv=HopperConv, residual_unit=HopperResidualUnit)


@pytest.fixture
def two_sms(monkeypatch):
    """Each block then has several rounds of work, and Triton may not take any of it."""
    for module in (narrow_conv, wide_conv):
        monkeypatch.setattr(module, "chip", lambda: Chip(90, sms=2, shared_bytes=227 << 10))
    monkeypatch.setattr(NarrowConv, "is_worth", lambda *_: True)
    monkeypatch.delattr(triton_conv, "_convolve")


@pytest.mark.parametrize(
    ("channels", "rate", "dilation", "lag"),
    [lengthy(32, 161, 9, 37), lengthy(96, 192, 3, 0), lengthy(192, 160, 1, 0)],
)
def test_a_narrow_unit_matches_its_twin(channels, rate, dilation, lag, kernels, two_sms):
    check_unit(channels, rate, dilation, lag, BF16, kernels)


@pytest.mark.parametrize(
    ("out", "taps", "channels", "options"),
    [
        lengthy(1, 7, 32, {"snake": False, "fp32_out": True, "lag": 5}),
        lengthy(192, 2, 64, UPSAMPLES),
    ],
)
def test_a_narrow_conv_matches_its_twin(out, taps, channels, options, kernels, two_sms):
    check_conv(out, taps, channels, 160, options, BF16, kernels)


@pytest.mark.parametrize(
    ("tile", "out", "taps", "rate", "options"),
    [
        lengthy(Tile(128, 96), 192, 2, 40, UPSAMPLES),
        lengthy(Tile(128, 64), 128, 7, 5, {"dilation": 3, "lag": 4}),
    ],
    ids=str,
)
def test_a_wide_conv_matches_its_twin(
    tile, out, taps, rate, options, kernels, two_sms, monkeypatch
):
    monkeypatch.setattr(wide_conv, "tile_for", lambda *_: tile)
    check_conv(out, taps, 128, rate, options, BF16, kernels)


@pytest.mark.skipif(not CUDA, reason="too large for the emulator")
@pytest.mark.parametrize("lag", [0, 70])
@pytest.mark.parametrize("channels", [32, 64, 96, 128, 192, 384, 768])
def test_codec_layers_at_full_size(channels, lag, kernels):
    rate = 1_500_000 // channels
    check_unit(channels, rate, 9, lag, BF16, kernels)
    check_conv(channels * 3 // 2, 2, channels, rate, UPSAMPLES | {"lag": lag}, BF16, kernels)
