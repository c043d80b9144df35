"""Runs one segment through the engine, and recovers when its generation goes wrong."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import replace

from motet.engine.client import Engine
from motet.engine.messages import Job
from motet.errors import RequestError
from motet.models.prompt import Ids, Script
from motet.speech import early_stop
from motet.speech.attempt import Attempt
from motet.speech.events import FinishReason, GuardReason, Usage
from motet.speech.resolved import ResolvedRequest
from motet.speech.seeds import retry_seed
from motet.text.abbreviations import ends_in_abbreviation
from motet.text.segment import Segment, join
from motet.text.splitter import weight

CHARACTERS_PER_SECOND = 15
"""The pace of ordinary speech."""

_SEVERITY = ("stop", "length", "guard")


def worst(first: FinishReason, second: FinishReason) -> FinishReason:
    return max(first, second, key=_SEVERITY.index)


class GuardedSegment:
    """The constructor submits the job, and may raise `RequestError`. Read `audio`, or `cancel`.

    If the first attempt fails, more attempts follow. Their audio is all part of this segment.
    """

    def __init__(
        self, engine: Engine, resolved: ResolvedRequest, segment: Segment, script: Script, job: Job
    ) -> None:
        self.resolved = resolved
        self.job = job
        """The job of the first attempt."""
        self.text = script.text
        """The segment's text, and any words that have been fed since."""
        self.has_pauses = bool(segment.pauses_within)
        self.guard_stops: list[GuardReason] = []
        self.lost_text: list[str] = []
        """The sentences of which words were left out."""
        self.finish_reason: FinishReason = "stop"
        self.script = script
        self._engine = engine
        self._parts = [segment]
        self._bytes_per_second = 2 * resolved.capabilities.sample_rate
        self._takes_words = job.prompt.live
        self._cancelled = False
        self._collecting: asyncio.Task[list[bytes] | RequestError] | None = None
        self._bytes_passed = 0
        self._bytes_before = 0
        """How much of `_bytes_passed` came from earlier attempts."""
        self._earlier_usage = Usage(0, 0)
        self._to_attempt: deque[str] = deque()
        self._attempt = self._first = Attempt(engine, resolved, script.text, job)
        if self._takes_words and segment.pause_after:
            self.end_feeding()

    @property
    def segment(self) -> Segment:
        """The segment, with any words that have been fed since."""
        return join(self._parts) if self.job.prompt.live else self._parts[0]

    @property
    def pause_after(self) -> float:
        return self._parts[-1].pause_after

    @property
    def takes_words(self) -> bool:
        """Whether the generation is waiting to be fed more text."""
        return self._takes_words and not self._first.is_over

    @property
    def is_complete(self) -> bool:
        """Whether the audio that has been read holds all of the text."""
        return not self._cancelled and self.finish_reason == "stop"

    @property
    def has_sounded(self) -> bool:
        """Whether the engine has admitted it, and has made some audio."""
        return self._first.generation.received > 0 or self._attempt.generation.received > 0

    @property
    def prebuffer(self) -> float:
        """The seconds of audio that a listener needs before playback starts."""
        return 0.0 if self.job.prompt.live else self._attempt.generation.prebuffer

    @property
    def seconds_passed(self) -> float:
        """How much audio has passed the guards."""
        return self._bytes_passed / self._bytes_per_second

    @property
    def seconds_to_make(self) -> float:
        """An estimate of how much speech the engine has yet to make."""
        attempt = self._attempt
        seconds = sum(map(weight, self._to_attempt)) / CHARACTERS_PER_SECOND
        if attempt.is_over:
            return seconds
        made = attempt.generation.received / self._bytes_per_second
        return seconds + max(0.0, weight(attempt.text) / CHARACTERS_PER_SECOND - made)

    @property
    def seconds_to_pass(self) -> float:
        """An estimate of how much audio is still to come from `audio`."""
        made = self._bytes_before + self._attempt.generation.received - self._attempt.gate.trimmed
        return max(0, made - self._bytes_passed) / self._bytes_per_second + self.seconds_to_make

    @property
    def held_bytes(self) -> int:
        """How much of its audio is in memory."""
        made = self._bytes_before + self._attempt.generation.received
        return made if self._collecting or self.has_pauses else made - self._bytes_passed

    @property
    def usage(self) -> Usage:
        """The tokens that it has used so far. An attempt that was thrown away does not count."""
        attempt = self._attempt
        return self._earlier_usage + Usage(len(attempt.job.prompt.rows), attempt.steps)

    @property
    def queue_seconds(self) -> float | None:
        finished = self._first.generation.finished
        return finished.queue_seconds if finished else None

    @property
    def codes(self) -> Ids | None:
        """The frames of the last attempt, if it ended by itself."""
        finished = self._attempt.generation.finished
        return finished.codes if finished and not self._attempt.stopped_by else None

    def has_room_for(self, word: str) -> bool:
        """Return whether to feed this word too. A nearly full segment ends with its sentence."""
        size, text = self.resolved.text_rules.size or 0, self.text
        at_stop = text[-1] in ".!?。！？" and not ends_in_abbreviation(text, len(text))
        return weight(text + word) <= size and not (at_stop and weight(text) > 0.75 * size)

    def feed(self, word: Segment) -> None:
        """Add a word to the running generation. A pause after the word ends the generation."""
        self._parts.append(word)
        self.text += word.text
        self.has_pauses |= bool(word.pauses_within)
        if word.text:
            self._first.feed(word.text, final=False)
        if word.pause_after:
            self.end_feeding()

    def end_feeding(self) -> None:
        self._takes_words = False
        self._first.feed("", final=True)

    def retime(self, starts_at: float) -> None:
        """Tell the engine when the segment's first sample is played."""
        earlier_seconds = self._bytes_before / self._bytes_per_second / self.job.speed
        self._attempt.retime(starts_at + earlier_seconds)

    def cancel(self) -> None:
        self._cancelled, self._takes_words = True, False
        self._attempt.generation.cancel()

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
        """Return all the audio or the error. A raised error might have nobody to catch it."""
        try:
            return [pcm async for pcm in self._attempts(on_first_sound)]
        except RequestError as error:
            return error

    async def _attempts(
        self, on_first_sound: Callable[[], None] | None = None
    ) -> AsyncIterator[bytes]:
        """Yield the audio. Nobody listens to a file as it is made, so its attempts are held."""
        while True:
            attempt, held = self._attempt, list[bytes]()
            async for made in attempt.generation:
                if on_first_sound and len(made) == attempt.generation.received:
                    on_first_sound()
                if pcm := attempt.guard(made):
                    if self.job.paced and not self.has_pauses and not held:
                        self._bytes_passed += len(pcm)
                        yield pcm
                    else:
                        held.append(pcm)
            is_kept = self._cancelled or self._judge(attempt)
            if is_kept:
                self.finish_reason = worst(self.finish_reason, attempt.finish_reason)
                for pcm in filter(None, [*held, attempt.finish()]):
                    self._bytes_passed += len(pcm)
                    yield pcm
            if self._cancelled or not self._to_attempt or not self._start_next(is_kept):
                return

    def _judge(self, attempt: Attempt) -> bool:
        """Decide what follows an attempt that is over, and return whether its audio is kept.

        Only the first attempt is made up for, so that a text which always fails ends soon.
        """
        options, rules = self.resolved.options, self.resolved.text_rules
        ended = attempt.finish_reason == "stop" and not options.raw
        ended_early = (
            (ended or attempt.stopped_by == "silence")
            and not options.duration_tokens
            and early_stop.is_too_short(attempt.speech_seconds, attempt.text, rules)
        )
        if attempt.stopped_by or ended_early:
            self.guard_stops.append(attempt.stopped_by or "early_stop")
        if attempt is not self._first:
            if ended_early:
                self.lost_text.append(attempt.text)
                self.finish_reason = "guard"
            return True
        if ended_early and (ended or self._bytes_passed or self.job.prompt.live):
            return self._make_up_for_early_stop(attempt)
        failed = attempt.stopped_by or (ended and not attempt.generation.received)
        if failed and not self._bytes_passed and not self.job.prompt.live:
            self._to_attempt.append(attempt.text)
            return False
        return True

    def _make_up_for_early_stop(self, attempt: Attempt) -> bool:
        """Say again, one by one, the sentences that the listener has not heard to their end."""
        rules = self.resolved.text_rules
        seconds = attempt.speech_seconds if self._bytes_passed else 0.0
        sentences = early_stop.sentences(attempt.text, rules)
        reached = early_stop.count_reached(seconds, sentences, rules)
        if early_stop.is_too_short(seconds, " ".join(sentences[:reached]), rules):
            reached -= 1  # it is better to repeat the start of a sentence than to lose its end
        rest = sentences[reached:]
        # Where each generation is a new speaker, one more speaker is better than several.
        has_voice = self.script.clip or self.script.voice
        self._to_attempt += rest if has_voice or not rest else [" ".join(rest)]
        return self._bytes_passed > 0

    def _start_next(self, last_is_kept: bool) -> bool:
        """Start the next attempt, unless the request's steps are used up."""
        last, usage = self._attempt.job, self.usage if last_is_kept else self._earlier_usage
        if usage.output_tokens >= self.job.max_steps:
            self.finish_reason = worst(self.finish_reason, "length")
            return False
        script = replace(self.script, text=self._to_attempt.popleft(), live=False)
        job = replace(
            last,
            prompt=self.resolved.checkpoint.prompter.prompt(script),
            sampling=replace(last.sampling, seed=retry_seed(last.sampling.seed)),
            max_steps=self.job.max_steps - usage.output_tokens,
            starts_at=time.monotonic() if last.paced and self._bytes_passed else last.starts_at,
            continuation=True,
        )
        self._earlier_usage, self._bytes_before = usage, self._bytes_passed
        self._attempt = Attempt(self._engine, self.resolved, script.text, job)
        return True
