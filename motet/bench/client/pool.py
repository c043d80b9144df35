"""Sends requests over connections that it opens as needed and keeps for the next request."""

import asyncio
import ssl
import time
from collections import defaultdict

from motet.bench.client.connection import Connection
from motet.bench.client.http import HttpConnection
from motet.bench.client.sockets import CartesiaConnection, RealtimeConnection, StreamConnection
from motet.bench.kinds import Transport
from motet.bench.listener import Listener, Outcome
from motet.bench.target import Target
from motet.bench.workload import Request

_CONNECTIONS: dict[Transport, type[Connection]] = {
    "http": HttpConnection,
    "sse": HttpConnection,
    "file": HttpConnection,
    "socket": StreamConnection,
    "realtime": RealtimeConnection,
    "cartesia": CartesiaConnection,
}


class Client:
    def __init__(self, target: Target, timeout: float) -> None:
        self._target = target
        self._timeout = timeout
        self._tls = ssl.create_default_context() if target.tls else None
        self._idle: defaultdict[str, list[Connection]] = defaultdict(list)
        """Idle connections by their kind's name, because a socket keeps its last turn's
        settings."""

    async def speak(self, request: Request, listener: Listener) -> Outcome:
        """Cancelling the call hangs up, and marks the listener's outcome as cut."""
        listener.outcome.sent = time.monotonic() - listener.outcome.due
        timeout = self._timeout
        if len(request.sentences) > 1:  # A long text may rightly take as long as it is to hear.
            timeout += request.forced_seconds or 0
        connection = None
        try:
            async with asyncio.timeout(timeout):
                connection = await self._connection(request, listener)
                await connection.speak(request, listener)
            self._idle[request.kind.name].append(connection)
            connection = None
        except TimeoutError:
            listener.fail("timeout", f"not finished after {timeout:g} s")
        except OSError as error:
            listener.fail("connect", str(error))
        except asyncio.CancelledError:
            listener.on_cut(time.monotonic())
            raise
        finally:
            if connection:
                connection.close()
        return listener.on_end(time.monotonic())

    def close(self) -> None:
        for connections in self._idle.values():
            while connections:
                connections.pop().close()

    async def _connection(self, request: Request, listener: Listener) -> Connection:
        idle = self._idle[request.kind.name]
        while idle:
            connection = idle.pop()
            if connection.reusable():
                return connection
            connection.close()
        target, connect = self._target, _CONNECTIONS[request.kind.transport]
        _, connection = await asyncio.get_running_loop().create_connection(
            lambda: connect(target, listener), target.host, target.port, ssl=self._tls
        )
        return connection
