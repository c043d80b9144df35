"""One segment of text on its way through the engine, under guard."""

import asyncio
import random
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
from motet.text.splitter import weight

ALLOWANCE_SECONDS, SECONDS_A_TOKEN = 6.0, 1.0
"""How long a segment may last: about twice what slow, expressive speech needs."""
DURATION_SLACK = 1.5

_CHARACTERS_A_SECOND = 15  # of ordinary speech
_WORD = re.compile(r"[^\W_]")


def has_speech(text: str, tags: re.Pattern[str] | None) -> bool:
    return bool(_WORD.search(text) or (tags and tags.search(text)))


def random_seed() -> int:
    return random.getrandbits(53)  # which JavaScript can send back unharmed


class GuardedSegment:
    """Making one queues its job, which may raise `RequestError`. Read `audio`, or `cancel`.

    The guards go by the samples alone, so a seed gives the same audio however it was chunked.
    """

    def __init__(self, engine: Engine, resolved: ResolvedRequest, text: str, job: Job) -> None:
        self.text = text
        self.job = job
        self.guard_stops: list[GuardReason] = []
        self.done = False
        """All its audio has been judged, and the four below are known."""
        self.reason: FinishReason = "stop"
        self.steps = 0
        self.queue_seconds: float | None = None
        self.codes: Ids | None = None
        self._engine, self._resolved = engine, resolved
        self._byte_rate = 2 * resolved.capabilities.sample_rate
        self._starts_at = job.starts_at
        self._open = job.prompt.live
        self._cancelled = False
        self._allowance: int | None = None  # bytes
        self._tail = b""
        self._whole: asyncio.Task[list[bytes] | RequestError] | None = None
        self._generation = engine.generate(job)

    @property
    def open(self) -> bool:
        """Whether it is waiting to be fed text."""
        return self._open and not self.done and not self._generation.finished

    @property
    def sounded(self) -> bool:
        """Whether the engine has made any audio for it yet."""
        return self._generation.received > 0

    @property
    def seconds_left(self) -> float:
        """A guess at how much speech the engine has yet to make."""
        if self.done or self._generation.finished:
            return 0.0
        made = self._generation.received / self._byte_rate
        return weight(self.text) / _CHARACTERS_A_SECOND - made

    def feed(self, word: str, final: bool = False) -> None:
        self._generation.feed(self._engine.prompter.more(word, final), final)
        self.text += word
        self._open, self._allowance = not final, None

    def retime(self, starts_at: float) -> None:
        self._starts_at = starts_at
        self._generation.retime(starts_at)

    def cancel(self) -> None:
        self._cancelled, self._open = True, False
        self._generation.cancel()

    def gather(self, on_progress: Callable[[], None]) -> None:
        """Take in all the audio, unasked, so that the engine never waits for this one's turn."""
        self._whole = asyncio.create_task(self._gather(on_progress))

    async def audio(self) -> AsyncIterator[bytes]:
        if self._whole:
            chunks = await self._whole
            if isinstance(chunks, RequestError):
                raise chunks
            for pcm in chunks:
                yield pcm
        else:
            sent, held = False, b""
            async for pcm in self._attempt():
                held += pcm
                if sent or self._is_enough_to_start(held):
                    sent, pcm, held = True, held, b""
                    yield pcm
            sent, self._tail = sent or bool(held), held + self._tail
            if not sent and self._retry():
                async for pcm in self._attempt():
                    yield pcm
            self.done = True
        if self._tail:
            yield self._tail

    def _is_enough_to_start(self, audio: bytes) -> bool:
        """Only here is it known how much is left to hear once the lead-in has been trimmed."""
        if self.job.starts_at or self.job.prompt.live:
            return True
        return len(audio) / self._byte_rate / self.job.speed >= self._generation.prebuffer

    async def _gather(self, on_progress: Callable[[], None]) -> list[bytes] | RequestError:
        """A failure is returned, since nobody may be left to catch it."""
        chunks = []
        try:
            async for pcm in self._attempt():
                chunks.append(pcm)
                if len(chunks) == 1:
                    on_progress()
            if self._retry():  # nothing was sent, so even speech that ran on can be taken back
                chunks = [pcm async for pcm in self._attempt()]
        except RequestError as error:
            return error
        self.done = True
        return chunks

    async def _attempt(self) -> AsyncIterator[bytes]:
        generation = self._generation
        if self._resolved.options.raw:
            async for pcm in generation:
                yield pcm
        else:
            gate = self._gate()
            async for made in generation:
                allowed = made[: self._allowed(gate.position + len(made)) - gate.position]
                trimmed, pcm = gate.trimmed, gate.push(allowed)
                guard: GuardReason | None = None
                if gate.dead or len(allowed) < len(made):
                    guard = "silence" if gate.dead else "overrun"
                    self._stop(guard, gate)
                elif gate.trimmed > trimmed and self.job.paced:
                    # The listener is that much nearer to running dry than the engine thinks.
                    skipped = gate.trimmed / self._byte_rate / self.job.speed
                    generation.retime(max(time.monotonic(), self._starts_at or 0) - skipped)
                if pcm:
                    yield pcm
                if guard:
                    return
            self._tail = gate.finish(stopped=False)
        if finished := generation.finished:
            self.reason, self.steps, self.codes = finished.reason, finished.steps, finished.codes
            self.queue_seconds = finished.queue_seconds

    def _gate(self) -> SilenceGate:
        prompter, capabilities, text = self._engine.prompter, self._resolved.capabilities, self.text
        pauses, trim = prompter.pause_seconds(text), True
        if pauses and (tags := capabilities.tags):
            first_word = _WORD.search(tags.sub(lambda tag: " " * len(tag.group()), text))
            trim = not prompter.pause_seconds(text[: first_word.start() if first_word else None])
        return SilenceGate(capabilities.sample_rate, capabilities.hop, pauses, trim)

    def _allowed(self, end: int) -> int:
        """`end`, or the earlier byte at which the segment has run on for too long."""
        if end <= ALLOWANCE_SECONDS * self._byte_rate:
            return end  # most sentences are over before their tokens need counting
        if self._allowance is None:
            prompter, capabilities = self._engine.prompter, self._resolved.capabilities
            seconds = ALLOWANCE_SECONDS + SECONDS_A_TOKEN * prompter.count_tokens(self.text)
            frames = (seconds + prompter.pause_seconds(self.text)) / capabilities.frame_seconds
            frames = max(frames, DURATION_SLACK * (self._resolved.options.duration_tokens or 0))
            self._allowance = 2 * capabilities.hop * round(frames)
        return min(end, self._allowance)

    def _stop(self, guard: GuardReason, gate: SilenceGate) -> None:
        self._generation.cancel()
        self.guard_stops.append(guard)
        self.reason, self._open, self._tail = "guard", False, gate.finish(stopped=True)
        self.steps = min(
            self.job.max_steps, -(-gate.position // (2 * self._resolved.capabilities.hop))
        )

    def _retry(self) -> bool:
        """Start again with another seed, if the attempt failed and the request allows it."""
        failed = self.reason == "guard" or (self.reason == "stop" and not self.sounded)
        options = self._resolved.options
        fixed = options.raw or options.seed is not None or self.job.prompt.live
        if self._cancelled or fixed or not failed:
            return False
        sampling = replace(self.job.sampling, seed=random_seed())
        self.job = replace(self.job, sampling=sampling, continuation=True)
        self._generation = self._engine.generate(self.job)
        return True
