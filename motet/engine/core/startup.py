"""Builds a warm batcher from settings and a checkpoint."""

import math
import os
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from motet.engine.core import sizing
from motet.engine.core.batcher import Batcher
from motet.engine.core.costs import Costs
from motet.engine.core.runner import Runner
from motet.engine.core.scheduler import Scheduler
from motet.engine.core.stream import FrameSpec
from motet.engine.core.vocoder import Vocoder
from motet.engine.messages import Ready
from motet.engine.settings import Dtype, Settings
from motet.errors import StartupError
from motet.kernels.cpu.linear_packed import PackedLinear
from motet.kernels.suite import Kernels
from motet.kv_cache.pages import Pages
from motet.kv_cache.pool import PagePool
from motet.models import registry
from motet.models.model import Loaded
from motet.models.placement import Placement
from motet.models.prompt import Capabilities
from motet.models.source import Source

NARROW = 512
"""Up to this width a model gains nothing from threads within an operation. The step and the
codec then have a core each."""
WORKSPACE_BYTES = 2.5 * sizing.GB
"""Kept back on a GPU for CUDA's own context, the graphs' activations and the clip encoder's."""


@dataclass(frozen=True)
class StartedEngine:
    batcher: Batcher
    loaded: Loaded
    capabilities: Capabilities
    device: torch.device
    ready: Ready


def placements(settings: Settings) -> tuple[Placement, Placement]:
    """For the model, and for its codec."""
    present = {
        "cuda": torch.cuda.is_available(),
        "mps": torch.backends.mps.is_available(),
        "cpu": True,
    }
    name = next(n for n in present if present[n]) if settings.device == "auto" else settings.device
    if not present[name]:
        raise StartupError(
            f"No {name.upper()} GPU is available to torch {torch.__version__}. "
            "Check the driver and the torch build, or use --device cpu."
        )
    home = {"none": name, "fp8": "cuda", "int8": "cpu"}[settings.quantize]
    if name != home:
        raise StartupError(f"--quantize {settings.quantize} needs --device {home}.")
    if settings.attention == "flash" and name != "cuda":
        raise StartupError("--attention flash needs --device cuda.")

    kernels = codec_kernels = Kernels()
    if name == "cuda":
        from motet.kernels.cuda.fused import fused

        kernels = fused("fp8" if settings.quantize == "fp8" else "none", settings.attention)
        codec_kernels = fused()
    elif settings.quantize == "int8":
        from motet.kernels.cpu.linear_int8 import Int8Linear

        kernels = Kernels(linear=Int8Linear)
    elif name == "cpu":
        kernels = codec_kernels = Kernels(packs=PackedLinear.available())

    def dtype(choice: Dtype, auto: torch.dtype) -> torch.dtype:
        return {"auto": auto, "bfloat16": torch.bfloat16, "float32": torch.float32}[choice]

    device = torch.device(name)
    placement = Placement(
        device, dtype(settings.dtype, torch.bfloat16 if name == "cuda" else torch.float32), kernels
    )
    return placement, Placement(device, dtype(settings.codec_dtype, placement.dtype), codec_kernels)


def start_engine(settings: Settings, source: Source, wake: Callable[[], None]) -> StartedEngine:
    """Call and use it in inference mode. An eager lane calls `wake` when a launch is done."""
    placement, codec_placement = placements(settings)
    cuda = placement.device.type == "cuda"
    torch.backends.cudnn.allow_tf32 = False  # a clip's codes flip easily
    free = torch.cuda.mem_get_info()[0] if cuda else 0
    capabilities = registry.prompter(source).capabilities
    with registry.reading(source):
        loaded: Loaded = registry.module(source, "model").load(source, placement, codec_placement)

    memory = None
    if cuda:
        torch.cuda.empty_cache()
        budget = min(free, settings.gpu_memory * sizing.GB) if settings.gpu_memory else 0.9 * free
        memory = budget - torch.cuda.memory_reserved() - WORKSPACE_BYTES
    config, page_size = loaded.model.backbone.config, placement.kernels.page_size
    narrow = placement.device.type == "cpu" and config.hidden <= NARROW
    if narrow:
        torch.set_num_threads(1)
    sizes = sizing.divide(
        settings,
        memory,
        most_streams=512 if cuda else 32,
        state_bytes=loaded.codec.layout.size * loaded.codec.dtype.itemsize,
        position_bytes=config.layers * math.prod(config.page_shape(1)) * placement.dtype.itemsize,
        page_size=page_size,
    )

    positions, graphs = sizes.pages * page_size, placement.kernels.graphable
    context, max_rows = min(capabilities.context, positions), max(256, sizes.streams * 3 // 2)
    shape = config.page_shape(page_size)
    pages = Pages(
        config.layers, shape, sizes.pages, sizes.streams, context, placement.dtype, placement.device
    )
    runner = Runner(loaded.model, pages, sizes.streams, max_rows, graphs, wake)
    spec = FrameSpec(
        loaded.model.codebooks,
        capabilities.hop,
        capabilities.sample_rate,
        loaded.codec.lag,
        capabilities.delay_steps,
        capabilities.silent_frames,
    )
    vocoder = Vocoder(
        loaded.codec, spec, sizes.streams, sizes.voices, placement.device, graphs, wake
    )
    if graphs:
        from motet.kernels.cuda.launch import compile_ahead

        with compile_ahead():  # on all cores, where warm-up would compile one kernel at a time
            runner.rehearse()
            vocoder.rehearse()
    step, buckets = runner.warm_up()
    costs = Costs(step, vocoder.warm_up(), buckets, parallel=narrow and (os.cpu_count() or 1) > 1)
    scheduler = Scheduler(PagePool(sizes.pages, page_size), sizes.streams, max_rows, costs)
    batcher = Batcher(scheduler, runner, vocoder, context, settings.max_queue, time.monotonic)

    if cuda:
        torch.cuda.empty_cache()
    held = torch.cuda.memory_reserved() if cuda else 0
    dtype = str(placement.dtype).removeprefix("torch.")
    ready = Ready(placement.device.type, dtype, sizes.streams, positions, context, held)
    return StartedEngine(batcher, loaded, capabilities, placement.device, ready)
