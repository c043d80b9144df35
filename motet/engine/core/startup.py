"""Builds a warm batcher from settings and a checkpoint."""

import gc
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from motet.engine.core import sizing
from motet.engine.core.backends import Backend, choose_backend, fall_back
from motet.engine.core.batcher import Batcher
from motet.engine.core.clip_runner import ClipRunner
from motet.engine.core.clips import ClipQueue
from motet.engine.core.costs import Costs
from motet.engine.core.host_costs import measure_host
from motet.engine.core.runner import Runner
from motet.engine.core.scheduler import Scheduler
from motet.engine.core.stream import FrameSpec
from motet.engine.core.vocoder import Vocoder
from motet.engine.cores import usable_cores
from motet.engine.messages import Ready
from motet.engine.settings import Settings
from motet.errors import StartupError
from motet.kernels.rows import MAX_CHUNK
from motet.kernels.suite import KernelError
from motet.kv_cache.pages import Pages
from motet.kv_cache.pool import PagePool
from motet.models import registry
from motet.models.checkpoint import count_parameters
from motet.models.model import Loaded
from motet.models.prompt import Capabilities
from motet.models.source import Source

NARROW = 512
"""On a CPU, a model up to this width gains nothing from threads within an operation. The step
and the codec then have a core each."""


@dataclass(frozen=True)
class StartedEngine:
    batcher: Batcher
    clips: ClipQueue | None
    loaded: Loaded
    capabilities: Capabilities
    ready: Ready


def start_engine(
    settings: Settings, source: Source, wake: Callable[[], None], backend: Backend | None = None
) -> StartedEngine:
    """Load the checkpoint and warm up. Call this, and use the result, in inference mode.

    An eager executor calls `wake` when a launch is done. Pass `backend` if it is chosen already.
    """
    try:
        try:
            return _start(backend or choose_backend(settings), source, wake)
        except KernelError as error:
            backend = fall_back(settings, error)
        gc.collect()  # The first attempt's weights must go before they are loaded again.
        return _start(backend, source, wake)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"The GPU has too little memory for {source.name}. {sizing.remedies(settings)}"
        ) from error


def load(backend: Backend, source: Source, allowed: float | None) -> Loaded:
    """Read the weights onto the device, but for those that memory is too short for."""
    weight_bytes = count_parameters(source.weight_folders) * backend.dtype.itemsize
    offload = sizing.should_offload(backend.settings, allowed, weight_bytes)
    with registry.reading(source):
        loaded: Loaded = registry.module(source, "model").load(source, *backend.placements(offload))
    return loaded


def _needs(backend: Backend, loaded: Loaded) -> sizing.Needs:
    codec, backbone = loaded.codec, loaded.model.backbone.config
    frame_bytes = sizing.CODEC_ACTIVATIONS * codec.frame_values * codec.dtype.itemsize
    workspace = backend.workspace_bytes + sizing.LEAST_CODEC_FRAMES * frame_bytes
    if loaded.encode and loaded.encoder_device == backend.device:
        workspace += sizing.CLIP_WORKSPACE_BYTES
    return sizing.Needs(
        workspace,
        stream_workspace=backend.stream_workspace_bytes + frame_bytes,
        state=codec.layout.size * codec.dtype.itemsize,
        position=backbone.layers * math.prod(backbone.page_shape(1)) * backend.dtype.itemsize,
    )


def _start(backend: Backend, source: Source, wake: Callable[[], None]) -> StartedEngine:
    settings, device, page_size = backend.settings, backend.device, backend.kernels.page_size
    capabilities = registry.prompter(source).capabilities
    allowed = backend.claim_memory()
    loaded = load(backend, source, allowed)
    left = None if allowed is None else allowed - backend.held_bytes()
    sizes = sizing.divide(settings, left, _needs(backend, loaded), backend.most_streams, page_size)

    config = loaded.model.backbone.config
    narrow = device.type == "cpu" and config.hidden <= NARROW
    offloaded = loaded.encoder_device != device
    if narrow:
        torch.set_num_threads(1)
    elif offloaded:  # A clip that is encoded on the host must leave cores for the streams.
        torch.set_num_threads(max(1, usable_cores() // 2))

    positions, graphs = sizes.pages * page_size, backend.graphs
    context, max_rows = min(capabilities.context, positions), max(256, sizes.streams * 3 // 2)
    shape = config.page_shape(page_size)
    pages = Pages(config.layers, shape, sizes.pages, sizes.streams, context, backend.dtype, device)
    runner = Runner(loaded.model, pages, sizes.streams, max_rows, graphs, wake)
    spec = FrameSpec(
        loaded.model.codebooks,
        capabilities.hop,
        capabilities.sample_rate,
        loaded.codec.lag,
        capabilities.delay_steps,
        capabilities.silent_frames,
        max_chunk=MAX_CHUNK,
    )
    vocoder = Vocoder(loaded.codec, spec, sizes.streams, sizes.voices, device, graphs, wake)
    if graphs:
        with backend.compiling():  # This uses all cores. Warm-up would compile one at a time.
            runner.rehearse()
            vocoder.rehearse()
    step, buckets = runner.warm_up()
    parallel = narrow and usable_cores() > 1
    costs = Costs(step, vocoder.warm_up(), buckets, parallel, measure_host(runner, spec))
    scheduler = Scheduler(PagePool(sizes.pages, page_size), sizes.streams, max_rows, costs)
    batcher = Batcher(scheduler, runner, vocoder, context, settings.max_queue, time.monotonic)
    clips = None
    if loaded.encode:
        encoder = ClipRunner(loaded.encode, spec.sample_rate, graphs and not offloaded, wake)
        encoder.warm_up()
        clips = ClipQueue(encoder, settings.max_queue, scheduler.policy, time.monotonic)

    ready = Ready(
        device.type,
        str(backend.dtype).removeprefix("torch."),
        sizes.streams,
        positions,
        context,
        backend.held_bytes(),
        backend.name,
        offloaded,
        real_time_factor=costs.round(1) / capabilities.frame_seconds,
    )
    return StartedEngine(batcher, clips, loaded, capabilities, ready)
