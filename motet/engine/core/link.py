"""The engine's sockets: one to its parent, and one to each front end."""

import contextlib
import os
import select
import socket
from collections import defaultdict
from collections.abc import Sequence
from queue import Queue
from threading import Lock, Thread
from typing import Any

from motet.engine import wire
from motet.engine.messages import (
    Attach,
    Audio,
    Cancel,
    Command,
    Encode,
    Event,
    Release,
    Submit,
    TakenElsewhere,
    takes_a_place,
)


class _Peer:
    """One socket. Sending never waits: what the socket will not take at once is left to a thread.

    So a front end that is slow, or frozen, holds up no other.
    """

    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(True)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)
        self.connection = connection
        self.inbox = wire.Inbox(connection)
        self._backlog: Queue[memoryview | None] = Queue()
        Thread(target=self._write_backlog, daemon=True).start()

    def send(self, messages: Sequence[object]) -> None:
        data = memoryview(wire.pack(messages))
        if not self._backlog.unfinished_tasks:
            with contextlib.suppress(BlockingIOError, ConnectionError):
                data = data[self.connection.send(data, socket.MSG_DONTWAIT) :]
        if data:
            self._backlog.put(data)

    def close(self) -> None:
        self._backlog.put(None)  # the thread closes the socket, since it may be using it

    def _write_backlog(self) -> None:
        with self.connection:
            while (data := self._backlog.get()) is not None:
                with contextlib.suppress(ConnectionError):
                    self.connection.sendall(data)
                self._backlog.task_done()


class _FrontEnd(_Peer):
    """A front end's socket, and what the engine holds for that front end."""

    def __init__(self, connection: socket.socket) -> None:
        super().__init__(connection)
        self.places: set[int] = set()
        """The ids of its open jobs that count towards a full engine."""
        self.utterances: set[int] = set()
        """Its utterances that may submit more jobs."""
        self._reported = 0

    def note(self, command: Command) -> None:
        match command:
            case Submit(job=job) if job.utterance is not None:
                (self.utterances.discard if job.last else self.utterances.add)(job.utterance)
            case Release():
                self.utterances.discard(command.utterance)

    def report_taken_elsewhere(self, places: int) -> None:
        if places != self._reported:
            self._reported = places
            self.send([TakenElsewhere(places)])


class Link:
    """Makes many front ends look like one to the engine's loop.

    An event with an `id` goes to the front end that sent that job, and any other to the parent.
    When a front end goes, the loop receives the commands that free all that it held.
    """

    def __init__(self, parent: socket.socket) -> None:
        self.places: int | None = None
        """How many jobs may run or wait, from all front ends together. Set it once it is known."""
        self._parent = _Peer(parent)
        self._front_ends: dict[int, _FrontEnd] = {}  # by file descriptor
        self._owners: dict[int, _FrontEnd] = {}  # by job id
        self._taken = 0
        self._was_full = False
        self._lock = Lock()  # other threads than the loop's may send
        self._wakeup_reader, self._wakeup_writer = socket.socketpair()
        self._poll = select.poll()
        self._poll.register(parent, select.POLLIN)
        self._poll.register(self._wakeup_reader, select.POLLIN)

    def send(self, events: Sequence[Event]) -> None:
        """Send events from any thread, with one write to each socket that gets any."""
        batches: defaultdict[_Peer, list[object]] = defaultdict(list)
        with self._lock:
            for event in events:
                id = getattr(event, "id", None)
                if id is None:
                    batches[self._parent].append(event)
                elif owner := self._owners.get(id):  # otherwise it was cancelled
                    batches[owner].append(event)
                    if not isinstance(event, Audio):
                        self._forget(id)
            # This goes first, so that no front end is still full when a client hears of the end.
            self._report_fullness()
            for peer, batch in batches.items():
                peer.send(batch)

    def wake(self) -> None:
        """Make a waiting `receive` return. Any thread may call this."""
        self._wakeup_writer.send(b"!")

    def receive(self, timeout: float | None) -> list[Any]:
        """Return the commands that have come. Wait up to `timeout` seconds if there are none.

        Each socket is read once, so that a flood of commands cannot keep the loop from its steps.
        """
        ready = self._poll.poll(None if timeout is None else timeout * 1000)
        if not ready:
            return []
        commands: list[Any] = []
        with self._lock:
            for descriptor, _ in ready:
                if front_end := self._front_ends.get(descriptor):
                    commands += self._read_front_end(front_end)
                elif descriptor == self._wakeup_reader.fileno():
                    self._wakeup_reader.recv(1 << 12)
                else:
                    commands += self._read_parent()
            self._report_fullness()
        return commands

    def _read_parent(self) -> list[Any]:
        try:
            messages = self._parent.inbox.read()
        except EOFError:
            os._exit(0)
        for message in messages:
            if isinstance(message, Attach):
                if connection := self._parent.inbox.take_socket():
                    self._front_ends[connection.fileno()] = _FrontEnd(connection)
                    self._poll.register(connection, select.POLLIN)
                self._parent.send([wire.SocketTaken()])
        return [message for message in messages if not isinstance(message, Attach)]

    def _read_front_end(self, front_end: _FrontEnd) -> list[Command]:
        commands: list[Command]
        try:
            commands = front_end.inbox.read()
        except EOFError:
            commands = [Cancel(id) for id, owner in self._owners.items() if owner is front_end]
            commands += map(Release, front_end.utterances)
            self._poll.unregister(front_end.connection)
            del self._front_ends[front_end.connection.fileno()]
            front_end.close()
        for command in commands:
            front_end.note(command)
            if isinstance(command, Submit | Encode):
                self._owners[command.id] = front_end
                if takes_a_place(command):
                    front_end.places.add(command.id)
                    self._taken += 1
            elif isinstance(command, Cancel):
                self._forget(command.id)
        return commands

    def _forget(self, id: int) -> None:
        if (owner := self._owners.pop(id, None)) and id in owner.places:
            owner.places.remove(id)
            self._taken -= 1

    def _report_fullness(self) -> None:
        """Let front ends refuse requests while the engine is full, at no cost to the engine.

        Each one counts its own places, so it needs only the others' count. Below the limit, and
        with a single front end, nothing is sent.
        """
        full = self.places is not None and self._taken >= self.places
        if full or self._was_full:
            for front_end in self._front_ends.values():
                front_end.report_taken_elsewhere(self._taken - len(front_end.places) if full else 0)
        self._was_full = full
