"""Runs a socket of any protocol. It keeps the open work, enforces the limits, and closes it."""

import asyncio
import contextlib
import time
from abc import ABC, abstractmethod
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any, ClassVar, Generic, Literal, Protocol, TypeAlias, TypeVar

from starlette import status
from starlette.websockets import WebSocket, WebSocketDisconnect

from motet.errors import RequestError
from motet.server.sockets.channel import Channel
from motet.server.state import server_of
from motet.speech.request import MAX_INPUT, Options
from motet.speech.resolved import ResolvedRequest
from motet.speech.speaker import InventedSpeaker

IDLE_SECONDS = 30 * 60.0
MAX_OPEN = 256
"""The most unfinished utterances or responses on one socket."""

Interruption: TypeAlias = Literal["done", "wait"]
"""Whether a message has been dealt with, or must still be handled in its turn."""


class Work(Protocol):
    """An utterance or a response. `fail` and `cancel` tell the client, and free the engine."""

    @property
    def unspoken(self) -> int: ...

    async def run(self) -> None: ...

    def fail(self, error: RequestError) -> None: ...

    def cancel(self) -> None: ...


W = TypeVar("W", bound=Work)


class Session(ABC, Generic[W]):
    """Messages take effect one by one, in order, while each piece of work runs in its own task."""

    AT_ONCE: ClassVar[int]
    """How much of the open work is spoken at a time. The rest waits in order."""

    def __init__(self, websocket: WebSocket) -> None:
        self.id: str = websocket.state.request_id
        self.server = server_of(websocket)
        self.channel = Channel(websocket)
        self.open: dict[W, asyncio.Task[None]] = {}
        self.started = 0
        self._websocket = websocket
        self._speaker = InventedSpeaker()
        self._tasks = asyncio.TaskGroup()
        self._places = asyncio.Semaphore(self.AT_ONCE)
        self._none_open = asyncio.Event()

    @abstractmethod
    async def begin(self) -> bool:
        """Exchange the protocol's opening messages. Return False if that closed the socket."""

    @abstractmethod
    async def handle(self, message: dict[str, Any]) -> None:
        """Act on a message, or else change nothing and raise `RequestError`."""

    @abstractmethod
    def refuse(self, error: RequestError, message: dict[str, Any]) -> None: ...

    def interrupt(self, message: dict[str, Any]) -> Interruption:
        """Act at once on a cancel that has arrived while an earlier message waits for a clip."""
        return "wait"

    async def resolve(self, options: Options) -> ResolvedRequest:
        """Resolve a request. If that has to wait for a clip, cancels still take effect."""
        watching = self.spawn(self._watch_for_cancels())
        try:
            return replace(await self.server.speech.resolve(options), speaker=self._speaker)
        finally:
            watching.cancel()

    async def serve(self) -> None:
        await self._websocket.accept()
        try:
            async with self._tasks:
                self.spawn(self.channel.receive())
                self.spawn(self.channel.transmit())
                self.spawn(self._converse())
                self.spawn(self._close_when_idle())
                self.spawn(self._close_for_shutdown())
                self.spawn(self._close_with_the_engine())
        except* WebSocketDisconnect:
            pass
        except* Exception:
            self._fail(RequestError("internal_error", "The server failed. Its log says why."))
            with contextlib.suppress(WebSocketDisconnect, RuntimeError):
                await self._websocket.close(status.WS_1011_INTERNAL_ERROR)
            raise
        finally:
            self.cancel(*self.open)

    def spawn(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        return self._tasks.create_task(coroutine)

    def check_room(self) -> None:
        """Raise `RequestError` unless one more piece of work may start."""
        self.server.check_open()
        if len(self.open) >= MAX_OPEN:
            raise RequestError(
                "overloaded",
                f"This socket has {MAX_OPEN} texts to speak. Wait for some, or cancel them.",
            )

    def check_length(self, added: int, param: str) -> None:
        if added + sum(work.unspoken for work in self.open) > MAX_INPUT:
            message = (
                f"A socket holds at most {MAX_INPUT:,} unspoken characters. Send the rest later."
            )
            raise RequestError("input_too_long", message, param)

    def start(self, work: W) -> None:
        self.open[work] = self.spawn(self._run(work))
        self.started += 1

    def cancel(self, *works: W) -> None:
        for work in works:
            self._forget(work).cancel()  # so it posts nothing more
            work.cancel()

    async def close_when_done(self, code: int, reason: str = "") -> None:
        while self.open:
            self._none_open.clear()
            await self._none_open.wait()
        self.channel.close(code, reason)

    async def _converse(self) -> None:
        if not await self.begin():
            return
        while True:
            message = {}
            try:
                message = await self.channel.next_message()
                await self.handle(message)
            except RequestError as error:
                self.refuse(error, message)
            await asyncio.sleep(0)  # a burst of messages takes turns with other sockets

    async def _watch_for_cancels(self) -> None:
        async for message in self.channel.look_ahead():
            if self.interrupt(message) == "done":
                self.channel.skip_latest()

    async def _run(self, work: W) -> None:
        async with self._places:
            await work.run()
        self._forget(work)

    def _forget(self, work: W) -> asyncio.Task[None]:
        if len(self.open) == 1:
            self._none_open.set()
        return self.open.pop(work)

    def _fail(self, error: RequestError) -> None:
        for work in list(self.open):
            self._forget(work).cancel()
            work.fail(error)

    async def _close_when_idle(self) -> None:
        while (left := self.channel.active_at + IDLE_SECONDS - time.monotonic()) > 0:  # noqa: ASYNC110
            await asyncio.sleep(left)
        self.channel.close(status.WS_1000_NORMAL_CLOSURE, "Idle for too long.")

    async def _close_for_shutdown(self) -> None:
        await self.server.draining.wait()
        await self.close_when_done(status.WS_1012_SERVICE_RESTART, "The server is shutting down.")

    async def _close_with_the_engine(self) -> None:
        await self.server.engine.failure()
        error = RequestError("generation_failed", "The engine has stopped.")
        self._fail(error)
        self.channel.close(status.WS_1011_INTERNAL_ERROR, error.message)


def unknown_event(type: object, known: str) -> RequestError:
    given = f"'{type[:64]}' is unknown" if isinstance(type, str) else "'type' must be a string"
    return RequestError("unknown_event", f"The event {given}. Available: {known}.", "type")
