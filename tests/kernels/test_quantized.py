import pytest
import torch

from motet.kernels.cpu.linear_int8 import Int8Linear
from motet.kernels.cpu.linear_packed import PackedLinear
from motet.kernels.reference.linear import Linear
from tests.kernels.batches import CUDA, error, normal

OPTIONS = {"rms_eps": 1e-6, "activation": "swiglu"}


@pytest.mark.parametrize("x86", [False, True][: 1 + PackedLinear.available()])
def test_int8_loses_only_the_weights_rounding_even_beside_outliers(x86, monkeypatch):
    monkeypatch.setattr(PackedLinear, "available", lambda: x86)
    weight, bias, x = torch.randn(68, 300) / 17, torch.randn(68), torch.randn(5, 300)
    weight[0], x[4] = 0, 0
    x[1, 7], x[2] = 300, x[2] * 1e4
    int8 = Int8Linear(weight, bias)
    for found, expected in zip(int8(x), Linear(weight, bias)(x), strict=True):
        assert error(found, expected) < 0.01
    torch.testing.assert_close(int8(x[:1]), int8(x)[:1])


@pytest.mark.skipif(not CUDA or torch.cuda.get_device_capability() < (8, 9), reason="needs fp8")
@pytest.mark.parametrize("rows", [1, 2, 8, 30, 64, 512])
def test_fp8_loses_only_the_weights_rounding(rows):
    from motet.kernels.cuda.linear import Fp8Linear

    weight = normal(6144, 1024, dtype=torch.bfloat16, scale=1 / 32)
    x = normal(rows, 1024, dtype=torch.bfloat16)
    scale = weight.float().abs().amax(1, keepdim=True) / 448
    rounded = (weight / scale).to(torch.float8_e4m3fn).float() * scale
    found = Fp8Linear(weight, **OPTIONS)(x)
    assert error(found, Linear(rounded, **OPTIONS)(x.float())) < 6e-3
    assert error(found, Linear(weight.float(), **OPTIONS)(x.float())) < 0.05
