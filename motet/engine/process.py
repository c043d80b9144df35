"""The engine's process: it owns the device, and lives exactly as long as its socket."""

import gc
import os
import signal
import socket
import sys
import time
from contextlib import suppress
from queue import Empty, SimpleQueue
from threading import Thread
from typing import TYPE_CHECKING, Any

from motet.engine import wire
from motet.engine.messages import Cancel, Encode, Event, Fatal
from motet.errors import StartupError

if TYPE_CHECKING:
    from motet.engine.batcher import Batcher
    from motet.engine.clips import ClipWorker

POLL_SECONDS = 2e-5
"""Between looks at a GPU that has work."""
REPORT_SECONDS = 0.1


class Link:
    """A thread for each direction, so that the loop never waits for the front end."""

    def __init__(self, connection: socket.socket) -> None:
        self.inbox: SimpleQueue[Any] = SimpleQueue()
        self._outbox: SimpleQueue[bytes] = SimpleQueue()
        self._connection = connection
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 1 << 22)
        self.reader = Thread(target=self._read, daemon=True)
        self.reader.start()
        Thread(target=self._write, daemon=True).start()

    def send(self, events: list[Event]) -> None:
        self._outbox.put(wire.pack(events))

    def wake(self) -> None:
        self.inbox.put(None)

    def receive(self, timeout: float | None) -> list[Any]:
        messages = []
        with suppress(Empty):
            messages.append(self.inbox.get(timeout=timeout))
        messages += (self.inbox.get() for _ in range(self.inbox.qsize()))
        return [message for message in messages if message is not None]

    def _read(self) -> None:
        unpacker = wire.Unpacker()
        with suppress(ConnectionError):
            while data := self._connection.recv(1 << 16):
                for message in unpacker.feed(data):
                    self.inbox.put(message)
        os._exit(0)  # the front end is gone, however that happened: let go of the device

    def _write(self) -> None:
        with suppress(ConnectionError):
            while True:
                self._connection.sendall(self._outbox.get())


def serve(link: Link, batcher: "Batcher", clips: "ClipWorker | None") -> None:
    timeout: float | None = None
    reported = 0.0
    while True:
        for command in link.receive(timeout):
            if isinstance(command, Encode):
                assert clips
                clips.submit(command)
                continue
            if clips and isinstance(command, Cancel):
                clips.cancel(command.id)
            batcher.handle(command)

        batcher.collect()
        if batcher.events:  # before the next step, for which a CPU makes us wait
            link.send(batcher.events)
            batcher.events = []
        batcher.advance()

        now = time.monotonic()
        idle = not (batcher.streams or batcher.busy or batcher.events or (clips and clips.busy))
        hung = batcher.steps and now - batcher.steps[0].started > 10  # silence reports that
        if idle or (now - reported > REPORT_SECONDS and not hung):
            link.send([batcher.stats()])
            reported = now
        if batcher.events or (batcher.busy and batcher.runner.lane.padded):
            timeout = POLL_SECONDS
        else:
            timeout = None if idle else REPORT_SECONDS


def main() -> None:
    for stop in (signal.SIGINT, signal.SIGTERM):  # the front end drains, and then ends us
        signal.signal(stop, signal.SIG_IGN)
    sys.setswitchinterval(1e-4)
    link = Link(socket.socket(fileno=int(sys.argv[1])))

    import torch  # takes seconds, in which the link already notices a lost front end

    from motet.engine.assembly import assemble
    from motet.engine.clips import ClipWorker

    settings, source = link.inbox.get(), link.inbox.get()
    with torch.inference_mode():
        try:
            built, clips = assemble(settings, source, link.wake), None
            if built.loaded.encode:
                clips = ClipWorker(built.loaded.encode, built.device, link.send)
                clips.warm_up(built.card.sample_rate)
        except (StartupError, MemoryError, RuntimeError) as error:
            link.send([Fatal(_explain(error, source.name))])
            link.reader.join()
            return
        gc.collect()
        gc.freeze()  # a full collection over the model's objects would be a gap in every stream
        link.send([built.ready])
        serve(link, built.batcher, clips)


def _explain(error: Exception, model: str) -> str:
    if isinstance(error, StartupError):
        return str(error)
    if isinstance(error, MemoryError) or any(
        s in str(error) for s in ("out of memory", "allocate")
    ):
        return (
            f"There is too little memory for {model}. Lower --max-streams or --kv-cache-tokens, "
            "free some memory, or use a smaller model."
        )
    raise error


if __name__ == "__main__":
    main()
