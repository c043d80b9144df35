"""The engine's end of the socket to the front end."""

import os
import select
import selectors
import socket
from contextlib import suppress
from queue import Queue
from threading import Lock, Thread
from typing import Any

from motet.engine import wire
from motet.engine.messages import Event


class Link:
    """Sending never waits: what the socket will not take at once is left to a thread.

    The process ends as soon as the front end is gone, whatever its main thread is doing.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)
        self._connection = connection
        self._unpacker = wire.Unpacker()
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._selector = selectors.PollSelector()
        for source in (connection, self._wakeup_reader):
            self._selector.register(source, selectors.EVENT_READ)
        self._backlog: Queue[memoryview] = Queue()
        self._sending = Lock()
        self.watcher = Thread(target=self._watch, daemon=True)
        self.watcher.start()
        Thread(target=self._write_backlog, daemon=True).start()

    def send(self, events: list[Event]) -> None:
        data = memoryview(wire.pack(events))
        with self._sending:
            if not self._backlog.unfinished_tasks:
                with suppress(BlockingIOError, ConnectionError):
                    data = data[self._connection.send(data, socket.MSG_DONTWAIT) :]
            if data:
                self._backlog.put(data)

    def wake(self) -> None:
        """End a `receive`, from any thread."""
        self._wakeup_writer.send(b"!")

    def receive(self, timeout: float | None) -> list[Any]:
        messages = []
        while ready := [key.fileobj for key, _ in self._selector.select(timeout)]:
            timeout = 0
            if self._wakeup_reader in ready:
                self._wakeup_reader.recv(1 << 12)
            if self._connection in ready:
                size = 0
                with suppress(ConnectionError):
                    size = self._connection.recv_into(self._unpacker.space())
                if not size:
                    os._exit(0)
                messages += self._unpacker.filled(size)
        return messages

    def _write_backlog(self) -> None:
        with suppress(ConnectionError):
            while True:
                self._connection.sendall(self._backlog.get())
                self._backlog.task_done()

    def _watch(self) -> None:
        poll = select.poll()
        poll.register(self._connection, select.POLLHUP)
        poll.poll()
        os._exit(0)
