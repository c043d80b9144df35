"""Runs a back end's fast kernels against the reference ones, on one checkpoint.

The codes are forced. Otherwise one different choice would send the two runs apart for good.
"""

import gc
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from motet.engine.core import startup
from motet.engine.core.backends import Backend, choose_backend
from motet.engine.settings import Settings
from motet.kernels.reference.bookkeeping import OWN
from motet.kernels.reference.replay import Replay
from motet.kernels.reference.sampler import Sampler, SamplingBatch
from motet.kernels.rows import MAX_CHUNK, UNENDED, Frames, Rows
from motet.kv_cache.pages import Pages
from motet.models import registry
from motet.models.model import Batch, Codec, Model
from motet.models.prompt import Prompt, Prompter, Sampling, Script
from motet.models.slots import Slots
from motet.models.source import Source

TEXT = "These few words are enough to run every layer of the model."
STREAMS = (1, 8)
"""The batch sizes. With the prompt's rows, they reach each of the three matmul kernels."""
STEPS = 3
FORCED_IDS = 16
"""The forced codes lie below this, so every codebook has them."""
EXACT_TOLERANCE, ROUNDED_TOLERANCE = 1e-3, 0.2
"""For float32, and for bfloat16 or quantised weights. Rounding alone has given up to 0.08 at full
size, and a wrong kernel gives about 1."""


@dataclass(frozen=True)
class Distance:
    """The norm of the two runs' difference, relative to the norm of the reference's result."""

    what: str
    value: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.value <= self.tolerance  # NaN fails.


@torch.inference_mode()
def compare(settings: Settings, source: Source) -> list[Distance]:
    """Load the checkpoint with each set of kernels in turn, since both may not fit at once."""
    plain = replace(settings, kernels="torch", quantize="none", attention="auto")
    backend = choose_backend(settings)
    logits, waveform = _run(backend, source)
    gc.collect()
    expected_logits, expected_waveform = _run(choose_backend(plain), source)
    exact_model = backend.dtype == torch.float32 and settings.quantize == "none"
    return [
        _distance("logits", logits, expected_logits, exact_model),
        _distance("waveform", waveform, expected_waveform, backend.codec_dtype == torch.float32),
    ]


def _distance(what: str, found: Tensor, expected: Tensor, exact: bool) -> Distance:
    value = float((found - expected).norm() / expected.norm())
    return Distance(what, value, EXACT_TOLERANCE if exact else ROUNDED_TOLERANCE)


def _run(backend: Backend, source: Source) -> tuple[Tensor, Tensor]:
    """Give all logits of a few steps, and the waveform of two chunks."""
    logits: list[Tensor] = []

    class ForcedSampler(Sampler):
        def __call__(
            self, scores: Tensor, sampling: SamplingBatch, channel: int, seen: Tensor | None = None
        ) -> Tensor:
            logits.append(scores.nan_to_num(torch.nan, neginf=0).flatten().cpu())
            ids = (sampling.slots * 5 + len(logits)) % min(scores.shape[2], FORCED_IDS)
            return ids[:, None].repeat(1, scores.shape[1])

    backend.kernels = replace(backend.kernels, sampler=ForcedSampler, replay=Replay)
    (loaded,) = startup.load(backend, [source], backend.claim_memory())
    prompter = registry.prompter(source)

    def run() -> Tensor:
        logits.clear()
        for streams in STREAMS:
            _step(backend, loaded.model, _prompt(prompter), prompter.capabilities.sampling, streams)
        return _decode(backend, loaded.codec, loaded.model.codebooks)

    if backend.graphs:
        with backend.compiling():
            run()
    waveform = run()
    return torch.cat(logits), waveform


def _prompt(prompter: Prompter) -> Prompt:
    can = prompter.capabilities
    clip = prompter.blank_clip(can.sample_rate) if can.needs_clip else None
    return prompter.prompt(Script(TEXT, voice=next(iter(can.voices), None), clip=clip))


def _step(backend: Backend, model: Model, prompt: Prompt, sampling: Sampling, streams: int) -> None:
    """Prefill the prompt for each stream, and then decode a few steps of them all together."""
    device, page_size, config = backend.device, backend.kernels.page_size, model.backbone.config
    length = len(prompt.rows)
    pages_each = (length + STEPS) // page_size + 1
    sizes = (streams * pages_each, streams, length + STEPS)
    pages = Pages(config.layers, config.page_shape(page_size), *sizes, backend.dtype, device)
    slots = Slots(model.fields, streams, device)
    record = slots.blank()
    model.admit(record, prompt, sampling)

    def step(slot: Tensor, positions: Tensor, ids: Tensor, decoding: int) -> None:
        page, distinct = slot * pages_each + positions // page_size, decoding == len(slot)
        rows = Rows(slots=slot, positions=positions, table=pages.table, distinct=distinct)
        model.step(Batch(rows, ids, slot[:decoding], slots, pages.layers, page))

    everyone = torch.arange(streams, dtype=torch.int32, device=device)
    positions = torch.arange(length, dtype=torch.int32, device=device).roll(1)
    ids = torch.from_numpy(prompt.rows).to(device).roll(1, 0)  # The row that samples goes first.
    for slot in range(streams):
        slots.write(slot, record)
        step(torch.full_like(positions, slot), positions, ids, decoding=1)
    own_rows = torch.full((streams, model.columns), OWN, dtype=torch.int32, device=device)
    for position in range(length, length + STEPS):
        step(everyone, torch.full_like(everyone, position), own_rows, decoding=streams)


def _decode(backend: Backend, codec: Codec, codebooks: int) -> Tensor:
    """Decode two chunks, so that the second one reads the state that the first has left."""
    state = torch.zeros(1, codec.layout.size, dtype=codec.dtype, device=backend.device)
    before = torch.arange(MAX_CHUNK, dtype=torch.int32, device=backend.device)
    seeded = torch.Generator().manual_seed(0)
    chunks = []
    for start in (0, MAX_CHUNK):
        frames = Frames(
            slots=torch.zeros_like(before),
            positions=start + before,
            before=before,
            after=MAX_CHUNK - 1 - before,
            totals=torch.full_like(before, UNENDED),
            state=state,
        )
        codes = torch.randint(FORCED_IDS, (MAX_CHUNK, codebooks), generator=seeded)
        chunks.append(codec.decode(codes.to(backend.device, torch.int32), frames).cpu())
    return torch.cat(chunks).flatten()[codec.lag :]
