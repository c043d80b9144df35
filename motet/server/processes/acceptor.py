"""Accepts connections, and passes each one to the worker that has the fewest.

If the workers shared the listening socket, the first to wake would accept a whole burst, and a
WebSocket stays on its worker for hours. `SO_REUSEPORT` spreads by a hash, which is blind to load.
"""

import asyncio
import socket
from collections import deque

from motet.server.processes.handle import Stage, WorkerHandle
from motet.server.processes.pool import WorkerPool

MOST_UNADOPTED = 64
"""How many sockets may be on their way to one worker. Then the rest wait in the kernel's backlog,
since giving them to a worker that is quicker at this moment would leave the load uneven."""
RETRY_SECONDS = 0.01


class Acceptor:
    def __init__(self, listener: socket.socket, pool: WorkerPool) -> None:
        self._listener = listener
        self._pool = pool
        self._accepted: deque[socket.socket] = deque()  # and not yet passed on
        self._loop = asyncio.get_running_loop()
        self._retry: asyncio.TimerHandle | None = None
        pool.on_orphan = self._take_back
        self._resume()

    def close(self) -> None:
        """Close the port."""
        self._pause()
        self._listener.close()

    def _pass_connections_on(self) -> None:
        while (worker := self._choose_worker()) and worker.unadopted < MOST_UNADOPTED:
            try:
                connection = self._accepted.popleft() if self._accepted else self._accept()
            except BlockingIOError:
                return
            except OSError:  # the client has already gone, or there are too many open files
                break
            worker.give_connection(connection)
        self._retry_soon()

    def _accept(self) -> socket.socket:
        connection, _ = self._listener.accept()
        return connection

    def _choose_worker(self) -> WorkerHandle | None:
        """Choose the worker with the fewest connections.

        A tie goes to the oldest, so that under a light load a few workers keep their caches warm.
        While the server serves, a worker that is still starting gets none: it would answer 503.
        """
        stage = Stage.SERVING if self._pool.serving else Stage.LISTENING
        able = [worker for worker in self._pool if worker.stage >= stage and worker.responsive]
        return min(able, key=lambda worker: worker.connections, default=None)

    def _take_back(self, connection: socket.socket) -> None:
        self._accepted.append(connection)
        self._retry_soon()

    def _retry_soon(self) -> None:
        if self._listener.fileno() >= 0:
            self._pause()
            self._retry = self._loop.call_later(RETRY_SECONDS, self._resume)

    def _pause(self) -> None:
        self._loop.remove_reader(self._listener.fileno())
        if self._retry:
            self._retry.cancel()

    def _resume(self) -> None:
        self._loop.add_reader(self._listener.fileno(), self._pass_connections_on)
        self._pass_connections_on()
