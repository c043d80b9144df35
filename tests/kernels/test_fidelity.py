"""At full size, the fused bfloat16 path is as close to float32 as plain bfloat16 torch is."""

from dataclasses import replace

import pytest
import torch

from motet.kernels.sampler import Sampler
from motet.kernels.suite import Kernels
from motet.models.placement import Placement
from tests.kernels.batches import CUDA, DEVICE, error

if not CUDA:
    pytest.skip("needs a GPU", allow_module_level=True)

from benchmarks.kernels import decode_of, load, step_of
from motet.kernels.fused import fused

ROWS, FRAMES = (1, 8, 64, 256), (1, 64)


@torch.inference_mode()
def results(name, kernels, dtype, frames=FRAMES):
    """Logits under forced codes, for each of ROWS, and then a waveform for each of `frames`."""
    recorded = []

    class Forced(Sampler):
        def __call__(self, logits, draws, channel, seen=None):
            recorded.append(logits.nan_to_num(torch.nan, neginf=0).flatten())
            ids = (draws.slots * 37 + channel) % min(logits.shape[2], 1024)
            return ids[:, None].repeat(1, logits.shape[1])

    on = Placement(DEVICE, dtype, replace(kernels, sampler=Forced))
    loaded, sampling = load(name, on, on)
    found = {}
    for rows in ROWS:
        recorded.clear()
        step_of(loaded.model, sampling, on, rows, context=40)()
        found[f"logits of {rows} rows"] = torch.cat(recorded)
    return found | {f"waveform of {n} frames": decode_of(loaded, on, n)() for n in frames}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen-1.7b", "higgs", "moss"])
def test_fusing_costs_no_accuracy(name):
    exact = results(name, Kernels(), torch.float32)
    plain, ours = (results(name, kernels, torch.bfloat16) for kernels in (Kernels(), fused()))
    for what, expected in exact.items():
        errors = error(ours[what], expected), error(plain[what], expected)
        print(f"{name}, {what}: fused {errors[0]:.4f}, plain {errors[1]:.4f}")
        assert errors[0] <= errors[1] * 1.05, what


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.get_device_capability() < (8, 9), reason="needs fp8")
def test_fp8_weights_keep_the_logits_close():
    exact = results("qwen-1.7b", Kernels(), torch.float32, frames=())
    for what, found in results("qwen-1.7b", fused("fp8"), torch.bfloat16, frames=()).items():
        print(f"fp8, {what}: {error(found, exact[what]):.4f}")
        assert error(found, exact[what]) < 0.1, what
