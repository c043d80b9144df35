"""Runs one segment through the engine, and stops or retries a generation that goes wrong."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from motet.audio.silence import SilenceGate
from motet.engine.client import Engine
from motet.engine.messages import Job
from motet.errors import RequestError
from motet.models.prompt import Ids
from motet.speech.events import FinishReason, GuardReason
from motet.speech.resolved import ResolvedRequest
from motet.speech.seeds import retry_seed
from motet.text.segment import Segment, join
from motet.text.splitter import weight

ALLOWANCE_SECONDS, SECONDS_PER_TOKEN = 6.0, 1.0
"""How long a segment may last. This is about twice what slow, expressive speech needs."""
DURATION_SLACK = 1.5
"""A segment may also last this many times the duration that the request asked for."""
CHARACTERS_PER_SECOND = 15
"""The pace of ordinary speech."""

_LETTER_OR_DIGIT = re.compile(r"[^\W_]")


class GuardedSegment:
    """Making one submits its job, which may raise `RequestError`. Then read `audio`, or `cancel`.

    The guards look only at the samples, so a seed gives the same audio however it was chunked.
    """

    def __init__(
        self, engine: Engine, resolved: ResolvedRequest, segment: Segment, job: Job
    ) -> None:
        self.segment = segment
        self._fed: list[Segment] = []
        self.text = segment.text
        """The segment's text, and any words that have been fed since."""
        self.job = job
        self.guard_stops: list[GuardReason] = []
        self.finish_reason: FinishReason = "stop"
        self._engine, self._resolved = engine, resolved
        self._capabilities = resolved.capabilities
        self._bytes_per_second = 2 * resolved.capabilities.sample_rate
        self._takes_words = job.prompt.live
        self._cancelled = False
        self._allowance_bytes: int | None = None
        self._collecting: asyncio.Task[list[bytes] | RequestError] | None = None
        self._bytes_passed = 0
        self._starts_at: float | None = None
        self._start(job)

    @property
    def takes_words(self) -> bool:
        """Whether the generation is waiting to be fed more text."""
        return self._takes_words and not self._generation.finished

    @property
    def has_sounded(self) -> bool:
        return self._generation.received > 0

    @property
    def prebuffer(self) -> float:
        """The seconds of audio that a listener needs before playback starts."""
        return 0.0 if self.job.prompt.live else self._generation.prebuffer

    @property
    def seconds_passed(self) -> float:
        """How much audio has passed the guards."""
        return self._bytes_passed / self._bytes_per_second

    @property
    def seconds_to_make(self) -> float:
        """An estimate of how much speech the engine has yet to make."""
        if self._generation.finished or self.finish_reason == "guard":
            return 0.0
        made = self._generation.received / self._bytes_per_second
        return max(0.0, weight(self.text) / CHARACTERS_PER_SECOND - made)

    @property
    def seconds_to_pass(self) -> float:
        """An estimate of how much audio is still to come from `audio`."""
        waiting = self._generation.received - self._gate.trimmed - self._bytes_passed
        return max(0, waiting) / self._bytes_per_second + self.seconds_to_make

    @property
    def steps(self) -> int:
        """The steps that its audio has taken so far."""
        generation, capabilities = self._generation, self._capabilities
        stopped = self.finish_reason == "guard"
        if generation.finished and not stopped:
            return generation.finished.steps
        size = self._gate.position if stopped else generation.received
        frames = -(-size // (2 * capabilities.hop))
        return min(frames and frames + capabilities.delay_steps, self.job.max_steps)

    @property
    def queue_seconds(self) -> float | None:
        return self._generation.finished.queue_seconds if self._generation.finished else None

    @property
    def codes(self) -> Ids | None:
        """The frames of a generation that ended by itself."""
        finished = self._generation.finished
        return finished.codes if finished and self.finish_reason != "guard" else None

    def with_fed_words(self) -> Segment:
        return join([self.segment, *self._fed]) if self._fed else self.segment

    def feed(self, word: Segment | None) -> None:
        """Give the generation its next word. None tells it that the text has ended."""
        text, final = word.text if word else "", word is None
        self._generation.feed(self._engine.prompter.more(text, final), final)
        self._fed += [word] if word else []
        self.text += text
        self._takes_words, self._allowance_bytes = not final, None

    def retime(self, starts_at: float) -> None:
        """Tell the engine when the first sample that passes the guards is played."""
        self._starts_at = starts_at
        trimmed_seconds = self._gate.trimmed / self._bytes_per_second / self.job.speed
        self._generation.retime(starts_at - trimmed_seconds)

    def cancel(self) -> None:
        self._cancelled, self._takes_words = True, False
        self._generation.cancel()

    def collect(self, on_first_sound: Callable[[], None]) -> None:
        """Take in all the audio now, so that the engine never waits for this segment's turn."""
        self._collecting = asyncio.create_task(self._collect(on_first_sound))

    async def audio(self) -> AsyncIterator[bytes]:
        if not self._collecting:
            async for pcm in self._attempts():
                yield pcm
        elif isinstance(chunks := await self._collecting, RequestError):
            raise chunks
        else:
            for pcm in chunks:
                yield pcm

    async def _collect(self, on_first_sound: Callable[[], None]) -> list[bytes] | RequestError:
        """A failure is returned and not raised, since nobody may be left to catch it."""
        try:
            return [pcm async for pcm in self._attempts(on_first_sound)]
        except RequestError as error:
            return error

    async def _attempts(
        self, on_first_sound: Callable[[], None] | None = None
    ) -> AsyncIterator[bytes]:
        """Yield the audio. If an attempt fails before any of it has left, try once more.

        Nobody listens to a file as it is made, so all its audio is held until the attempt is over.
        """
        for may_retry in (not (self._resolved.options.raw or self.job.prompt.live), False):
            held: list[bytes] = []
            async for made in self._generation:
                if on_first_sound and len(made) == self._generation.received:
                    on_first_sound()
                if pcm := self._guard(made):
                    if self.job.paced:
                        self._bytes_passed += len(pcm)
                        yield pcm
                    else:
                        held.append(pcm)
            if not (may_retry and self._has_failed() and not self._bytes_passed):
                break
            sampling = replace(self.job.sampling, seed=retry_seed(self.job.sampling.seed))
            self._start(replace(self.job, sampling=sampling, continuation=True))
        if self.finish_reason != "guard" and self._generation.finished:
            self.finish_reason = self._generation.finished.reason
        for pcm in filter(None, [*held, self._gate.finish(self.finish_reason == "guard")]):
            self._bytes_passed += len(pcm)
            yield pcm

    def _start(self, job: Job) -> None:
        self._generation = self._engine.generate(job)
        self.job, self._starts_at, self.finish_reason = job, job.starts_at, "stop"
        self._gate = self._new_gate()

    def _has_failed(self) -> bool:
        finished = self._generation.finished
        ended_without_sound = bool(finished and finished.reason == "stop" and not self.has_sounded)
        return not self._cancelled and (self.finish_reason == "guard" or ended_without_sound)

    def _guard(self, made: bytes) -> bytes:
        """Return what may be sent of a chunk, and stop a generation that has gone wrong."""
        if self._resolved.options.raw:
            return made
        gate, trimmed_before = self._gate, self._gate.trimmed
        allowed = made[: self._allowed_end(gate.position + len(made)) - gate.position]
        pcm = gate.push(allowed)
        if gate.dead or len(allowed) < len(made):
            self._generation.cancel()
            self.guard_stops.append("silence" if gate.dead else "overrun")
            self.finish_reason, self._takes_words = "guard", False
        elif gate.trimmed > trimmed_before and self.job.paced:
            # The engine counts the trimmed audio as being in the listener's hands.
            self.retime(max(time.monotonic(), self._starts_at or 0))
        return pcm

    def _new_gate(self) -> SilenceGate:
        """The lead-in is trimmed, unless a model's own tag asks for a pause there."""
        prompter, capabilities, text = self._engine.prompter, self._capabilities, self.text
        pauses, trim = prompter.pause_seconds(text), True
        if pauses and (tags := capabilities.tags):
            first_word = _LETTER_OR_DIGIT.search(tags.sub(lambda tag: " " * len(tag[0]), text))
            trim = not prompter.pause_seconds(text[: first_word.start() if first_word else None])
        return SilenceGate(capabilities.sample_rate, capabilities.hop, pauses, trim)

    def _allowed_end(self, end: int) -> int:
        """Return `end`, or the earlier byte at which the segment has run on for too long."""
        if end <= ALLOWANCE_SECONDS * self._bytes_per_second:
            return end  # most segments are over before their tokens need counting
        if self._allowance_bytes is None:
            prompter, capabilities = self._engine.prompter, self._capabilities
            seconds = ALLOWANCE_SECONDS + SECONDS_PER_TOKEN * prompter.count_tokens(self.text)
            frames = (seconds + prompter.pause_seconds(self.text)) / capabilities.frame_seconds
            frames = max(frames, DURATION_SLACK * (self._resolved.options.duration_tokens or 0))
            self._allowance_bytes = 2 * capabilities.hop * round(frames)
        return min(end, self._allowance_bytes)
