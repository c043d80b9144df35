import pytest
import torch

from motet.kernels.reference.linear import Linear
from tests.kernels.batches import CUDA, error, normal

OPTIONS = {"rms_eps": 1e-6, "activation": "swiglu"}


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
