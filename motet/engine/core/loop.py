"""The engine's one loop: commands in, work onto the device, events out."""

import time
from typing import Any, Protocol

from motet.engine.core.batcher import Batcher
from motet.engine.core.clips import ClipWorker
from motet.engine.messages import Cancel, Encode, Event


class Mailbox(Protocol):
    """The loop's connection to the front end. Ids are unique, however many workers there are."""

    def receive(self, timeout: float | None) -> list[Any]:
        """Return the commands that have come, after waiting up to `timeout` seconds for one."""

    def send(self, events: list[Event]) -> None:
        """Hand events to the front end without waiting for it."""


REPORT_SECONDS = 0.1


def serve(link: Mailbox, batcher: Batcher, clips: ClipWorker | None) -> None:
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
        if batcher.events or (batcher.busy and batcher.runner.executor.padded):
            timeout = 0  # a sleep, however short, would add to every first audio
        else:
            timeout = None if idle else REPORT_SECONDS
