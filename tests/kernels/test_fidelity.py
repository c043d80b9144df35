"""At full size, the fused bfloat16 path is as close to float32 as plain bfloat16 torch is."""

from dataclasses import replace

import pytest
import torch

from motet.kernels.reference.sampler import Sampler
from motet.kernels.suite import Kernels
from motet.models.placement import Placement
from tests.kernels.batches import CUDA, DEVICE, error

if not CUDA:
    pytest.skip("needs a GPU", allow_module_level=True)

from benchmarks.kernels import decode_of, load, step_of
from motet.kernels.cuda.fused import fused

ROWS, FRAMES = (1, 8, 64, 256), (1, 64)


@torch.inference_mode()
def results(name, kernels, dtype, frames=FRAMES):
    """Logits under forced codes, for each of ROWS, and then a waveform for each of `frames`."""
    recorded = []

    class Forced(Sampler):
        def __call__(self, logits, sampling, channel, seen=None):
            recorded.append(logits.nan_to_num(torch.nan, neginf=0).flatten())
            ids = (sampling.slots * 37 + channel) % min(logits.shape[2], 1024)
            return ids[:, None].repeat(1, logits.shape[1])

    placement = Placement(DEVICE, dtype, replace(kernels, sampler=Forced))
    loaded, sampling = load(name, placement, placement)
    found = {}
    for rows in ROWS:
        recorded.clear()
        step_of(loaded.model, sampling, placement, rows, context=40)()
        found[f"logits of {rows} rows"] = torch.cat(recorded)
    for n in frames:  # the error of a single frame is largely chance
        calls = [decode_of(loaded, placement, n)() for _ in range(max(frames) // n)]
        found[f"waveform, {n} frames a call"] = torch.cat(calls)
    return found


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen-1.7b", "higgs", "moss"])
def test_fusing_costs_no_accuracy(name):
    exact = results(name, Kernels(), torch.float32)
    plain, ours = (results(name, kernels, torch.bfloat16) for kernels in (Kernels(), fused()))
    errors = {what: (error(ours[what], x), error(plain[what], x)) for what, x in exact.items()}
    for what, (fused_error, plain_error) in errors.items():
        print(f"{name}, {what}: fused {fused_error:.4f}, plain {plain_error:.4f}")
    assert all(fused_error <= plain_error * 1.05 for fused_error, plain_error in errors.values())


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.get_device_capability() < (8, 9), reason="needs fp8")
def test_fp8_weights_keep_the_logits_close():
    exact = results("qwen-1.7b", Kernels(), torch.float32, frames=())
    for what, found in results("qwen-1.7b", fused("fp8"), torch.bfloat16, frames=()).items():
        print(f"fp8, {what}: {error(found, exact[what]):.4f}")
        assert error(found, exact[what]) < 0.13, what  # Large steps round their inputs too.
