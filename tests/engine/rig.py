"""A batcher in the test's own process, on the device that MOTET_DEVICE names, or the CPU."""

import os
from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from itertools import count

import numpy as np
import torch

from motet.engine import messages as m
from motet.engine.core.host_costs import measure_host
from motet.engine.core.runner import Runner
from motet.engine.core.startup import start_engine
from motet.engine.core.vocoder import Vocoder
from motet.engine.settings import Settings
from motet.kv_cache.pool import PagePool
from motet.models import registry


@dataclass
class Heard:
    chunks: list = field(default_factory=list)
    end: m.Finished | m.Failed | None = None

    @property
    def pcm(self):
        return np.frombuffer(b"".join(self.chunks), np.int16)


class Rig:
    def __init__(self, checkpoint, **settings):
        device = os.environ.get("MOTET_DEVICE", "cpu")
        defaults = {
            "device": device,
            "dtype": "float32",
            "max_streams": 12,
            "kv_cache_tokens": 4096,
        }
        with torch.inference_mode():
            built = start_engine(Settings(**defaults | settings), checkpoint.source, lambda: None)
        self.batcher, self.ready = built.batcher, built.ready
        self.scheduler = built.batcher.scheduler
        self.scheduler.costs.round = lambda *_: 0  # admit all, however slow the test machine is
        self.prompter = registry.prompter(checkpoint.source)
        self.encoder = built.loaded.encode
        self.encode = built.loaded.encode and torch.inference_mode()(built.loaded.encode)
        self.heard = defaultdict(Heard)
        self._ids = count()

    @torch.inference_mode()
    def pad(self, max_rows):
        """Run in fixed shapes from now on, with padding, as CUDA graphs do."""
        batcher, slots = self.batcher, self.ready.max_streams
        model, pages, codec = batcher.runner.model, batcher.runner.pages, batcher.vocoder.codec
        spec, device = batcher.vocoder.spec, pages.table.device
        batcher.runner = Runner(model, pages, slots, max_rows, True, lambda: None)
        batcher.vocoder = Vocoder(codec, spec, slots, 2, device, True, lambda: None)
        self.scheduler.max_rows, costs = max_rows, self.scheduler.costs
        costs.step, costs.buckets = batcher.runner.warm_up()
        costs.codec, costs.host = batcher.vocoder.warm_up(), measure_host(batcher.runner, spec)

    def empty_cache(self, positions=4096):
        """Forget all prefixes, and use only so much of the KV cache."""
        size = self.scheduler.pool.page_size
        self.scheduler.pool = PagePool(-(-positions // size), size)

    def job(self, case, **options):
        return case.job(self.prompter, self.encode, **options)

    def submit(self, job):
        id = next(self._ids)
        self.batcher.handle(m.Submit(id, job))
        return id

    @torch.inference_mode()
    def turn(self, times=1):
        """Each turn waits for the oldest step, so that the next is launched with one in flight."""
        batcher = self.batcher
        for _ in range(times):
            while batcher.step_is_due():
                in_flight = len(batcher.steps)
                batcher.launch_step()
                if len(batcher.steps) == in_flight:
                    break
                batcher.steps[0].least_seconds = 0
            if batcher.steps:
                batcher.steps[0].pending.result()
            batcher.read_finished_steps()
            batcher.read_finished_audio()
            if batcher.codec_is_due():
                batcher.launch_codec()
            for event in batcher.take_events():
                if isinstance(event, m.Audio):
                    self.heard[event.id].chunks.append(event.pcm)
                else:
                    self.heard[event.id].end = event
            if not batcher.steps and batcher.vocoder.chunks:
                batcher.vocoder._pending.result()

    def run(self, jobs, stagger=0):
        ids = []
        for job in jobs:
            ids.append(self.submit(job))
            self.turn(stagger)
        self.drain()
        return [self.heard.pop(id) for id in ids]

    def drain(self):
        for _ in range(20_000):
            self.turn()
            if not (self.batcher.streams or self.batcher.busy):
                pool, slots = self.scheduler.pool, self.scheduler.admission.free_slots
                assert pool.available == pool.pages
                assert sorted(slots) == list(range(self.ready.max_streams))
                return
        raise AssertionError("the batcher makes no progress")


@cache
def shared_rig(checkpoint):
    return Rig(checkpoint)


def rig_for(checkpoint, positions=4096):
    rig = shared_rig(checkpoint)
    rig.empty_cache(positions)
    return rig
