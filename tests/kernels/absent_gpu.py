"""Compiles the kernels for a GPU that is not here: `absent_gpu.py CAPABILITY SHARED_BYTES`.

A compilation takes seconds, so each kernel is launched once, at a real model's sizes. The two
pipelined kernels are also launched with each tile that comes near the shared memory's limit.
"""

import sys
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from motet.kernels.cuda import (
    attention,
    bookkeeping,
    conv,
    embedding,
    history,
    matmul,
    norm,
    sampler,
    tiles,
)
from motet.kernels.cuda.fused import triton_kernels
from motet.kernels.cuda.launch import compile_ahead
from motet.kernels.reference.attention import HeadNorm, rope_table
from motet.kernels.reference.bookkeeping import Outcome, Progress
from motet.kernels.reference.conv import Signal, Snake
from motet.kernels.reference.linear import Hidden
from motet.kernels.reference.sampler import Ending, SamplingBatch
from motet.kernels.rows import Frames, Rows, StateLayout

CAPABILITY, SHARED_BYTES = map(int, sys.argv[1:])
DTYPE = torch.bfloat16 if CAPABILITY >= 80 else torch.float32  # as `--dtype auto` chooses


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


def empty(*shape, dtype=DTYPE):
    return torch.empty(shape, dtype=dtype, device="meta")


INTS = empty(64, dtype=torch.int32)


def fullest(choices):
    """For each size of pipeline buffer, the tile that takes the most shared memory, if it is near
    the limit."""
    by_buffer = {(t.rows + t.columns + t.extra) * t.depth * 2: t.fitted() for t in choices}
    return [tile for size, tile in by_buffer.items() if size * tile.stages > 0.8 * SHARED_BYTES]


def launch_matmuls(kernels):
    linear = kernels.linear(empty(6144, 1024), rms_eps=1e-6, activation="swiglu")
    for rows in (1, 8, 64):
        linear(empty(rows, 1024))
    if CAPABILITY >= 89:
        triton_kernels(fp8=True).linear(empty(2048, 2048))(empty(64, 2048))
    down = kernels.linear(empty(2048, 6144))
    for tile in fullest(tiles._LINEAR) if torch.bfloat16 == DTYPE else ():
        with patch.object(tiles, "linear_tile", return_value=tile):
            down.add_to(Hidden(empty(256, 2048)), empty(256, 6144))


def launch_step(kernels):
    kernels.embedding([empty(2048, 2048)] * 16)(empty(64, 16, dtype=torch.int32))
    gains = HeadNorm(*empty(2, 128, dtype=torch.float32), 1e-6)
    attend = attention.TritonAttention(16, 8, rope_table(9, 128, 1e6, INTS.device), norm=gains)
    for count in (1, 8):
        rows = Rows(slots=INTS[:count], positions=INTS[:count], table=INTS[None], distinct=True)
        attend(empty(count, 4096), empty(9, 2, 8, 8, 128), rows)
    logits = empty(64, 1, 2048, dtype=torch.float32)
    batch, seen = SamplingBatch(INTS, logits[:, 0, :4], INTS.long(), INTS), logits.byte()
    kernels.sampler().lead(logits[:, 0], batch, seen, Ending(7, 2), INTS, empty(2048, 1024))
    hidden = kernels.norm(empty(2048), empty(2048), 1e-6)(empty(64, 2048))
    ids, books = empty(64, 17, dtype=torch.int32), kernels.bookkeeping()
    books.begin(Progress(ids, INTS), ids, rows, INTS, page_size=8)
    books.end(Progress(ids, INTS), INTS, Outcome(ids, ids, INTS > 0, INTS > 0), hidden[:, 0])


def launch_codec(kernels):
    def unit(channels, rate):
        snake = Snake(*empty(2, channels, dtype=torch.float32))
        weights = (empty(channels, taps, channels) for taps in (7, 1))
        return [kernels.conv(layout, w, empty(channels), rate=rate, snake=snake) for w in weights]

    layout = StateLayout()
    narrow, (wide, _) = unit(192, 640), unit(768, 8)
    depthwise = kernels.depthwise_conv(layout, empty(7, 1024), empty(1024), rate=2)
    columns = dict.fromkeys(("slots", "positions", "before", "after", "totals"), INTS)
    frames = Frames(**columns, state=empty(9, layout.size))
    kernels.residual_unit(*narrow, None)(Signal(*empty(2, 64 * 640, 192)), frames)
    depthwise(empty(128, 1024), frames)
    attend = kernels.attention(12, 12, rope_table(9, 64, 1e4, INTS.device), window=250, rate=2)
    attend(empty(128, 2304), empty(9, 2, 282, 12, 64), frames)
    for tile in fullest(tiles._CONV_IN_ONE_WAVE) if torch.bfloat16 == DTYPE else ():
        with patch.object(tiles, "conv_tile", return_value=tile):
            wide(empty(512, 768), frames)


triton.runtime.driver.set_active(Driver())
with compile_ahead():
    for launches in (launch_matmuls, launch_step, launch_codec):
        launches(triton_kernels())

functions = [matmul.vector, matmul.tiled, matmul.sum_squares, embedding._embed, sampler._sample]
functions += [attention._attention, attention.vector_attention, attention.chunk_attention]
functions += [norm._norm, bookkeeping._begin_step, bookkeeping._end_step]
functions += [conv._conv, history._depthwise, history._remember]
functions += [matmul.resident] if torch.bfloat16 == DTYPE else []
for function in functions:
    compiled = function.device_caches[0][0].values()
    print(function.__name__, *(kernel.metadata.shared for kernel in compiled))
    assert compiled, function
    for kernel in compiled:
        assert kernel.metadata.shared <= SHARED_BYTES, (kernel.name, kernel.metadata.shared)
        assert ("griddepcontrol.wait" in kernel.asm["ptx"]) == (CAPABILITY >= 90)

# Triton can miss that a loop changes a variable, and then drops the loop. The interpreter does not.
(sampling,) = sampler._sample.device_caches[0][0].values()
assert "scf.while" in sampling.asm["ttgir"]
