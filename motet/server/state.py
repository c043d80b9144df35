"""What a worker's protocols share: the speech service, the metrics, and the open work."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import Literal, TypeAlias

from starlette.requests import HTTPConnection

from motet.errors import RequestError
from motet.server.metrics import Metrics, Transport, render
from motet.server.request_metrics import RequestMetrics
from motet.speech.service import SpeechService
from motet.voices.catalog import Voices

Status: TypeAlias = Literal["ready", "loading", "draining", "failed"]

_REFUSALS = {
    "loading": ("not_ready", "The model is still loading. Try again shortly."),
    "failed": ("not_ready", "The engine has stopped."),
    "draining": ("shutting_down", "The server is shutting down."),
}


class ServerState:
    def __init__(self, speech: SpeechService) -> None:
        self.speech = speech
        self.engine = speech.engine
        self.draining = asyncio.Event()
        self.metrics = metrics = Metrics()
        self.report_metrics: Callable[[], Awaitable[bytes]] = self._report_own_metrics
        """Gives the text of `/metrics`. A worker asks the supervisor, which sees all workers."""
        self._open_requests: set[RequestMetrics] = set()
        self._sockets = 0
        speech.clips.on_lookup = lambda result: metrics.voice_cache[result].inc()
        metrics.gauge("requests_open", "Requests not yet ended.", lambda: len(self._open_requests))
        metrics.gauge("sockets_open", "WebSockets.", lambda: self._sockets)
        metrics.gauge("tasks", "Tasks on the event loop.", lambda: len(asyncio.all_tasks()))

    @property
    def status(self) -> Status:
        if self.engine.state == "failed":
            return "failed"
        if self.draining.is_set() or self.engine.state == "closed":
            return "draining"
        return self.engine.state

    @property
    def idle(self) -> bool:
        return not self._open_requests and not self._sockets

    def check_open(self) -> None:
        """Raise the 503 of a server that takes no new work."""
        if (status := self.status) != "ready":
            raise RequestError(*_REFUSALS[status])

    def track(self, transport: Transport, id: str) -> RequestMetrics:
        request_metrics = RequestMetrics(self.metrics, transport, id, self._open_requests.remove)
        self._open_requests.add(request_metrics)
        return request_metrics

    @contextlib.contextmanager
    def socket(self) -> Iterator[None]:
        self._sockets += 1
        try:
            yield
        finally:
            self._sockets -= 1

    async def _report_own_metrics(self) -> bytes:
        return render(self.metrics.snapshot())


def server_of(connection: HTTPConnection) -> ServerState:
    server: ServerState = connection.app.state.server
    return server


def voices_of(connection: HTTPConnection) -> Voices:
    server = server_of(connection)
    server.check_open()
    return server.speech.voices
