import os
import sys

import pytest
import torch

from tests.kernels.batches import CUDA, DTYPES

if not CUDA:
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it on import


@pytest.fixture(autouse=True)
def exact_and_seeded(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def interpreted_loop_bounds(monkeypatch):
    """Triton 3.6's interpreter reads a loop's bounds in a way that numpy 2.4 refuses."""
    if CUDA or "triton" not in sys.modules:
        return
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor

    def patch(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    monkeypatch.setattr(interpreter, "_patch_lang_tensor", patch)


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param
