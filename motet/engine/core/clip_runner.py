"""Runs a family's clip encoder beside the running streams."""

from collections import deque
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from motet.engine.core.executors import EagerExecutor, Pending, graph_executor, side_thread
from motet.models.clip_encoder import ClipEncoder, Part
from motet.models.prompt import EncodedClip, Ids, Samples

GRAPH_SECONDS = (2, 3, 4, 5.2, 6.4, 8, 10.6, 13, 16, 20.6, 25, 30.7)
"""A graph is captured for each of these lengths, and a clip is padded to the next one. The last
holds the longest clip, with the silence that is put after it."""


class ClipRunner:
    """Runs the encoder on clips in order, and does not make the caller wait. Two may be in flight.

    With graphs, each part of the encoder is one replay on a CUDA stream of its own. An eager
    encoder launches some thousand kernels from Python, which takes the interpreter from the loop.
    """

    def __init__(
        self, encoder: ClipEncoder, sample_rate: int, graphs: bool, wake: Callable[[], None]
    ) -> None:
        self._encoder = encoder
        self._sample_rate = sample_rate
        self.seconds: dict[int, float] = {}
        """How long each captured size takes when it has the device to itself."""
        device, thread = encoder.device, side_thread(encoder.device)
        functions = [partial(_run_part, part) for part in encoder.parts]
        self._eager = [EagerExecutor(function, device, thread, wake) for function in functions]
        self._graphs: list[EagerExecutor[int]] = []
        if graphs:
            self._graphs = [graph_executor(f, device, priority=-1, wake=wake) for f in functions]
        self._launched: deque[tuple[list[Pending], int]] = deque()
        """The pending outputs and the length of each clip in flight, oldest first."""

    @property
    def wakes_when_done(self) -> bool:
        return all(executor.wakes_when_done for executor in self._graphs)

    def warm_up(self, lengths: tuple[float, ...] = GRAPH_SECONDS) -> None:
        """Capture a graph for each of these lengths in seconds, and encode one clip."""
        noise = np.random.default_rng(0).normal(0, 0.1, self._sample_rate).astype(np.float32)
        sizes = [round(seconds * self._sample_rate) for seconds in lengths] if self._graphs else []
        for size, executor in product(sizes, self._graphs):  # while no graph holds memory yet
            executor.rehearse(size, _pack(noise, size))
        for size in sorted(sizes, reverse=True):
            values = _pack(noise, size)
            self.seconds[size] = max(executor.prepare(size, values) for executor in self._graphs)
        self.launch(noise)
        self.result()

    def launch(self, samples: Samples) -> float:
        """Start on a clip, and return the least seconds that it will take, if that is known."""
        captured = min((size for size in self.seconds if size >= len(samples)), default=None)
        size, executors = (captured, self._graphs) if captured else (len(samples), self._eager)
        values = _pack(samples, size)
        outputs = [executor.launch(size, values) for executor in executors]
        self._launched.append((outputs, len(samples)))
        return self.seconds.get(size, 0.0)

    def done(self) -> bool:
        """Whether the oldest clip in flight is done."""
        return all(pending.done() for pending in self._launched[0][0])

    def result(self) -> EncodedClip:
        """Wait for the oldest clip in flight, and return its encoding."""
        parts, length = self._launched.popleft()
        outputs = [pending.result() for pending in parts]
        return deepcopy(self._encoder.assemble(outputs, length))  # the outputs are reused


def _pack(samples: Samples, size: int) -> Ids:
    """Lay out the samples' bits, zeros up to `size`, and then the clip's length."""
    values = np.zeros(size + 1, np.int32)
    values[: len(samples)], values[-1] = samples.view(np.int32), len(samples)
    return values


def _run_part(part: Part, size: int, values: Tensor) -> Tensor:
    return part(values[:size].view(torch.float32), values[size])
