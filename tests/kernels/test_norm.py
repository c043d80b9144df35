import pytest

pytest.importorskip("triton")

from motet.kernels.cuda.norm import TritonNorm
from motet.kernels.reference.norm import Norm
from tests.kernels.batches import assert_close, normal


@pytest.mark.parametrize("width", [12, 1280])
@pytest.mark.parametrize("centred", [False, True])
def test_the_fused_norm_matches_its_twin(centred, width, dtype):
    weight, bias = normal(2, width, dtype=dtype)
    x = (normal(3, width + 16, dtype=dtype) + 2)[:, 16:]
    x[1] = 0
    found = TritonNorm(weight, bias if centred else None, 1e-5)(x)
    expected = Norm(weight.float(), bias.float() if centred else None, 1e-5)(x.float())
    assert_close(found, expected, dtype)
