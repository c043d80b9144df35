"""The engine's one loop: commands in, work onto the device, events out.

The loop never waits for a GPU. It launches step N + 1 while step N still runs, before it has seen
N's result, so the host's work on every row is hidden behind the device's:

    host    | launch 2 | read 1, launch codec |    | launch 3 | read 2, send audio |
    step    |── 1 ─────|────────────── 2 ─────────────────────|────────── 3 ──────
    codec                                     |── frames of 1 ──|

That works because a row can say `OWN`, "the id that this slot's last step produced". The price is
one wasted row for each stream, in the step that is launched before its end is known.
"""

from dataclasses import replace
from typing import Any, Protocol

from motet.engine.core.batcher import Batcher
from motet.engine.core.clips import ClipQueue
from motet.engine.messages import Cancel, Command, Encode, Event

REPORT_SECONDS = 0.1
"""How often `Stats` are sent while there is work."""
IDLE_REPORT_SECONDS = 0.5
HUNG_SECONDS = 10.0
"""A step or codec call in flight for this long stops the reports, which are also the heartbeat."""
HUNG_CLIP_SECONDS = 120.0
"""A clip that takes this long also stops them. On a CPU, a long clip can take a minute."""


class Mailbox(Protocol):
    """The loop's connection to the front end. Ids are unique, however many workers there are."""

    def receive(self, timeout: float | None) -> list[Any]:
        """Return the commands that have come, after waiting up to `timeout` seconds for one."""

    def send(self, events: list[Event]) -> None:
        """Hand events to the front end without waiting for it."""


class EngineLoop:
    def __init__(self, link: Mailbox, batcher: Batcher, clips: ClipQueue | None = None) -> None:
        self._link = link
        self._batcher = batcher
        self._clips = clips
        self._reported_at = 0.0
        self._steps_wake = batcher.checkpoints[0].runner.executor.wakes_when_done  # all are alike

    def turn(self, timeout: float) -> float:
        """Do all that is due, and return how long the next turn may wait for a command."""
        batcher, clips = self._batcher, self._clips
        for command in self._link.receive(timeout):
            self._handle(command)

        batcher.read_finished_steps()
        batcher.read_finished_audio()
        if batcher.codec_is_due():
            batcher.launch_codec()
        self._send_events()  # on a CPU the launch below blocks, so the audio must leave first

        if batcher.step_is_due():
            batcher.launch_step()
            self._send_events()  # launching a step can refuse requests

        if clips and (events := clips.advance(self._clip_share)):
            self._link.send(events)

        idle = not (batcher.streams or batcher.busy or (clips and clips.busy))
        self._report(idle)
        if self._must_poll():
            return 0  # poll the GPU, since even the shortest sleep would delay every first audio
        return IDLE_REPORT_SECONDS if idle else REPORT_SECONDS

    def _handle(self, command: Command) -> None:
        if isinstance(command, Encode):
            assert self._clips, "only a checkpoint that clones is sent clips"
            self._clips.submit(command)
            return
        if self._clips and isinstance(command, Cancel):
            self._clips.cancel(command.id)
        self._batcher.handle(command)

    def _send_events(self) -> None:
        if events := self._batcher.take_events():
            self._link.send(events)

    def _clip_share(self) -> float:
        """Give the share of the device that clips may take without starving a listener."""
        scheduler = self._batcher.scheduler
        return max(scheduler.listeners.unpromised_share(), scheduler.policy.least_clip_share)

    def _must_poll(self) -> bool:
        """Whether work is in flight whose end will not wake the loop."""
        batcher, clips = self._batcher, self._clips
        if batcher.busy and not self._steps_wake:
            return True
        return clips is not None and clips.busy and not clips.runner.wakes_when_done

    def _report(self, idle: bool) -> None:
        now = self._batcher.clock()
        if not idle and now - self._reported_at < REPORT_SECONDS:
            return
        clips = self._clips
        if self._batcher.longest_in_flight > HUNG_SECONDS:
            return
        if clips and clips.seconds_in_flight > HUNG_CLIP_SECONDS:
            return
        stats = self._batcher.stats()
        self._link.send([replace(stats, waiting=stats.waiting + clips.waiting) if clips else stats])
        self._reported_at = now


def serve(link: Mailbox, batcher: Batcher, clips: ClipQueue | None) -> None:
    """Run the engine until its process ends."""
    loop, timeout = EngineLoop(link, batcher, clips), 0.0
    while True:
        timeout = loop.turn(timeout)
