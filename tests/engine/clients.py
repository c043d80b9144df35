"""Simulated clients, who submit a text's segments when the front end would."""

import random
from collections import deque
from dataclasses import dataclass, field
from functools import partial
from itertools import count

from motet.engine import messages as m
from tests.engine.simulation import job

LOOKAHEAD_SECONDS = 5.0
_tokens = count()


@dataclass
class Part:
    """A segment that has been submitted."""

    id: int
    seconds_left: float
    sounded: bool = False
    unread: float = 0.0
    ended: bool = False


class Client:
    """Asks for segments of these lengths in seconds, in a clone's voice if there is a `clip`.

    The segments go to the `checkpoints` in turn, as those of a dialogue do.
    """

    paced, speed = True, 1.0

    def __init__(self, world, segments, clip=0.0, checkpoints=(0,)):
        self.world, self.segments = world, deque(segments)
        self.clip, self.checkpoints = clip, checkpoints
        self.utterance, self.arrived = next(_tokens), world.now
        self.asked = sum(segments)
        self.parts = deque()
        self.started = 0
        self.seconds = 0.0
        """The audio received."""
        self.refused = False

    @property
    def done(self):
        return not (self.segments or self.parts)

    def cancel(self):
        for part in self.parts:
            self.world.batcher.handle(m.Cancel(part.id))
        self.world.batcher.handle(m.Release(self.utterance))
        self.parts.clear()
        self.segments.clear()

    def submit(self, **options):
        checkpoint = self.checkpoints[self.started % len(self.checkpoints)]
        machine, seconds = self.world.machines[checkpoint], self.segments.popleft()
        primer = round(self.clip / machine.spec.frame_seconds)
        steps = round(seconds / machine.spec.frame_seconds) + machine.spec.delay_steps
        prompt = [next(_tokens)] * (machine.prompt + primer)
        options |= {"paced": self.paced, "speed": self.speed, "continuation": self.started > 0}
        options |= {"utterance": self.utterance, "last": not self.segments}
        others = tuple(set(self.checkpoints) - {checkpoint})
        options |= {"checkpoint": checkpoint, "other_checkpoints": others}
        part = Part(self.world.submit(job(prompt, steps, primer, **options)), seconds)
        self.world.on_event[part.id] = lambda event: self._receive(part, event)
        self.parts.append(part)
        self.started += 1

    def _receive(self, part, event):
        if isinstance(event, m.Audio):
            seconds = len(event.pcm) / 2 / self.world.specs[event.id].sample_rate
            self.seconds += seconds
            part.seconds_left -= seconds
            part.unread += seconds
            part.sounded, self.prebuffer = True, event.prebuffer
        elif isinstance(event, m.Failed):
            assert (event.code, self.started) == ("overloaded", 1)
            self.refused = True
            self.cancel()
        else:
            part.ended = True
        self.advance()


class File(Client):
    paced = False

    def __init__(self, world, segments, clip=0.0, checkpoints=(0,)):
        super().__init__(world, segments, clip, checkpoints)
        self.at_once = max(1, min(16, world.slots // 4))

    def advance(self):
        while self.parts and self.parts[0].ended:
            self.parts.popleft()
        while self.segments and len(self.parts) < (self.at_once if self.seconds else 1):
            self.submit()


class Listener(Client):
    """With `notice`, a segment's text comes only that many seconds before it is to be heard."""

    def __init__(self, world, segments, clip=0.0, notice=None, speed=1.0, checkpoints=(0,)):
        super().__init__(world, segments, clip, checkpoints)
        self.notice, self.speed = notice, speed
        self.plays_until = self.first_audio = None
        self.gaps = []

    def advance(self):
        while self.parts:
            self._play(self.parts[0])
            if not self.parts[0].ended:
                break
            self.parts.popleft()
            if self.parts:
                self.world.batcher.handle(m.Retime(self.parts[0].id, self.plays_until))
        if self.segments and self._may_submit():
            playing = self.plays_until is not None and self.plays_until > self.world.now
            self.submit(starts_at=self.plays_until if playing else None)

    def _play(self, part):
        now, seconds = self.world.now, part.unread / self.speed
        if not seconds:
            return
        if self.plays_until is None:
            if seconds < self.prebuffer and not part.ended:
                return
            self.plays_until, self.first_audio = now, now - self.arrived
        if now > self.plays_until:
            self.gaps.append(now - self.plays_until)
        self.plays_until, part.unread = max(self.plays_until, now) + seconds, 0.0

    def _may_submit(self):
        if not self.started:
            return True
        left = sum(part.seconds_left for part in self.parts)
        buffer = (self.plays_until or 0) - self.world.now
        if self.notice is not None and max(0, buffer) + left / self.speed > self.notice:
            return False
        if len(self.parts) == 1:
            return self.parts[0].sounded and left < LOOKAHEAD_SECONDS
        return not self.parts


@dataclass
class Crowd:
    """All the clients of one world."""

    world: object
    everyone: list = field(default_factory=list)
    active: list = field(default_factory=list)
    _polled: float = 0.0

    @property
    def listeners(self):
        """Those who were admitted."""
        return [c for c in self.everyone if c.paced and c.first_audio is not None]

    @property
    def gaps(self):
        return [gap for listener in self.listeners for gap in listener.gaps]

    def add(self, kind, *arguments, **options):
        client = kind(self.world, *arguments, **options)
        self.everyone.append(client)
        self.active.append(client)
        client.advance()
        return client

    def run(self, seconds):
        end = self.world.now + seconds
        while self.world.now < end:
            self.world.run(min(0.05, end - self.world.now))
            if self.world.now - self._polled >= 0.05:
                self._polled = self.world.now
                self.active = [client for client in self.active if not client.done]
                for client in self.active:
                    client.advance()

    def arrive(self, rate, seconds, add, rng: random.Random):
        """Call `add` at random moments, `rate` times a second on average."""
        at, end = self.world.now, self.world.now + seconds
        while (at := at + rng.expovariate(rate)) < end:
            self.run(at - self.world.now)
            add()

    def finish(self, within):
        end = self.world.now + within
        while self.active:
            assert self.world.now < end, f"{len(self.active)} clients were never finished"
            self.run(0.2)


def sentence(rng):
    """The seconds of a sentence in the benchmark."""
    return min(9, max(2, rng.gauss(4.5, 1.3)))


def add_anyone(crowd, rng, checkpoint=0):
    """Add a short request, a clone, a voice agent, a long streamed text or a file."""
    kind, machine = rng.random(), crowd.world.machines[checkpoint]
    sentences = [sentence(rng) for _ in range(rng.randint(2, 5))]
    add = partial(crowd.add, checkpoints=(checkpoint,))
    if kind < 0.45:
        return add(Listener, sentences[:1], speed=rng.choice([1, 1, 1, 0.8, 1.5]))
    if kind < 0.6:
        return add(Listener, sentences[: rng.randint(1, 2)], clip=rng.uniform(1, 6))
    if kind < 0.85:  # a text that comes later than its opening steps take is late on any engine
        notice = rng.uniform(1.5, 6) + machine.spec.opening_steps * machine.spec.frame_seconds
        return add(Listener, sentences, notice=notice)
    if kind < 0.93:
        return add(Listener, [2 * seconds for seconds in sentences])
    return add(File, [2 * seconds for seconds in sentences])
