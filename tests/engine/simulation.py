"""The real batcher, scheduler and chunking, over a device that is only a clock and a cost model.

The pretend KV cache records which row each place holds, and every draw checks its whole history.
"""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np

from motet.engine import messages as m
from motet.engine.core.batcher import Batcher
from motet.engine.core.chunking import next_chunks
from motet.engine.core.costs import Costs, LinearCost
from motet.engine.core.scheduler import Scheduler
from motet.engine.core.stream import FrameSpec
from motet.engine.core.vocoder import Vocoder
from motet.kv_cache.pool import PagePool
from motet.models.prompt import Prompt, Sampling, SamplingParams

SPEC = FrameSpec(codebooks=1, hop=8, sample_rate=100, silent_frames=1)  # frames of 80 ms
GPU = LinearCost(0.003, 0.00002), LinearCost(0.0005, 0.00001)
SLOW = LinearCost(0.010, 0.002), LinearCost(0.002, 0.001)


def job(prompt, steps, **options):
    rows = np.array(prompt, np.int32)[:, None]
    return m.Job(Prompt(rows), Sampling(SamplingParams(), SamplingParams()), steps, **options)


class Device:
    """Stands in for the runner and the vocoder."""

    model = SimpleNamespace(columns=1)
    spec = SPEC
    primed_frames = 0
    most = 256
    executor = SimpleNamespace(seconds=0.0)
    frames = Vocoder.frames

    def __init__(self, world, step, codec):
        self.world, self.step, self.codec = world, step, codec
        self.memory, self.chunks = {}, []
        self.busy_until = self.codec_until = 0.0

    def prepare(self, batch):
        pass

    def join(self, stream):
        pass

    def launch(self, work, now=None, costs=None):
        return self._run(work) if now is None else self._decode(work, now, costs)

    def _history(self, stream, end):
        made = [stream.id * 1000 + step for step in range(end - stream.prompt_length)]
        return (*stream.job.prompt.rows[:end, 0].tolist(), *made)

    def _place(self, stream, position):
        size = self.world.pool.page_size
        return stream.pages[position // size], position % size

    def _run(self, batch):
        for stream, start, end in batch.prefill:
            assert tuple(stream.inputs(start, end)[:, 0]) == self._history(stream, end)[start:]
        spans = [(s, s.prompt_length + n - 1, s.prompt_length + n) for s, n in batch.decode]
        for stream, start, end in batch.prefill + spans:
            history = self._history(stream, end)
            for position in range(start, end):
                self.memory[self._place(stream, position)] = history[: position + 1]
        if self.world.checked:
            for stream, _, end in spans:
                history = self._history(stream, end)
                for position in range(end):
                    assert self.memory[self._place(stream, position)] == history[: position + 1]

        rows = [[s.id * 1000 + n, n, 1, 0, 0] for s, n in batch.decode] or [[0] * 5]
        seconds = self.step(batch.rows)
        self.busy_until = max(self.world.now, self.busy_until) + seconds
        pending = SimpleNamespace(
            end=self.busy_until,
            done=lambda: self.world.now >= pending.end,
            result=lambda: np.array(rows, np.int32),
        )
        return pending, seconds

    def _decode(self, streams, now, costs):
        self.chunks = next_chunks(streams, now, costs, self.most, growth=2)
        if self.chunks:
            seconds = self.codec(self.frames)
            self.codec_until = now + seconds
            self.busy_until = max(now, self.busy_until) + seconds  # they share the device
            for step in self.world.batcher.steps:
                step.pending.end += seconds

    def done(self):
        return self.chunks and self.world.now >= self.codec_until

    def collect(self):
        chunks, self.chunks = self.chunks, []
        return [(c.stream, bytes(2 * SPEC.hop * (c.end - c.start))) for c in chunks]


class World:
    def __init__(self, machine, slots, pages, page_size=4, max_queue=1000, checked=True):
        self.now, self.checked, self.slots = 0.0, checked, slots
        self.pool = PagePool(pages, page_size)
        self.scheduler = Scheduler(
            self.pool, slots, max(32, slots * 3 // 2), Costs(*map(replace, machine))
        )
        device = Device(self, *machine)
        self.batcher = Batcher(
            self.scheduler, device, device, pages * page_size, max_queue, lambda: self.now
        )
        self.tick = machine[0].fixed / 4
        self.arrived, self.first_audio, self.dry_at, self.ends = {}, {}, {}, {}
        self.frames, self.underruns = Counter(), Counter()

    def submit(self, job):
        id = len(self.arrived)
        self.arrived[id] = self.now
        self.batcher.handle(m.Submit(id, job))
        return id

    def run(self, seconds):
        end = self.now + seconds
        while self.now < end:
            self.batcher.collect()
            self.batcher.advance()
            for event in self.batcher.events:
                self._hear(event)
            self.batcher.events.clear()
            if self.checked:
                self.check()
            self.now += self.tick

    def finish(self, within):
        end = self.now + within
        while self.batcher.streams:
            assert self.now < end, f"starved: {list(self.batcher.streams)}"
            self.run(0.1)

    def _hear(self, event):
        assert event.id not in self.ends
        if not isinstance(event, m.Audio):
            self.ends[event.id] = event
            return
        frames = len(event.pcm) // 2 // SPEC.hop
        self.frames[event.id] += frames
        self.first_audio.setdefault(event.id, self.now - self.arrived[event.id])
        dry_at = self.dry_at.get(event.id, self.now)
        self.underruns[event.id] += self.now > dry_at
        self.dry_at[event.id] = max(dry_at, self.now) + frames * SPEC.frame_seconds

    def check(self):
        """No slot or page is lost, and none is owned twice but for whole pages of a prompt."""
        running = self.scheduler.running
        slots = [stream.slot for stream in running] + self.scheduler.free_slots
        assert sorted(slots) == list(range(self.slots))
        held = Counter(page for stream in running for page in stream.pages)
        assert all(self.pool.holders(page) == count for page, count in held.items())
        assert self.pool.available == self.pool.pages - len(held)
        assert all(held[page] == 1 for s in running for page in s.pages[len(s.keys) :])
        assert not any(stream.pages for stream in self.scheduler.waiting)
