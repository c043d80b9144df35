"""The front end's handle on the engine: it starts the process, queues work and routes replies."""

import asyncio
import itertools
import socket
import sys
from collections.abc import Callable
from typing import Literal

from motet.engine import wire
from motet.engine.generation import Generation
from motet.engine.messages import (
    Audio,
    Cancel,
    Command,
    Encode,
    Encoded,
    Event,
    Failed,
    Fatal,
    Finished,
    Job,
    Ready,
    Release,
    Stats,
    Submit,
)
from motet.engine.settings import Settings
from motet.errors import FULL, RequestError, StartupError
from motet.models import registry
from motet.models.prompt import EncodedClip, Prompter, Samples

BACKLOG_SECONDS = 30.0
"""Unread audio at which a generation pauses."""
STUCK_SECONDS = 60.0
"""An engine that has work, and is silent for this long, is taken for dead."""


class Engine:
    """`name`, `prompter` and `info` exist once `start` has returned."""

    name: str
    prompter: Prompter
    info: Ready

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.state: Literal["loading", "ready", "failed", "closed"] = "loading"
        self.stats = Stats()
        self.on_stats: Callable[[Stats], None] = lambda _: None
        self._ids = itertools.count()
        self._queue: asyncio.Queue[Command] = asyncio.Queue()
        self._generations: dict[int, Generation] = {}
        self._clips: dict[int, asyncio.Future[EncodedClip]] = {}
        self._tasks: list[asyncio.Task[None]] = []
        self._process: asyncio.subprocess.Process | None = None
        self._writer: asyncio.Transport | None = None
        self._settled = asyncio.Event()  # ready, or failed before that
        self._failed = asyncio.Event()
        self._failure = ""
        self._silent_seconds = 0

    async def start(self) -> None:
        """Find the checkpoint, load it and warm up. Raises `StartupError`."""
        try:
            ours, theirs = socket.socketpair()
            self._writer, receiver = await asyncio.get_running_loop().create_unix_connection(
                lambda: wire.Receiver(self._route), sock=ours
            )
            with theirs:  # started first, so that it imports torch while the files are found
                self._process = await asyncio.create_subprocess_exec(
                    *(
                        sys.executable,
                        "-P",
                        "-m",
                        "motet.engine.core.process",
                        str(theirs.fileno()),
                    ),
                    stdin=asyncio.subprocess.DEVNULL,
                    pass_fds=[theirs.fileno()],
                )
            self._writer.write(wire.pack([self.settings]))
            self._tasks.append(asyncio.create_task(self._await_exit(receiver)))
            source = await asyncio.to_thread(
                registry.find, self.settings.model, self.settings.codec
            )
            self._writer.write(wire.pack([source]))
            self.name = source.name
            self.prompter = await asyncio.to_thread(registry.prompter, source)
            await self._settled.wait()
            if self._failed.is_set():
                raise StartupError(self._failure)
        except BaseException:
            await self.close()
            self.state = "failed"
            raise
        self.state = "ready"
        self._tasks += map(asyncio.create_task, [self._transmit(self._writer), self._watch()])

    async def close(self) -> None:
        """End the process. Whatever is still running fails."""
        self._end("closed", "shutting_down", "The server is shutting down.")
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._writer:
            self._writer.close()
        if self._process:
            await self._process.wait()

    async def failure(self) -> str:
        """Wait until the engine dies or sticks, and say why."""
        await self._failed.wait()
        return self._failure

    @property
    def full(self) -> bool:
        """Whether a new request would be refused: a way to say so before doing any work for it."""
        places = self.info.max_streams + self.settings.max_queue
        return len(self._generations) >= places

    def generate(self, job: Job) -> Generation:
        """Queue a job at once. The engine may still refuse it, which the iteration raises."""
        self._check_ready()
        if self.full and not job.continuation:
            raise RequestError("overloaded", FULL)
        backlog_limit = int(BACKLOG_SECONDS * self.prompter.capabilities.sample_rate) * 2
        generation = Generation(next(self._ids), self._send, backlog_limit)
        self._generations[generation.id] = generation
        self._send(Submit(generation.id, job))
        return generation

    def release(self, utterance: int) -> None:
        """Give up the room that the engine keeps for later jobs with this `Job.utterance`."""
        self._send(Release(utterance))

    async def encode(self, samples: Samples) -> EncodedClip:
        """Encode a mono clip at the card's sample rate, beside the running streams."""
        self._check_ready()
        id = next(self._ids)
        self._clips[id] = asyncio.get_running_loop().create_future()
        self._send(Encode(id, samples))
        try:
            return await self._clips[id]
        except asyncio.CancelledError:
            self._send(Cancel(id))
            raise
        finally:
            del self._clips[id]

    def _check_ready(self) -> None:
        if self.state != "ready":
            code = "shutting_down" if self.state == "closed" else "not_ready"
            raise RequestError(code, f"The engine is not ready: {self.state}.")

    def _send(self, command: Command) -> None:
        if isinstance(command, Cancel):
            self._generations.pop(command.id, None)
        self._queue.put_nowait(command)

    async def _transmit(self, writer: asyncio.Transport) -> None:
        while True:
            commands = [await self._queue.get()]
            commands += (self._queue.get_nowait() for _ in range(self._queue.qsize()))
            writer.write(wire.pack(commands))

    async def _await_exit(self, receiver: wire.Receiver) -> None:
        await receiver.lost.wait()
        assert self._process
        status = await self._process.wait()
        hint = ", perhaps for lack of memory" if status == -9 else ""
        self._fail(f"The engine's process ended with status {status}{hint}.")

    def _route(self, event: Event) -> None:
        match event:
            case Audio(id=id) if id in self._generations:
                self._generations[id].deliver(event)
            case Finished(id=id) | Failed(id=id) if id in self._generations:
                self._generations.pop(id).deliver(event)
            case Encoded(id=id) if id in self._clips and not self._clips[id].done():
                self._clips[id].set_result(event.clip)
            case Failed(id=id) if id in self._clips and not self._clips[id].done():
                self._clips[id].set_exception(RequestError(event.code, event.message))
            case Stats():
                self.stats, self._silent_seconds = event, 0
                self.on_stats(event)
            case Ready():
                self.info = event
                self._settled.set()
            case Fatal():
                self._fail(event.message)

    async def _watch(self) -> None:
        # Ticks are counted, not clock time, so that a suspended machine is not taken for stuck.
        while self._silent_seconds < STUCK_SECONDS:
            await asyncio.sleep(1)
            busy = self._generations or self._clips
            self._silent_seconds = self._silent_seconds + 1 if busy else 0
        self._fail(f"The engine has had work but made no step for {STUCK_SECONDS:.0f} s.")

    def _fail(self, reason: str) -> None:
        if self.state not in ("failed", "closed"):
            self._failure = reason
            self._end("failed", "generation_failed", "The engine has stopped.")
            self._failed.set()
            self._settled.set()

    def _end(self, state: Literal["failed", "closed"], code: str, message: str) -> None:
        if self.state != "failed":
            self.state = state
        for id in [*self._generations, *self._clips]:
            self._route(Failed(id, code, message))
        if self._process and self._process.returncode is None:
            self._process.kill()  # it holds nothing worth saving
