"""One worker as the supervisor sees it."""

import asyncio
import contextlib
import os
import socket
from collections import deque
from collections.abc import Callable
from enum import IntEnum, auto

from motet.engine.child import Child
from motet.engine.endpoint import Endpoint
from motet.engine.messages import Fatal, Ready
from motet.server.metrics import Snapshot
from motet.server.processes import messages as m

STUCK_SECONDS = 60.0
"""A worker that leaves a question unanswered for this long is ended, and replaced."""
NICENESS = 5
"""A late worker delays its own listeners, but a late engine delays everyone's."""


class Stage(IntEnum):
    STARTING = auto()
    LISTENING = auto()
    """It answers probes, and refuses speech."""
    PREPARED = auto()
    """It has read the tokenizer, and waits for the engine."""
    SERVING = auto()


class WorkerHandle:
    """Keeps the state of a worker up to date, and calls `on_change` when that has changed."""

    def __init__(
        self,
        child: Child,
        on_change: Callable[[], None],
        on_orphan: Callable[[socket.socket], None],
    ) -> None:
        self.pid = child.pid
        self.stage = Stage.STARTING
        self.notices: tuple[str, ...] = ()
        self.failure: str | None = None
        """Why the supervisor ended it: it could not read the checkpoint, or it was stuck."""
        self.has_engine = False
        self.wants_engine = False
        self.drained = False
        self.scrapes = 0
        """How many of its clients wait for `/metrics`."""
        self.snapshot: Snapshot = []
        """Its metrics, at most about a second old."""
        self._child = child
        self._on_change = on_change
        self._on_orphan = on_orphan
        self._endpoint = Endpoint(child.socket, self._receive, self._return_connections)
        self._given = self._closed = 0  # connections, since the start
        self._questions: deque[asyncio.Future[None]] = deque()
        self._silent_seconds = 0

    @property
    def connections(self) -> int:
        return self._given - self._closed

    @property
    def unadopted(self) -> int:
        """How many sockets are on their way to it."""
        return len(self._endpoint.untaken)

    @property
    def responsive(self) -> bool:
        """Whether it is running its event loop, as far as the last second shows."""
        return self.stage > Stage.STARTING and not self._silent_seconds and not self.gone

    @property
    def gone(self) -> bool:
        return self._endpoint.closed

    def send(self, message: m.ToWorker) -> None:
        self._endpoint.send(message)

    def give_connection(self, connection: socket.socket) -> None:
        self._given += 1
        self._endpoint.send_socket(m.NewConnection(), connection)

    def give_engine(self, info: Ready, connection: socket.socket | None) -> None:
        """Let it serve. With no socket, it will ask for one when it has work."""
        self.stage, self.has_engine, self.wants_engine = Stage.SERVING, bool(connection), False
        if connection:
            self._endpoint.send_socket(m.EngineLoaded(info), connection)
        else:
            self.send(m.EngineUnloaded(info))

    def refuse_engine(self) -> None:
        self.wants_engine = False
        self.send(m.ReloadFailed())

    def answer_scrapes(self, count: int, text: bytes) -> None:
        self.scrapes -= count
        self._endpoint.send(*[m.MetricsReport(text)] * count)

    def refresh_snapshot(self) -> asyncio.Future[None]:
        self._questions.append(answered := asyncio.get_running_loop().create_future())
        self.send(m.TakeSnapshot())
        return answered

    def yield_to_engine(self) -> None:
        """Lower its priority, for a server whose workers can fill every core."""
        with contextlib.suppress(OSError):  # it may just have died
            niceness = os.getpriority(os.PRIO_PROCESS, 0) + NICENESS
            os.setpriority(os.PRIO_PROCESS, self.pid, niceness)

    def kill(self) -> None:
        self._child.kill()

    async def wait(self) -> str:
        """Watch it until its process has ended, and return words that say how."""
        watcher = asyncio.create_task(self._watch())
        try:
            return await self._child.wait()
        finally:
            watcher.cancel()

    async def _watch(self) -> None:
        # Ticks are counted, not clock time, so that a suspended machine is not taken for stuck.
        while self._silent_seconds < STUCK_SECONDS:
            await asyncio.sleep(1)
            if self._questions:
                self._silent_seconds += 1
            elif self.stage > Stage.STARTING:
                self.refresh_snapshot()
        self.failure = f"Worker {self.pid} has not answered for {STUCK_SECONDS:.0f} s."
        self.kill()

    def _receive(self, message: m.ToSupervisor) -> None:
        self._silent_seconds = 0
        match message:
            case m.ConnectionsClosed():
                self._closed = message.total
                return
            case m.MetricsSnapshot():
                self.snapshot = message.snapshot
                self._questions.popleft().set_result(None)
            case m.MetricsWanted():
                self.scrapes += 1
            case m.Listening():
                self.stage = Stage.LISTENING
            case m.Prepared():
                self.stage, self.notices = Stage.PREPARED, message.notices
            case Fatal():
                self.failure = message.message
                self.kill()
            case m.EngineReleased():
                self.has_engine = False
            case m.EngineWanted():
                self.wants_engine = True
            case m.Drained():
                self.drained = True
        self._on_change()

    def _return_connections(self) -> None:
        """Give back the connections that the dead worker never read from. They lose nothing."""
        for message, connection in self._endpoint.untaken:
            if isinstance(message, m.NewConnection):
                self._on_orphan(connection.dup())
