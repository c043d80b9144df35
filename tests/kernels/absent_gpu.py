"""Compiles full-size layers for a GPU that is not here: `absent_gpu.py CAPABILITY SHARED_BYTES`."""

import sys

import torch
import triton
from triton.backends.compiler import GPUTarget

from motet.kernels.cuda import attention, conv, matmul, sampler
from motet.kernels.cuda.fused import fused
from motet.kernels.cuda.launch import compile_ahead
from motet.kernels.reference.attention import rope_table
from motet.kernels.reference.conv import Signal, Snake
from motet.kernels.reference.sampler import SamplingBatch
from motet.kernels.rows import Frames, Rows, StateLayout

CAPABILITY, SHARED_BYTES = map(int, sys.argv[1:])


class Driver:
    def __init__(self):
        self.utils = self

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", CAPABILITY, 32)

    def get_device_properties(self, device):
        return {"multiprocessor_count": 100, "max_shared_mem": SHARED_BYTES}


def empty(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def launch_layers(kernels):
    linear = kernels.linear(empty(6144, 1024), rms_eps=1e-6, activation="swiglu")
    for rows in (1, 8, 32, 128, 256, 512):
        linear(empty(rows, 1024))
    kernels.linear(empty(2048, 6144))(empty(64, 6144), empty(64, 2048))

    ints = empty(64, dtype=torch.int32)
    attend = kernels.attention(16, 8, rope_table(9, 128, 1e6, ints.device))
    for count in (1, 64):
        rows = Rows(slots=ints[:count], positions=ints[:count], table=ints[None], distinct=True)
        attend(empty(count, 4096), empty(9, 2, 8, 8, 128), rows)

    logits = empty(64, 1, 2048, dtype=torch.float32)
    kernels.sampler()(logits, SamplingBatch(ints, logits[:, 0, :4], ints.long(), ints), 0)

    for channels, rate in ((768, 8), (384, 160), (192, 640), (96, 1920)):
        layout, snake = StateLayout(), Snake(*empty(2, channels, dtype=torch.float32))
        weights = (empty(channels, taps, channels) for taps in (7, 1))
        convs = [kernels.conv(layout, w, empty(channels), rate=rate, snake=snake) for w in weights]
        columns = dict.fromkeys(("slots", "positions", "before", "after", "totals"), ints)
        frames = Frames(**columns, state=empty(9, layout.size))
        kernels.residual_unit(*convs, None)(Signal(*empty(2, 64 * rate, channels)), frames)


triton.runtime.driver.set_active(Driver())
with compile_ahead():
    launch_layers(fused())
for function in (
    matmul.vector,
    matmul.resident,
    matmul.tiled,
    conv._conv,
    attention._attention,
    attention.vector_attention,
    sampler._sample,
):
    compiled = function.device_caches[0][0].values()
    assert compiled, function
    for kernel in compiled:
        assert kernel.metadata.shared <= SHARED_BYTES, (kernel.name, kernel.metadata.shared)
        assert ("griddepcontrol.wait" in kernel.asm["ptx"]) == (CAPABILITY >= 90)

# Triton can miss that a loop changes a variable, and then drops the loop. The interpreter does not.
(sampling,) = sampler._sample.device_caches[0][0].values()
assert "scf.while" in sampling.asm["ttgir"]
