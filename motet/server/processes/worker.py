"""A worker's process: a whole front end, for the connections that the supervisor passes to it."""

import asyncio
import gc
import math
import socket
import traceback
from collections import deque
from collections.abc import Coroutine, Sequence
from typing import Any

import uvloop

from motet.engine.client import Engine
from motet.engine.endpoint import Endpoint
from motet.engine.messages import Fatal
from motet.errors import StartupError
from motet.models.source import Source
from motet.server.app import create_app
from motet.server.logs import configure_logging
from motet.server.options import ServerOptions
from motet.server.processes import messages as m
from motet.server.processes.warm_up import warm_routes, warm_speech
from motet.server.state import ServerState
from motet.server.web import WebServer
from motet.speech.service import SpeechService
from motet.text.pronunciations import Lexicon
from motet.voices.store import VoiceStore

TICK_SECONDS = 0.05
"""How often a worker looks for connections that have closed, and for the end of its drain."""


def main(supervisor: socket.socket, options: ServerOptions) -> None:
    """Serve until the supervisor says `Exit`. `motet.engine.child` calls this."""
    configure_logging()
    uvloop.run(Worker(options).run(supervisor))


class Worker:
    def __init__(self, options: ServerOptions) -> None:
        self._options = options
        self._engine = Engine(options.engine)
        lexicon = Lexicon(options.pronunciations) if options.pronunciations else None
        speech = SpeechService(self._engine, VoiceStore(options.voices_dir), lexicon)
        self._server = ServerState(speech)
        self._server.report_metrics = self._ask_for_metrics
        self._web = WebServer(create_app(self._server, options.access))
        self._adopted = 0  # connections, since the start
        self._scrapes: deque[asyncio.Future[bytes]] = deque()
        self._tasks: set[asyncio.Task[None]] = set()

    async def run(self, supervisor: socket.socket) -> None:
        self._web.config.load()
        await warm_routes(self._serve, self._options.access, self._server.metrics)
        self._supervisor = Endpoint(supervisor, self._receive)
        self._supervisor.send(m.Listening())
        self._start(self._report_closed_connections())
        await self._web.serve(sockets=[])

    def _receive(self, message: m.ToWorker) -> None:
        match message:
            case m.NewConnection():
                self._start(self._adopt(self._supervisor.take_socket()))
            case m.Prepare():
                self._start(self._prepare(message.sources))
            case m.EngineLoaded():
                self._engine.attach(message.info, self._supervisor.take_socket())
                if self._options.idle_unload is not None:
                    self._start(self._release_engine_when_idle(self._options.idle_unload))
            case m.EngineUnloaded():
                self._engine.attach(message.info, None)
                self._start(self._ask_for_engine_when_needed())
            case m.ReloadFailed():
                why = "The model could not be loaded again. The server's log says why."
                self._engine.fail_all("not_ready", why)
                self._start(self._ask_for_engine_when_needed())
            case m.TakeSnapshot():
                self._supervisor.send(m.MetricsSnapshot(self._server.metrics.snapshot()))
            case m.MetricsReport():
                if not (scrape := self._scrapes.popleft()).cancelled():
                    scrape.set_result(message.text)
            case m.Drain():
                self._server.draining.set()
                self._start(self._report_when_drained())
            case m.BreakOff():
                self._start(self._engine.close())
            case m.Exit():
                self._web.config.timeout_graceful_shutdown = math.floor(message.seconds)
                self._web.should_exit = True

    def _start(self, work: Coroutine[Any, Any, None]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)  # the loop holds a task only weakly
        task.add_done_callback(self._tasks.discard)

    async def _adopt(self, connection: socket.socket | None) -> None:
        if connection:
            await self._serve(connection)
        self._adopted += 1

    async def _serve(self, connection: socket.socket) -> None:
        """Begin to serve a connection, as if uvicorn had accepted it."""
        config, state = self._web.config, self._web.server_state

        def protocol() -> asyncio.Protocol:
            return config.http_protocol_class(config=config, server_state=state, app_state={})  # type: ignore[call-arg]

        try:
            await asyncio.get_running_loop().connect_accepted_socket(protocol, connection)
        except OSError:  # the client has already gone
            connection.close()

    async def _report_closed_connections(self) -> None:
        reported = 0
        while True:
            await asyncio.sleep(TICK_SECONDS)
            closed = self._adopted - len(self._web.server_state.connections)
            if closed > reported:
                reported = closed
                self._supervisor.send(m.ConnectionsClosed(closed))

    async def _prepare(self, sources: Sequence[Source]) -> None:
        try:
            await self._engine.prepare(sources)
            await warm_speech(self._server.speech)
        except Exception as error:
            expected = isinstance(error, StartupError)
            self._supervisor.send(Fatal(str(error) if expected else traceback.format_exc()))
            return
        # A collection stops every stream, so the young ones are kept small and the full ones rare.
        gc.freeze()
        gc.set_threshold(2000, 3, 200)
        notices = (each.capabilities.notice for each in self._engine.checkpoints)
        self._supervisor.send(m.Prepared(tuple(filter(None, notices))))

    async def _release_engine_when_idle(self, seconds: float) -> None:
        """Release an idle engine. Each worker does so itself, so that no job is lost on its way."""
        await self._engine.wait_idle(seconds)
        self._engine.detach()
        self._supervisor.send(m.EngineReleased())
        await self._ask_for_engine_when_needed()

    async def _ask_for_engine_when_needed(self) -> None:
        await self._engine.wait_for_job()
        self._supervisor.send(m.EngineWanted())

    async def _ask_for_metrics(self) -> bytes:
        self._scrapes.append(scrape := asyncio.Future[bytes]())
        self._supervisor.send(m.MetricsWanted())
        return await scrape

    async def _report_when_drained(self) -> None:
        while not self._server.idle:  # noqa: ASYNC110
            await asyncio.sleep(TICK_SECONDS)
        self._supervisor.send(m.Drained())
