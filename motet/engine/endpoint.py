"""One end of a private socket between motet's processes, for a process with an event loop."""

import asyncio
import socket
from collections import deque
from collections.abc import Callable
from typing import Any

from motet.engine import wire


class Endpoint:
    """Calls `deliver` with each message that comes, and `on_lost` when the other process has gone.

    Sending never waits. Messages arrive in the order in which they were sent.
    """

    def __init__(
        self,
        connection: socket.socket,
        deliver: Callable[[Any], None],
        on_lost: Callable[[], None] = lambda: None,
    ) -> None:
        connection.setblocking(False)
        self.untaken: deque[tuple[object, socket.socket]] = deque()
        """Each socket that was sent and has not been taken yet, with its message."""
        self._connection = connection
        self._deliver = deliver
        self._on_lost = on_lost
        self._inbox = wire.Inbox(connection)
        self._unsent: deque[tuple[memoryview, socket.socket | None]] = deque()
        self._loop = asyncio.get_running_loop()
        self._loop.add_reader(connection.fileno(), self._read)

    @property
    def closed(self) -> bool:
        return self._connection.fileno() < 0

    def send(self, *messages: object) -> None:
        self._queue(wire.pack(messages), None)

    def send_socket(self, message: object, attached: socket.socket) -> None:
        """Send a message whose receiver calls `take_socket`. This endpoint now owns the socket."""
        self.untaken.append((message, attached))
        self._queue(wire.pack([message]), attached)

    def take_socket(self) -> socket.socket | None:
        """Return the socket that came with the message that is being delivered."""
        self.send(wire.SocketTaken())
        return self._inbox.take_socket()

    def close(self) -> None:
        """Close the socket, and all that are still `untaken`. `on_lost` is not called."""
        while self.untaken:
            self.untaken.popleft()[1].close()
        if not self.closed:
            self._loop.remove_reader(self._connection.fileno())
            self._loop.remove_writer(self._connection.fileno())
            self._connection.close()

    def _queue(self, data: bytes, attached: socket.socket | None) -> None:
        if self.closed:
            return
        self._unsent.append((memoryview(data), attached))
        if len(self._unsent) == 1 and not self._write():
            self._loop.add_writer(self._connection.fileno(), self._write_the_rest)

    def _write_the_rest(self) -> None:
        if self._write():
            self._loop.remove_writer(self._connection.fileno())

    def _write(self) -> bool:
        """Write as much as the socket takes. Return whether that was everything."""
        try:
            while self._unsent:
                data, attached = self._unsent[0]
                if attached:
                    sent = socket.send_fds(self._connection, [data], [attached.fileno()])
                else:
                    sent = self._connection.send(data)
                if sent < len(data):
                    self._unsent[0] = data[sent:], None
                    return False
                self._unsent.popleft()
        except BlockingIOError:
            return False
        except ConnectionError:  # the next read reports it
            self._unsent.clear()
        return True

    def _read(self) -> None:
        try:
            messages = self._inbox.read()
        except EOFError:
            self._on_lost()
            self.close()
            return
        for message in messages:
            if self.closed:  # by an earlier message
                return
            if isinstance(message, wire.SocketTaken):
                self.untaken.popleft()[1].close()
            else:
                self._deliver(message)
