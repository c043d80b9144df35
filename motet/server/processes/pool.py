"""The set of workers: it starts them, replaces those that die, and adds up their metrics."""

import asyncio
import contextlib
import logging
import socket
from collections.abc import Callable, Iterator
from itertools import chain

from motet.engine.child import Child
from motet.errors import StartupError
from motet.models.source import Source
from motet.server.metrics import Snapshot, SupervisorMetrics, add_up, render, without_gauges
from motet.server.options import ServerOptions
from motet.server.processes import messages as m
from motet.server.processes.handle import Stage, WorkerHandle

RESTART_SECONDS = 5.0
"""The wait before another try, when a replacement has died before it could serve."""
SNAPSHOT_SECONDS = 3.0
"""How long `/metrics` waits for a worker. After that, the worker's last snapshot is used."""

# Each worker would otherwise start a BLAS thread for every core.
_ENVIRONMENT = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}

logger = logging.getLogger("motet")


class WorkerPool:
    """Iterate over it for the living workers, oldest first."""

    def __init__(self, options: ServerOptions, metrics: SupervisorMetrics) -> None:
        self.size = 0
        """How many workers there should be."""
        self.serving = False
        """Whether the first workers have all started. Until then, a death ends the server."""
        self.on_orphan: Callable[[socket.socket], None] = socket.socket.close
        """Is given each connection that a worker died without reading."""
        self._options = options
        self._metrics = metrics
        self._workers: list[WorkerHandle] = []
        self._keepers: list[asyncio.Task[None]] = []
        self._sources: list[Source] = []
        self._draining = False
        self._failure: str | None = None
        self._counted_by_the_dead: Snapshot = []
        self._changed = asyncio.Event()

    def __iter__(self) -> Iterator[WorkerHandle]:
        return iter(self._workers)

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Wait until a condition on the workers' state holds."""
        while not condition():
            await self._changed.wait()

    def grow(self, size: int) -> None:
        """Start workers until there are this many."""
        while self.size < size and not self._draining:
            self.size += 1
            self._keepers.append(asyncio.create_task(self._keep_one_worker()))

    def prepare(self, sources: list[Source]) -> None:
        """Tell every worker, and every later one, where the checkpoint is."""
        self._sources = sources
        self.broadcast(m.Prepare(sources))

    async def wait_prepared(self) -> None:
        """Wait until all workers have read the checkpoint. Raises `StartupError`."""
        await self.wait_until(
            lambda: self._failure or sum(w.stage == Stage.PREPARED for w in self) == self.size
        )
        if self._failure:
            raise StartupError(self._failure)
        self.serving = True
        if self.size > 1:
            for worker in self:
                worker.yield_to_engine()

    def broadcast(self, message: m.ToWorker) -> None:
        for worker in self:
            worker.send(message)

    def drain(self) -> None:
        self._draining = True
        self.broadcast(m.Drain())

    async def close(self, seconds: float) -> None:
        """Let the workers finish writing for so long, and then end those that are left."""
        self._draining = True
        self.broadcast(m.Exit(seconds))
        for worker in self:
            if worker.stage < Stage.SERVING:
                worker.kill()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self.wait_until(lambda: not self._workers), seconds + 1)
        for worker in self:
            worker.kill()
        await self.wait_until(lambda: not self._workers)
        for keeper in self._keepers:
            keeper.cancel()

    async def answer_scrapes(self) -> None:
        """Answer `/metrics` for ever. Requests that come together share one round of snapshots."""
        while True:
            await self.wait_until(lambda: any(worker.scrapes for worker in self))
            asking = {worker: worker.scrapes for worker in self if worker.scrapes}
            if answers := [w.refresh_snapshot() for w in self if w.responsive]:
                await asyncio.wait(answers, timeout=SNAPSHOT_SECONDS)
            snapshots = [w.snapshot for w in self]
            snapshots += [self._counted_by_the_dead, self._metrics.snapshot()]
            text = render(add_up(chain.from_iterable(snapshots)))
            for worker, count in asking.items():
                worker.answer_scrapes(count, text)

    async def _keep_one_worker(self) -> None:
        while not self._draining:
            try:
                worker = await self._start_worker()
            except OSError as error:  # no memory or no process ids, perhaps only for now
                event, served = f"A worker could not be started: {error}.", False
            else:
                how = await worker.wait()
                event = worker.failure or f"Worker {worker.pid} ended {how}."
                served = worker.stage == Stage.SERVING
                self._bury(worker)
            if not self.serving:
                self._failure = event
                self._notify()
                return
            if not self._draining:
                logger.error("%s Starting another worker.", event)
                self._metrics.worker_restarts.inc()
                await asyncio.sleep(0 if served else RESTART_SECONDS)

    async def _start_worker(self) -> WorkerHandle:
        child = await Child.start("motet.server.processes.worker", self._options, _ENVIRONMENT)
        worker = WorkerHandle(child, self._notify, self.on_orphan)
        self._workers.append(worker)
        if self._sources:
            worker.send(m.Prepare(self._sources))
        if self.serving and self.size > 1:
            worker.yield_to_engine()
        if self._draining:
            worker.kill()
        return worker

    def _bury(self, worker: WorkerHandle) -> None:
        """Remove a dead worker, but keep its counts: a counter must never fall."""
        self._workers.remove(worker)
        counted = [*self._counted_by_the_dead, *without_gauges(worker.snapshot)]
        self._counted_by_the_dead = add_up(counted)
        self._notify()

    def _notify(self) -> None:
        self._changed.set()  # wakes those who wait now
        self._changed.clear()
