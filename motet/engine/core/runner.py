"""Turns the scheduler's plan into the model's batch, and runs the step."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from motet.engine.core.costs import LinearCost
from motet.engine.core.executors import CudaGraphExecutor, EagerExecutor, Inline, Pending, buckets
from motet.engine.core.scheduler import ScheduledBatch
from motet.errors import StartupError
from motet.kv_cache.pages import Pages
from motet.kv_cache.pool import SPARE_PAGE
from motet.models.model import OWN, Batch, Model
from motet.models.prompt import Ids
from motet.models.slots import Slots, upload


class StepShape(NamedTuple):
    rows: int
    decode: int
    prefill: bool


class Runner:
    def __init__(
        self,
        model: Model,
        pages: Pages,
        slots: int,
        max_rows: int,
        graphs: bool,
        wake: Callable[[], None],
    ) -> None:
        device = pages.table.device
        self.model = model
        self.pages = pages
        self.slots = Slots(model.fields, slots, device)
        self.max_rows = max_rows
        self.seconds: dict[StepShape, float] = {}
        """Of each prepared shape, with the device to itself."""
        self.executor: EagerExecutor[StepShape] = (
            CudaGraphExecutor(self._step, device, priority=0)
            if graphs
            else EagerExecutor(self._step, device, Inline(), wake)
        )
        self._shapes = self._captured_shapes() if graphs else []

    def rehearse(self) -> None:
        for shape in self._shapes:
            self.executor.rehearse(shape, self._pack(ScheduledBatch(), shape))

    def warm_up(self) -> tuple[LinearCost, list[tuple[int, float]]]:
        """Gives `Costs.step` and `Costs.buckets`."""
        many = self.slots.spare if self.executor.padded else min(self.slots.spare, 8)
        one, full = StepShape(1, 1, False), StepShape(many, many, False)
        for shape in reversed(self._shapes or [one, full]):
            self.seconds[shape] = self.executor.prepare(shape, self._pack(ScheduledBatch(), shape))
        if self.executor.launch(one, self._pack(ScheduledBatch(), one)).result()[0, -1]:
            raise StartupError("The model's output is not finite. Try --dtype float32.")
        sizes = sorted({shape.rows for shape in self._shapes})
        self._shapes.sort(key=self.seconds.__getitem__)  # a larger one is sometimes quicker
        fastest = (self._fit(StepShape(rows, min(rows, many), False)) for rows in sizes)
        steps = [(rows, self.seconds[shape]) for rows, shape in zip(sizes, fastest, strict=True)]
        return LinearCost.through(self.seconds[one], self.seconds[full], many), steps

    def prepare(self, batch: ScheduledBatch) -> None:
        """Write what the plan's newcomers need: a slot's record, and shared pages in its table."""
        for stream in batch.joined:
            record = self.slots.blank()
            self.model.admit(record, stream.job.prompt, stream.job.sampling)
            self.executor.do(partial(self.slots.write, stream.slot, record))
        for stream, count in batch.shared:
            pages = np.array(stream.pages[:count], np.int32)  # none, if it was preempted since
            self.executor.do(partial(upload, self.pages.table[stream.slot, : len(pages)], pages))

    def launch(self, batch: ScheduledBatch) -> tuple[Pending, float]:
        """The result has a row for each of `batch.decode`. Also gives the least time it takes."""
        shape = self._fit(StepShape(batch.rows, max(1, len(batch.decode)), bool(batch.prefill)))
        return self.executor.launch(shape, self._pack(batch, shape)), self.seconds.get(shape, 0.0)

    def _fit(self, need: StepShape) -> StepShape:
        rows, decode, prefill = need
        fits = (s for s in self._shapes if s[0] >= rows and s[1] >= decode and s[2] >= prefill)
        return next(fits, need)

    def _captured_shapes(self) -> list[StepShape]:
        """A prompt's rows ride in the step, so that joining costs no extra pass."""
        slots = self.slots.spare
        # Past 16 rows the matmuls work on 64 at a time, so the sizes between are no quicker.
        sizes = [n for n in buckets(self.max_rows) if n <= 16 or n % 64 == 0 or n == self.max_rows]
        shapes = {StepShape(size, size, False) for size in sizes if size <= min(slots, 64)}
        shapes.add(StepShape(slots, slots, False))
        for rows in sizes[1:]:
            half = min(size for size in sizes if 2 * size >= rows)
            choices = [rows, *[1] * (rows <= 192), *[half] * (rows >= 128)]
            shapes |= {StepShape(rows, min(decode, slots), True) for decode in choices}
        return sorted(shapes)

    def _pack(self, batch: ScheduledBatch, shape: StepShape) -> Ids:
        """Slot, position, page and drawing slot [4, rows], and then the ids [rows, columns]."""
        values = np.zeros(shape.rows * (4 + self.model.columns), np.int32)
        slots, positions, pages, decode = values[: 4 * shape.rows].reshape(4, -1)
        ids = values[4 * shape.rows :].reshape(shape.rows, -1)
        slots[:], pages[:], decode[:] = self.slots.spare, SPARE_PAGE, self.slots.spare
        size, count = self.pages.page_size, len(batch.decode)

        at = [stream.prompt_length - 1 + step for stream, step in batch.decode]
        slots[:count] = decode[:count] = [stream.slot for stream, _ in batch.decode]
        positions[:count] = at
        pages[:count] = [s.pages[p // size] for (s, _), p in zip(batch.decode, at, strict=True)]
        ids[:count] = OWN
        ids[:count, 0] = [s.fed_id(step) if s.feed and step else OWN for s, step in batch.decode]
        for row, (stream, step) in enumerate(batch.decode):
            if step == 0:
                ids[row] = stream.job.prompt.rows[-1]

        for stream, start, end in batch.prefill:
            part = slice(count, count := count + end - start)
            slots[part], positions[part] = stream.slot, np.arange(start, end)
            pages[part] = np.array(stream.pages)[positions[part] // size]
            ids[part] = stream.inputs(start, end)
        return values

    def _step(self, shape: StepShape, values: Tensor) -> Tensor:
        slots, positions, pages, decode = values[: 4 * shape.rows].view(4, -1)
        ids = values[4 * shape.rows :].view(shape.rows, -1)
        rows = self.pages.rows(slots, positions, pages, distinct=not shape.prefill)
        return self.model.step(
            Batch(rows, ids, decode[: shape.decode], self.slots, self.pages.layers)
        )
