"""Starts a batch's engine and workers, and shares the rows among the workers.

A large GPU speaks some 700 sentences a second. One core can prepare, guard and write about 400 of
them as WAV, and can encode about 40 as MP3. So a batch has several front ends, as a server has.
"""

import asyncio
import itertools
import socket
from contextlib import AsyncExitStack
from dataclasses import replace
from pathlib import Path
from typing import Self

from motet.engine.child import Child
from motet.engine.cores import usable_cores, useful_workers
from motet.engine.endpoint import Endpoint
from motet.engine.host import EngineProcess
from motet.engine.messages import Ready
from motet.errors import MotetError
from motet.library.batch.rows import BatchOptions, Row
from motet.library.batch.worker import EngineLoaded, Prepare, Reply, Save, Take


class WorkerPool:
    """Its processes start on entering an `async with` block, and end on leaving it."""

    def __init__(self, options: BatchOptions) -> None:
        # A row waits for as long as it takes, and is never refused.
        settings = replace(options.settings, max_queue=None, files_only=True)
        self._options = replace(options, settings=settings)
        self._workers: list[_Worker] = []
        self._processes = AsyncExitStack()
        self._ids = itertools.count()

    async def __aenter__(self) -> Self:
        try:
            await self._start()
        except BaseException:
            await self._processes.aclose()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._processes.aclose()

    async def save(self, row: Row, path: Path) -> Take:
        """Speak a row into a file. A `RequestError` fails this row, and any other error all."""
        worker = min(self._workers, key=lambda each: each.characters)
        worker.characters += row.characters
        try:
            return await worker.ask(Save(next(self._ids), row.fields, path))
        finally:
            worker.characters -= row.characters

    async def _start(self) -> None:
        settings = self._options.settings
        engine = await EngineProcess.start(settings)
        self._processes.push_async_callback(engine.close)
        sources = await engine.find(settings)
        for _ in range(useful_workers(usable_cores(), engine.device.gpu_sms)):
            worker = _Worker(await Child.start("motet.library.batch.worker", None))
            self._processes.push_async_callback(worker.close)
            self._workers.append(worker)
        prepared = asyncio.gather(
            *(each.ask(Prepare(next(self._ids), self._options, sources)) for each in self._workers)
        )
        info, _ = await asyncio.gather(engine.load(sources), prepared)
        for worker in self._workers:
            worker.attach(info, engine.connect())


class _Worker:
    """A worker's process, as its parent sees it."""

    def __init__(self, child: Child) -> None:
        self.characters = 0
        """The text of the rows that it has in progress."""
        self._child = child
        self._endpoint = Endpoint(child.socket, self._receive, self._note_lost)
        self._replies: dict[int, asyncio.Future[Reply | None]] = {}

    async def ask(self, message: Prepare | Save) -> Take:
        """Send a message, and return what the worker returned, or raise what it raised."""
        reply = None
        if not self._endpoint.closed:
            self._replies[message.id] = future = asyncio.Future[Reply | None]()
            self._endpoint.send(message)
            reply = await future
        if reply is None:
            how = await self._child.wait()
            raise MotetError(f"A worker's process ended {how}. Run the batch again.")
        if isinstance(reply.outcome, Exception):
            raise reply.outcome
        return reply.outcome

    def attach(self, info: Ready, connection: socket.socket) -> None:
        self._endpoint.send_socket(EngineLoaded(info), connection)

    async def close(self) -> None:
        self._child.kill()
        self._endpoint.close()
        self._note_lost()
        await self._child.wait()

    def _receive(self, reply: Reply) -> None:
        self._settle(reply.id, reply)

    def _note_lost(self) -> None:
        for id in list(self._replies):
            self._settle(id, None)

    def _settle(self, id: int, reply: Reply | None) -> None:
        if not (future := self._replies.pop(id)).cancelled():
            future.set_result(reply)
