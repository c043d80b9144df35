"""Who runs in the next step. Plain data in, plain data out; the clock is an argument."""

from collections import deque
from dataclasses import dataclass, field
from operator import itemgetter

from motet.engine.core.costs import Costs
from motet.engine.core.stream import Stream
from motet.kv_cache.pool import PagePool, page_keys

QUEUE_SECONDS = 20.0
"""The longest wait for a slot."""
URGENT_SECONDS = 0.2
"""A listener with less audio than this in hand goes before a newcomer."""
PATIENCE_SECONDS = 2.0
"""A whole-file request that has not run for this long is as urgent as a dry listener."""
LOAD = 0.8
"""The share of real time that may be promised to listeners."""
EXPRESS_SHARE, EXPRESS_BURST_SECONDS = 0.2, 0.5
"""Newcomers get steps of their own only while that would take no more of the device than this."""


@dataclass
class ScheduledBatch:
    """One step's work."""

    decode: list[tuple[Stream, int]] = field(default_factory=list)
    """Streams that make a row, and the number of their step."""
    prefill: list[tuple[Stream, int, int]] = field(default_factory=list)
    """Positions, from and to, that only go into the KV cache: prefill, and replay."""
    shared: list[tuple[Stream, int]] = field(default_factory=list)
    """Streams that were given so many pages from the prefix cache."""
    joined: list[Stream] = field(default_factory=list)
    rows: int = 0
    opens: bool = False
    """It brings an express stream's first sound, whose decoding should have the device next."""


