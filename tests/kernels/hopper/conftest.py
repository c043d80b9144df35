import shutil

import pytest
import torch

from tests.kernels.batches import CUDA


@pytest.fixture(autouse=True)
def hopper(monkeypatch):
    """Use the GPU if it is a Hopper. Without any GPU, emulate one."""
    if CUDA:
        if torch.cuda.get_device_capability() != (9, 0):
            pytest.skip("needs a Hopper GPU")
        return
    if not shutil.which("g++"):
        pytest.skip("the emulator needs g++")
    from motet.kernels.hopper import nvrtc
    from tests.kernels.hopper import emulator

    monkeypatch.setattr(nvrtc, "_run", emulator.run)
    monkeypatch.setattr(nvrtc, "_tensor_map", emulator.tensor_map)
