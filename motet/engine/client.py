"""A front end's handle on the engine: it sends work, and routes the replies to those who asked."""

import asyncio
import itertools
import os
import socket
import time
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Literal

from motet.engine.endpoint import Endpoint
from motet.engine.generation import Generation
from motet.engine.host import EngineProcess
from motet.engine.messages import (
    Audio,
    Cancel,
    Command,
    Encode,
    Encoded,
    Failed,
    Finished,
    Job,
    Ready,
    Release,
    Submit,
    TakenElsewhere,
    takes_a_place,
)
from motet.engine.settings import Settings
from motet.errors import FULL, RequestError
from motet.models import registry
from motet.models.prompt import Capabilities, Prompter, Samples
from motet.models.source import Source

BACKLOG_SECONDS = 30.0
"""A generation pauses while this much of its audio is unread."""


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """What a front end knows of one of the engine's checkpoints."""

    index: int
    """Its place in `Settings.models`, by which a job names it."""
    name: str
    prompter: Prompter

    @property
    def capabilities(self) -> Capabilities:
        return self.prompter.capabilities


class Engine:
    """Sends jobs to the engine, and gives each reply to the caller that waits for it.

    The library calls `start`, which gives this handle an engine process of its own. A server's
    worker shares the supervisor's engine, and calls `prepare` and `attach` instead. `checkpoints`
    and `info` exist once `state` is "ready".
    """

    checkpoints: tuple[Checkpoint, ...]
    info: Ready

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.state: Literal["loading", "ready", "failed", "closed"] = "loading"
        self._ids = itertools.count(os.getpid() << 40)  # no two front ends use the same id
        self._queue: asyncio.Queue[Command] = asyncio.Queue()
        self._generations: dict[int, Generation] = {}
        self._clips: dict[int, asyncio.Future[Encoded]] = {}
        self._places: set[int] = set()  # the ids of open jobs that count towards `full`
        self._taken_elsewhere = 0
        self._worked_at = 0.0
        self._job_added = asyncio.Event()
        self._failed = asyncio.Event()
        self._process: EngineProcess | None = None
        self._endpoint: Endpoint | None = None
        self._transmitter: asyncio.Task[None] | None = None

    # The life of the handle

    async def start(self) -> None:
        """Find the checkpoints, and load them in a new process. Raises `StartupError`."""
        await self.close()
        self.state = "loading"
        self._failed.clear()
        try:
            self._process = process = await EngineProcess.start(self.settings)
            sources = await process.find(self.settings)
            info, _ = await asyncio.gather(process.load(sources), self.prepare(sources))
        except BaseException:
            await self.close()
            self.state = "failed"
            raise
        self.attach(info, process.connect())

    async def prepare(self, sources: Sequence[Source]) -> None:
        """Read what the front end needs of the checkpoints. Raises `StartupError`."""
        found = []
        for index, source in enumerate(sources):
            prompter = await asyncio.to_thread(registry.prompter, source)
            found.append(Checkpoint(index, source.name, prompter))
        self.checkpoints = tuple(found)

    def attach(self, info: Ready, connection: socket.socket | None) -> None:
        """Take work, and send it over this socket. With None, work waits for the next `attach`."""
        self.info = info
        if self.state == "loading":
            self.state = "ready"
        if connection:
            self._worked_at = time.monotonic()
            self._endpoint = Endpoint(connection, self._route, self._fail)
            self._transmitter = asyncio.create_task(self._transmit(self._endpoint))

    def detach(self) -> None:
        """Close the socket to the engine. New work is still taken, and waits for `attach`."""
        if self._endpoint and self._transmitter:
            self._endpoint.close()
            self._transmitter.cancel()
        self._endpoint = self._transmitter = None
        self._taken_elsewhere = 0

    async def close(self) -> None:
        """Fail whatever is still running, and end the process if it is this handle's own."""
        if self.state != "failed":
            self.state = "closed"
        self.detach()
        self.fail_all("shutting_down", "The server is shutting down.")
        if self._process:
            await self._process.close()

    def fail_all(self, code: str, message: str) -> None:
        """Fail every open job, and forget the commands that have not been sent."""
        for id in [*self._generations, *self._clips]:
            self._route(Failed(id, code, message))
        self._queue = asyncio.Queue()

    async def failure(self) -> None:
        """Wait until the engine has died, or was ended because it was stuck."""
        await self._failed.wait()

    async def wait_idle(self, seconds: float) -> None:
        """Wait until this front end has had no job for this many seconds."""
        while (left := self._worked_at + seconds - time.monotonic()) > 0 or self._has_jobs:  # noqa: ASYNC110
            await asyncio.sleep(left if left > 0 else seconds)

    async def wait_for_job(self) -> None:
        while not self._has_jobs:
            self._job_added.clear()
            await self._job_added.wait()

    # Work

    @property
    def full(self) -> bool:
        """Whether a new request would be refused. Ask before doing any work for one."""
        places = self.settings.places(self.info.max_streams)
        return places is not None and len(self._places) + self._taken_elsewhere >= places

    def context(self, checkpoint: Checkpoint) -> int:
        """Give the most positions in a generation. Without an engine, the cache is unknown."""
        own = checkpoint.capabilities.context
        return min(own, self.info.context) if self.state == "ready" else own

    def generate(self, job: Job) -> Generation:
        """Queue a job. If the engine then refuses it, iterating the generation raises the error."""
        self._check_ready()
        if self.full and not job.continuation:
            raise RequestError("overloaded", FULL)
        rate = self.checkpoints[job.checkpoint].capabilities.sample_rate
        backlog_limit = int(BACKLOG_SECONDS * rate) * 2
        generation = Generation(next(self._ids), self._send, backlog_limit)
        self._generations[generation.id] = generation
        self._open_job(Submit(generation.id, job))
        return generation

    def release(self, utterance: int) -> None:
        """Give up the room that the engine keeps for later jobs with this `Job.utterance`."""
        self._send(Release(utterance))

    @contextmanager
    def holding_place(self) -> Iterator[None]:
        """Count work towards `full` before it reaches the engine. Raises if the engine is full."""
        if self.full:
            raise RequestError("overloaded", FULL)
        self._places.add(id := next(self._ids))
        try:
            yield
        finally:
            self._places.discard(id)

    async def encode(self, key: Hashable, samples: Samples, checkpoint: int = 0) -> Encoded:
        """Encode a mono clip at the model's sample rate, unless the engine has it under `key`."""
        self._check_ready()
        id = next(self._ids)
        encoded = self._clips[id] = asyncio.Future[Encoded]()
        self._open_job(Encode(id, key, samples, checkpoint))
        try:
            return await encoded
        except asyncio.CancelledError:
            self._send(Cancel(id))
            raise

    @property
    def _has_jobs(self) -> bool:
        return bool(self._generations or self._clips)

    def _check_ready(self) -> None:
        if self.state != "ready":
            code = "shutting_down" if self.state == "closed" else "not_ready"
            raise RequestError(code, f"The engine is not ready: {self.state}.")

    def _open_job(self, command: Submit | Encode) -> None:
        if takes_a_place(command):
            self._places.add(command.id)
        self._job_added.set()
        self._send(command)

    def _close_job(self, id: int) -> None:
        self._generations.pop(id, None)
        self._clips.pop(id, None)
        self._places.discard(id)
        self._worked_at = time.monotonic()

    # Messages

    def _send(self, command: Command) -> None:
        if isinstance(command, Cancel):
            self._close_job(command.id)
        self._queue.put_nowait(command)

    async def _transmit(self, endpoint: Endpoint) -> None:
        """Send the commands of each turn of the event loop in one write."""
        while True:
            commands = [await self._queue.get()]
            commands += (self._queue.get_nowait() for _ in range(self._queue.qsize()))
            endpoint.send(*commands)

    def _route(self, event: Audio | Finished | Failed | Encoded | TakenElsewhere) -> None:
        match event:
            case Audio(id=id) if id in self._generations:
                self._generations[id].deliver(event)
            case Finished(id=id) | Failed(id=id) if id in self._generations:
                self._generations[id].deliver(event)
                self._close_job(id)
            case Encoded(id=id) if id in self._clips and not self._clips[id].done():
                self._clips[id].set_result(event)
                self._close_job(id)
            case Failed(id=id) if id in self._clips and not self._clips[id].done():
                self._clips[id].set_exception(RequestError(event.code, event.message))
                self._close_job(id)
            case TakenElsewhere():
                self._taken_elsewhere = event.places

    def _fail(self) -> None:
        self.state = "failed"
        self.detach()
        self.fail_all("generation_failed", "The engine has stopped.")
        self._failed.set()
