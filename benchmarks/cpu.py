"""Measures this CPU's limit for Qwen3-TTS, and then motet's speed beside it.

python benchmarks/cpu.py ~/.cache/motet/random/qwen-0.6b --quantize none int8 --streams 1 8

The limit for a frame is the time to read its weights, plus the time for its codec's arithmetic.
"""

import argparse
import asyncio
import json
import math
import statistics
import time
from pathlib import Path

import numpy as np
import torch

from motet import AsyncSynthesizer
from motet.engine.cores import usable_cores
from motet.kernels.cpu.jit.compiler import Floats, Int, Kernel
from motet.kernels.cpu.jit.functions import multiply_add
from motet.kernels.cpu.jit.language import Part, Value, Variable, span, target, zeros
from motet.kernels.cpu.jit.program import launch, team
from motet.kernels.cpu.jit.target import host
from motet.models.checkpoint import Weights

FRAME_SECONDS = 0.08
CODEC_FLOP = 62e9 * FRAME_SECONDS
TEXT = "The teacher found an old photograph, near the river, last night."
CHAINS = 6
"""Independent sums, which are enough to keep a core's multipliers busy."""


class Probe:
    values: Floats
    count: Int


@Kernel
def read_memory(a: Probe, task: Value) -> None:
    """Read from four places at once, which is faster than from one."""
    width, first = target().width, a.values + task * a.count
    sums = [Variable(zeros()) for _ in range(4)]
    for at in span(a.count // 4, step=width):
        for index, total in enumerate(sums):
            total.value += first[Part(at + index * (a.count // 4), width)]
    first[Part(0, width)] = sum(total.value for total in sums) * 0.0


@Kernel
def only_multiply(a: Probe, task: Value) -> None:
    width, first = target().width, a.values + task * 1024
    factor, *starts = (first[Part(index * width, width)] for index in range(CHAINS + 1))
    sums = [Variable(start) for start in starts]
    for _ in span(a.count):
        for total in sums:
            total.value = multiply_add(total.value, factor, factor)
    first[Part(0, width)] = sum(total.value for total in sums)


def best_seconds(kernel: Kernel, tasks: int, values: torch.Tensor, count: int) -> float:
    times = []
    for _ in range(7):
        start = time.perf_counter()
        launch(kernel, tasks, values=values, count=count)
        times.append(time.perf_counter() - start)
    return min(times)


def measure_machine() -> tuple[float, float]:
    """Give the bytes read and the floating-point operations done in a second, at their best."""
    values, tasks, turns = torch.from_numpy(np.ones(1 << 28, np.float32)), 256, 100_000
    bandwidth = values.nbytes / best_seconds(read_memory, tasks, values, len(values) // tasks)
    flop = 2 * tasks * turns * CHAINS * host().width
    return bandwidth, flop / best_seconds(only_multiply, tasks, values, turns)


def weights_in_a_frame(folder: Path) -> int:
    """The talker's layers and each head are read once, and the predictor's once for each code."""
    shapes = Weights(folder, torch.device("cpu")).shapes
    passes = (
        json.loads((folder / "config.json").read_text())["talker_config"]["num_code_groups"] - 1
    )
    reads = {"talker.model.layers.": 1, "_head.": 1, "code_predictor.model.layers.": passes}
    return sum(
        times * math.prod(shape)
        for name, shape in shapes.items()
        for part, times in reads.items()
        if part in name
    )


async def seconds_for_a_frame(tts: AsyncSynthesizer, streams: int, frames: int) -> float:
    """Time whole requests, from their text to their last sample, the prefill included."""
    start = time.perf_counter()
    requests = (
        tts.say(f"{time.time_ns() % 1000} {TEXT}", raw=True, max_new_tokens=frames, seed=seed)
        for seed in range(streams)
    )
    audio_seconds = sum(speech.seconds for speech in await asyncio.gather(*requests))
    return (time.perf_counter() - start) / audio_seconds * FRAME_SECONDS


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="from `motet bench-checkpoint`")
    parser.add_argument("--quantize", nargs="+", default=["none", "int8"])
    parser.add_argument("--streams", nargs="+", type=int, default=[1])
    parser.add_argument("--frames", type=int, default=40)
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--threads", type=int, default=usable_cores())
    options = parser.parse_args()
    team().resize(options.threads)
    for quantize in options.quantize:
        weight_bytes = weights_in_a_frame(options.folder) * (1 if quantize == "int8" else 2)
        settings = {"device": "cpu", "quantize": quantize, "threads": options.threads}
        async with AsyncSynthesizer(str(options.folder), **settings) as tts:
            for streams in options.streams:
                await seconds_for_a_frame(tts, streams, frames=4)  # to warm up
                runs = [
                    (*measure_machine(), await seconds_for_a_frame(tts, streams, options.frames))
                    for _ in range(options.runs)
                ]
                bandwidth, rate, seconds = map(statistics.median, zip(*runs, strict=True))
                limit = weight_bytes / streams / bandwidth + CODEC_FLOP / rate
                print(
                    f"{quantize}, {streams} at once: RTF {seconds / FRAME_SECONDS:.2f}",
                    f"limit {limit / FRAME_SECONDS:.2f} ({seconds / limit:.2f} times),",
                    f"with {bandwidth / 1e9:.1f} GB/s and {rate / 1e9:.0f} GFLOP/s",
                )


if __name__ == "__main__":
    asyncio.run(main())
