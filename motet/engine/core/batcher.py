"""The continuous batcher: commands in, steps and chunks through the device, events out."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from motet.engine import messages as m
from motet.engine.core.executors import Pending
from motet.engine.core.runner import Runner
from motet.engine.core.scheduler import ScheduledBatch, Scheduler
from motet.engine.core.stream import Stream
from motet.engine.core.vocoder import Vocoder
from motet.errors import FULL

LAUNCH_SECONDS, LAUNCH_SECONDS_A_ROW = 2.5e-4, 1.6e-5
"""Host time to plan and launch a step, with a margin for a slow host."""
ADMIT_SECONDS = 4e-4
"""And so much more for each stream that joins in it."""
GATHER_SECONDS_A_STREAM, GATHER_SECONDS = 2.5e-4, 0.016
"""A codec call has a fixed cost, so frames gather for a while, unless each step brings plenty."""


@dataclass
class Step:
    batch: ScheduledBatch
    pending: Pending
    least_seconds: float
    started: float


class Batcher:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        vocoder: Vocoder,
        context: int,
        max_queue: int,
        clock: Callable[[], float],
    ) -> None:
        self.scheduler = scheduler
        self.runner = runner
        self.vocoder = vocoder
        self.context = context
        self.max_queue = max_queue
        self.clock = clock
        self.streams: dict[int, Stream] = {}
        self.events: list[m.Event] = []
        """For the caller to take away."""
        self.steps: deque[Step] = deque()
        """In flight: the one that runs, and at most one behind it."""
        self._step_count = 0
        self._recent_steps: list[tuple[int, float]] = []
        self._frames_came = False
        self._opening = False
        self._gather_until = 0.0

    @property
    def busy(self) -> bool:
        """Something is in flight on the device."""
        return bool(self.steps or self.vocoder.chunks)

    def handle(
        self, command: m.Submit | m.Cancel | m.Feed | m.Pause | m.Retime | m.Release
    ) -> None:
        if isinstance(command, m.Release):
            return
        if isinstance(command, m.Submit):
            self._submit(command.id, command.job)
        elif stream := self.streams.get(command.id):
            self._frames_came = True  # or are now due
            match command:
                case m.Cancel():
                    self._remove(stream)
                case m.Feed():
                    stream.feed += command.ids
                    stream.live = not command.final
                case m.Pause():
                    stream.paused = command.paused
                case m.Retime():
                    stream.starts_at = command.starts_at

    def collect(self) -> None:
        """Take in whatever the device has finished, and hand new frames to the vocoder."""
        while self.steps and self.steps[0].pending.done():
            self._settle(self.steps.popleft())
        if self.vocoder.done():
            self._emit()
        now = self.clock()
        gathering = self.steps and now < self._gather_until
        if self._frames_came and not self.vocoder.chunks and not gathering:
            self._decode(now)

    def advance(self) -> None:
        """Launch the next step, as late as keeps the device busy, so that newcomers catch it."""
        now = self.clock()
        if self._opening and self.busy:
            return
        if self.steps:
            running = self.steps[0]
            lead = LAUNCH_SECONDS + LAUNCH_SECONDS_A_ROW * running.batch.rows
            lead += ADMIT_SECONDS * len(self.scheduler.waiting)
            if len(self.steps) > 1 or now < running.started + running.least_seconds - lead:
                return
        batch = self.scheduler.schedule(now)
        self._opening = batch.opens
        self.runner.prepare(batch)
        if batch.rows:
            self.steps.append(Step(batch, *self.runner.launch(batch), started=now))
        for stream in batch.joined:
            self.vocoder.join(stream)
        for stream in self.scheduler.refused(now, self.max_queue):
            self._fail(stream, "overloaded", FULL)

    def stats(self) -> m.Stats:
        scheduler, pool = self.scheduler, self.scheduler.pool
        recent, self._recent_steps = tuple(self._recent_steps), []
        return m.Stats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_tokens_used=(pool.pages - pool.available) * pool.page_size,
            steps=self._step_count,
            preemptions=scheduler.preemptions,
            cached_positions=scheduler.cached_positions,
            primed_frames=self.vocoder.primed_frames,
            recent_steps=recent,
        )

    def _submit(self, id: int, job: m.Job) -> None:
        length = len(job.prompt.rows)
        if length >= self.context:
            message = f"The prompt takes {length} positions, and only {self.context} fit."
            self.events.append(m.Failed(id, "input_too_long", message))
            return
        steps = min(job.max_steps, self.context - length)
        self.streams[id] = Stream(id, job, self.vocoder.spec, self.clock(), max(1, steps))
        self.scheduler.add(self.streams[id])

    def _settle(self, step: Step) -> None:
        output, now = step.pending.result(), self.clock()
        if self.steps:
            self.steps[0].started = now
        if not step.batch.prefill:
            self.scheduler.costs.step.observe(step.batch.rows, now - step.started)
        self._step_count += 1
        self._recent_steps.append((step.batch.rows, now - step.started))
        self._frames_came = True

        data, stride, split = output.tobytes(), output.shape[1] * 4, self.runner.model.columns * 4
        results = zip(step.batch.decode, output[:, -3:].tolist(), strict=False)  # less the padding
        for index, ((stream, _), (has_frame, done, broken)) in enumerate(results):
            if stream.gone or stream.ending:
                continue  # this step was launched before its end was known
            if broken:
                self._fail(stream, "generation_failed", "The model's output is not finite.")
                continue
            start = index * stride
            stream.rows += data[start : start + split]
            stream.settled += 1
            if has_frame:
                stream.codes += data[start + split : start + stride - 12]
                stream.frames += 1
            if done or stream.settled == stream.max_steps:
                stream.ending = "stop" if done else "length"
                self.scheduler.drop_pages(stream)
                if all(chunk.stream is not stream for chunk in self.vocoder.chunks):
                    self._finish_if_decoded(stream)

    def _decode(self, now: float) -> None:
        running = self.scheduler.running
        self.vocoder.launch(running, now, self.scheduler.costs)
        frames = self.vocoder.frames
        self._frames_came = frames > 0  # more may be due
        if self.steps:  # the codec goes first on a GPU, and only its fixed cost can overlap
            self.steps[0].least_seconds += frames * self.scheduler.costs.codec.each
        if 0 < frames < self.vocoder.most and len(running) < self.vocoder.most / 4:
            self._gather_until = now + min(GATHER_SECONDS_A_STREAM * len(running), GATHER_SECONDS)

    def _emit(self) -> None:
        now, costs = self.clock(), self.scheduler.costs
        costs.observe_codec(self.vocoder.frames, self.vocoder.executor.seconds)
        prebuffer = costs.prebuffer(len(self.scheduler.running))
        for stream, pcm in self.vocoder.collect():
            if stream.gone:
                continue
            if pcm is None:
                self._fail(stream, "generation_failed", "The codec's audio is not finite.")
                continue
            if pcm:
                self.events.append(m.Audio(stream.id, pcm, prebuffer))
                if stream.starts_at is None:
                    stream.starts_at = now
            self._finish_if_decoded(stream)

    def _finish_if_decoded(self, stream: Stream) -> None:
        if stream.ending and stream.decoded == stream.frames + stream.spec.flush_frames:
            codes = np.frombuffer(stream.codes, np.int32).reshape(-1, stream.spec.codebooks)
            waited = stream.admitted_at - stream.arrived
            own = codes[stream.primer_frames :]
            self.events.append(m.Finished(stream.id, stream.ending, stream.settled, waited, own))
            self._remove(stream)

    def _fail(self, stream: Stream, code: str, message: str) -> None:
        self.events.append(m.Failed(stream.id, code, message))
        self._remove(stream)

    def _remove(self, stream: Stream) -> None:
        """Its slot and pages can be reused at once: each lane runs in order."""
        stream.gone = True
        self.scheduler.remove(self.streams.pop(stream.id))