class Scheduler:
    def __init__(self, pool: PagePool, slots: int, max_rows: int, costs: Costs) -> None:
        self.pool = pool
        self.max_rows = max_rows
        self.costs = costs
        self.free_slots = list(reversed(range(slots)))
        self.waiting: deque[Stream] = deque()
        self.running: list[Stream] = []
        self.preemptions = 0
        self.cached_positions = 0
        self._express_paid_at = 0.0

    def add(self, stream: Stream) -> None:
        prompt = stream.job.prompt
        salt = b"" if prompt.vector is None else prompt.vector.tobytes()
        # The last row is never shared: its output is needed for the first draw.
        stream.keys = page_keys(prompt.rows[:-1], salt, self.pool.page_size)
        if stream.job.continuation:
            self.waiting.insert(sum(s.job.continuation for s in self.waiting), stream)
        else:
            self.waiting.append(stream)

    def remove(self, stream: Stream) -> None:
        self.drop_pages(stream)
        if stream.slot < 0:
            self.waiting.remove(stream)
        else:
            self.running.remove(stream)
            self.free_slots.append(stream.slot)

    def drop_pages(self, stream: Stream) -> None:
        self.pool.release(stream.pages)
        stream.pages, stream.filled = [], 0

    def refused(self, now: float, max_queue: int) -> list[Stream]:
        """Those that `schedule` left waiting, and that the queue has no place or time for."""
        new = [stream for stream in self.waiting if not stream.job.continuation]
        return [s for s in new[:max_queue] if now - s.arrived > QUEUE_SECONDS] + new[max_queue:]

    def schedule(self, now: float) -> ScheduledBatch:
        """Choose the next step, and advance the chosen streams as if it had run."""
        batch = ScheduledBatch()
        self._admit(now, batch)
        queue = [(self._due(s, now), s) for s in self.running if s.runnable]
        queue.sort(key=itemgetter(0))
        express = any(stream.express for _, stream in queue)
        room = self._room(queue, now)
        for index, (due, stream) in enumerate(queue):
            if batch.rows == self.max_rows or (
                express and batch.rows and due > now + URGENT_SECONDS
            ):
                break
            # A listener who is about to run dry gets one row even in a step that is full.
            free = max(room - batch.rows, due < now + URGENT_SECONDS)
            if free == 0:
                break
            if stream.positions > len(stream.pages) * self.pool.page_size:
                # Whoever has lost its pages takes others' only from streams far ahead of it.
                # Otherwise two streams would evict each other at every step.
                bar = due if stream.pages else max(due, now) + PATIENCE_SECONDS
                later = (
                    [s for d, s in queue[index + 1 :] if d >= bar] if self._short(stream) else []
                )
                if not self._find_pages(stream, later, batch):
                    continue
            self._advance(stream, min(stream.positions, stream.filled + free), batch)
            stream.served_at = now
        return batch

    def _due(self, stream: Stream, now: float) -> float:
        if not stream.job.paced:
            return stream.served_at + PATIENCE_SECONDS
        deadline = stream.deadline(stream.frames)
        if deadline is None:
            return now + URGENT_SECONDS
        if stream.frames <= stream.quiet_frames:  # a later segment, with its ramp-in ahead of it
            return deadline - stream.spec.opening_steps * self.costs.step(len(self.running))
        return deadline

    def _room(self, queue: list[tuple[float, Stream]], now: float) -> int:
        """Rows in this step: few enough that it ends well before the first deadline."""
        slack = min((s.slack(s.frames, now) for _, s in queue if s.job.paced), default=None)
        most = self.max_rows if slack is None else self.costs.step.within(slack / 3)
        most = min(most, self.max_rows)
        wanted = [(due, s.positions - s.filled) for due, s in queue]
        urgent = sum(rows for due, rows in wanted if due <= now + URGENT_SECONDS)
        best = self.costs.best_rows(min(sum(rows for _, rows in wanted), most))
        return min(max(best, urgent), most)

    def _affords_express(self, stream: Stream, now: float) -> bool:
        """Every newcomer is charged, served so or not. Under heavy load, then, none is."""
        seconds = stream.spec.opening_steps * self.costs.step(1)
        owed = max(0, self._express_paid_at - now) * EXPRESS_SHARE
        self._express_paid_at = now + min(owed + seconds, 2 * EXPRESS_BURST_SECONDS) / EXPRESS_SHARE
        return owed < EXPRESS_BURST_SECONDS

    def _admit(self, now: float, batch: ScheduledBatch) -> None:
        if not self.waiting or any(not s.pages and s.runnable for s in self.running):
            return  # the preempted get their pages back first
        load = sum(self._load(stream, now) for stream in self.running)
        while self.waiting and self.free_slots:
            stream = self.waiting[0]
            more = self._load(stream, now)
            if load and more and self._would_gap(load + more, stream.spec.frame_seconds):
                break
            if not self._find_pages(stream, [], batch):
                break
            load += more
            listens = stream.job.paced and stream.starts_at is None
            stream.express = listens and self._affords_express(stream, now)
            stream.slot = self.free_slots.pop()
            stream.admitted_at = stream.served_at = now
            self.running.append(self.waiting.popleft())
            batch.joined.append(stream)

    def _load(self, stream: Stream, now: float) -> float:
        """Seconds of audio a second that it must be given.

        A later segment counts for nothing: it takes over the share of the one before it.
        """
        queued = stream.starts_at is not None and stream.starts_at > now
        return 0 if queued or stream.ending or not stream.job.paced else stream.job.speed

    def _would_gap(self, load: float, frame_seconds: float) -> bool:
        # A machine that cannot keep even one listener fed has nobody to protect.
        return self.costs.round(1) < frame_seconds and self.costs.round(load) > LOAD * frame_seconds

    def _missing(self, stream: Stream) -> int:
        return -(-stream.positions // self.pool.page_size) - len(stream.pages)

    def _short(self, stream: Stream) -> bool:
        return self._missing(stream) > self.pool.available

    def _find_pages(self, stream: Stream, later: list[Stream], batch: ScheduledBatch) -> bool:
        """Pages up to its next draw, preempting the stalled and then the last of `later`."""
        fresh = not stream.pages
        if fresh:
            stream.pages = self.pool.share(stream.keys)
        shared = len(stream.pages)
        if self._short(stream):
            scheduled = {s for s, _ in batch.decode}  # its last word may have just stalled one
            stalled = [s for s in self.running if s.stalled and s not in scheduled]
            victims = [s for s in later + stalled if s.pages]
            while victims and self._short(stream):
                self.drop_pages(victims.pop())
                self.preemptions += 1
        if self._short(stream):
            if fresh:
                self.drop_pages(stream)
            return False
        stream.pages += [self.pool.allocate() for _ in range(self._missing(stream))]
        if fresh and shared:
            stream.filled = shared * self.pool.page_size
            self.cached_positions += stream.filled
            batch.shared.append((stream, shared))
        return True

    def _advance(self, stream: Stream, end: int, batch: ScheduledBatch) -> None:
        start, size = stream.filled, self.pool.page_size
        samples = end == stream.positions
        if start < end - samples:
            batch.prefill.append((stream, start, end - samples))
            # Steps run in order, so a page can be offered as soon as its filling is planned.
            for page in range(start // size, min(end // size, len(stream.keys))):
                self.pool.publish(stream.keys[page], stream.pages[page])
        if samples:
            batch.decode.append((stream, stream.launched))
            stream.launched += 1
            if stream.express and stream.launched == stream.spec.opening_steps:
                stream.express, batch.opens = False, True
        stream.filled = end
        batch.rows += end - start
