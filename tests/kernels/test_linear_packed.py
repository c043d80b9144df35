import pytest
import torch

from motet.kernels.cpu.linear_packed import PackedLinear
from motet.kernels.suite import Kernels
from motet.models.placement import Placement

pytestmark = pytest.mark.skipif(not PackedLinear.available(), reason="not an x86 CPU")
PACKING = Placement(kernels=Kernels(packs=True))


@pytest.mark.parametrize(("rows", "out", "width"), [(1, 2, 12), (3, 66, 40), (37, 512, 1024)])
def test_bfloat16_weights_are_packed_and_give_the_float32_result(rows, out, width):
    torch.manual_seed(0)
    weight = (torch.randn(out, width) * 0.02).bfloat16().float()
    bias, x, residual = torch.randn(out), torch.randn(rows, width), torch.randn(rows, out // 2)
    options = {"norm": torch.randn(width), "rms_eps": 1e-6, "activation": "swiglu"}
    packed, plain = (
        placement.linear(weight, bias, **options) for placement in (PACKING, Placement())
    )
    assert isinstance(packed, PackedLinear)
    torch.testing.assert_close(packed(x, residual), plain(x, residual))


@pytest.mark.parametrize("weight", [torch.full((4, 4), 0.1), torch.full((4, 4), 2.0**17)])
def test_weights_that_16_bits_cannot_hold_stay_in_float32(weight):
    assert not isinstance(PACKING.linear(weight), PackedLinear)
