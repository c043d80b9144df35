"""One request's speech. It decides when each segment goes to the engine, and keeps their order."""

import asyncio
import random
import time
from collections import deque
from collections.abc import AsyncIterator, Iterator
from dataclasses import replace

from motet.engine.client import Engine
from motet.engine.messages import Job
from motet.errors import RequestError, check_text, invalid
from motet.models.prompt import EncodedClip, Sampling
from motet.speech.clock import PlaybackClock
from motet.speech.events import (
    FinishReason,
    Flushed,
    GuardReason,
    SegmentEnd,
    SegmentStart,
    Silence,
    Usage,
    UtteranceEvent,
)
from motet.speech.guards import CHARACTERS_PER_SECOND, GuardedSegment
from motet.speech.request import MAX_INPUT
from motet.speech.resolved import ResolvedRequest, check_fit
from motet.speech.seeds import random_seed, segment_seed
from motet.text.abbreviations import ends_in_abbreviation
from motet.text.segment import Segment, Word
from motet.text.segmenter import Flush, Segmenter, has_speech
from motet.text.splitter import Granularity, weight

LOOKAHEAD_SECONDS = 5.0
"""The next segment starts when about this much of the present one is left to make."""
STARVED_SECONDS = 10.0
"""A generation that is fed word by word is finished after it has waited this long for one."""
NOTHING_SECONDS = 0.1
"""The silence that answers a whole text with nothing to say."""

_SEGMENTS_PER_TURN = 100  # so that ten thousand lone full stops do not block the event loop
_SEVERITY = ("stop", "length", "guard")


class Utterance:
    """Iterate it once. Nothing reaches the engine before that, and nothing is left after `cancel`.

    `whole` is all the text. Without it, `write`, `flush` and `end` bring the text. With `at_once`,
    nobody listens as the speech is made, and that many segments run together.
    """

    def __init__(
        self,
        engine: Engine,
        resolved: ResolvedRequest,
        granularity: Granularity,
        whole: str | None = None,
        at_once: int | None = None,
    ) -> None:
        self.resolved = resolved
        self.granularity: Granularity = granularity
        self.paced = at_once is None
        self.seed = random_seed() if resolved.options.seed is None else resolved.options.seed
        self.clock = PlaybackClock()
        self.cancelled = False
        self.characters = 0
        self.finish_reason: FinishReason = "stop"
        """The worst of its segments' reasons."""
        self.guard_stops: list[GuardReason] = []
        self.text_at: float | None = None
        """When the text of the first segment was complete."""
        self.queue_seconds: float | None = None
        """How long the first segment waited for a slot."""
        self._engine, self._whole, self._at_once = engine, whole, at_once
        self._script = resolved.script
        self._id = random.getrandbits(63)

        # A segment passes through these three in order.
        self._segmenter = Segmenter(resolved.text_rules, granularity)
        self._next: Segment | Flush | None = None
        self._running: deque[GuardedSegment] = deque()

        self._to_play: deque[GuardedSegment | Silence | Flushed | RequestError] = deque()
        self._flushes: deque[Flushed | None] = deque()
        """The event for each flush that the segmenter still holds, if it has one."""
        self._changed = asyncio.Event()
        self._submitting = self._ended = self._engine_expects_more = False
        self._submitted = self._played = 0
        self._pause_owed = 0.0
        self._playing: GuardedSegment | None = None
        self._retired_usage = Usage(0, 0)
        self._starving: asyncio.TimerHandle | None = None
        if whole is not None:
            self._add(whole, "input")
            self.end()

    @property
    def unspoken(self) -> int:
        """The number of characters whose audio has not all been read."""
        return self._waiting_characters + sum(len(each.text) for each in self._running)

    @property
    def seconds_unspoken(self) -> float:
        """An estimate of how long that text will take to hear."""
        seconds = self._waiting_characters / CHARACTERS_PER_SECOND
        seconds += sum(each.seconds_to_pass for each in self._running)
        return seconds / self.resolved.options.speed

    @property
    def usage(self) -> Usage:
        return Usage(
            self._retired_usage.input_tokens + sum(len(s.job.prompt.rows) for s in self._running),
            self._retired_usage.output_tokens + sum(each.steps for each in self._running),
        )

    @property
    def prebuffer(self) -> float:
        """The seconds of audio that a listener needs before playback starts."""
        return self._running[0].prebuffer if self._running else 0.0

    # The caller's side: text comes in.

    def write(self, text: str) -> None:
        if self._ended or not text:
            return
        if self.unspoken + len(text) > MAX_INPUT:
            message = f"More than {MAX_INPUT:,} characters would be waiting to be spoken."
            raise RequestError("input_too_long", message, "text")
        self._add(text, "text")
        self._put_off_starving()

    def flush(self) -> None:
        """Speak all that has been written. A `Flushed` event follows its audio."""
        if not self._ended:
            self._flush(Flushed())

    def end(self) -> None:
        if not self._ended:
            self._ended = True
            self._flush(None)

    def cancel(self) -> None:
        self.cancelled = True
        self._close()

    def _add(self, text: str, field: str) -> None:
        check_text(text, field)
        self.characters += len(text)
        self._segmenter.write(text)
        self.clock.excuse_gap(time.monotonic())
        self._advance()

    def _flush(self, event: Flushed | None) -> None:
        self._flushes.append(event)
        self._segmenter.flush()
        self.clock.excuse_gap(time.monotonic())
        self._advance()

    def _put_off_starving(self) -> None:
        if self.granularity == "token" and not self._ended:
            if self._starving:
                self._starving.cancel()
            self._starving = asyncio.get_running_loop().call_later(STARVED_SECONDS, self._starve)

    def _starve(self) -> None:
        if not self._ended and any(each.takes_words for each in self._running):
            self._flush(None)

    def _close(self) -> None:
        self._ended, self._submitting = True, False
        self._retired_usage = self.usage
        for each in self._running:
            each.cancel()
        for queue in (self._running, self._to_play, self._flushes):
            queue.clear()
        if self._engine_expects_more:
            self._engine_expects_more = False
            self._engine.release(self._id)
        if self._starving:
            self._starving.cancel()
        self._changed.set()

    # The engine's side: segments become jobs.

    @property
    def _waiting_characters(self) -> int:
        taken = len(self._next.text) if isinstance(self._next, Segment) else 0
        return 0 if self.cancelled else self._segmenter.waiting + taken

    @property
    def _needs_anchor(self) -> bool:
        """Whether the model invents the speaker, so that later segments must clone the first."""
        return self.resolved.anchor_frames > 0 and self._script.clip is None

    def _advance(self) -> None:
        """Give the engine the text that it may have now. If that sets `_changed`, call again."""
        try:
            for _ in range(_SEGMENTS_PER_TURN):
                if not (self._submitting and self._place_next()):
                    break
                self._changed.set()
        except RequestError as error:
            self._submitting = False
            self._to_play.append(error)  # the listener gets the earlier audio first
            self._changed.set()

    def _place_next(self) -> bool:
        """Move the next segment or flush on, and return whether that was possible."""
        item = self._next = self._next or self._segmenter.take()
        last = self._running[-1] if self._running else None
        raw = self.resolved.options.raw
        if item is None:
            return False
        if last and last.takes_words:
            if isinstance(item, Flush) or self._is_full(last, item.text):
                last.feed(None)
                return True
            last.feed(item)
        elif isinstance(item, Flush):
            if event := self._flushes.popleft():
                self._to_play.append(event)
        elif has_speech(item.text, self.resolved.capabilities.tags) or (raw and item.text):
            if last and not self._may_follow(last):
                return False
            self._submit(item)
        elif item.pause_after:
            self._to_play.append(Silence(item.pause_after))
        self._next = None
        return True

    def _is_full(self, running: GuardedSegment, word: str) -> bool:
        """Whether a generation that is fed word by word should end here. A full stop is best."""
        size, text = self.resolved.text_rules.size or 0, running.text
        at_stop = text[-1] in ".!?。！？" and not ends_in_abbreviation(text, len(text))
        return weight(text + word) > size or (at_stop and weight(text) > 0.75 * size)

    def _may_follow(self, last: GuardedSegment) -> bool:
        """Whether the next segment may start before all of `last` has been read."""
        if self._needs_anchor or self.resolved.options.max_new_tokens:
            return False  # its job depends on how `last` turns out
        if not self._running[0].has_sounded:
            return False  # the request may yet be refused
        if self._at_once:
            return len(self._running) < self._at_once
        return len(self._running) == 1 and last.seconds_to_make < LOOKAHEAD_SECONDS

    def _submit(self, segment: Segment) -> None:
        resolved, context, now = self.resolved, self._engine.info.context, time.monotonic()
        max_steps = min(
            context, resolved.max_steps(segment.text, self._retired_usage.output_tokens)
        )
        if max_steps < 1:
            self._note_reason("length")
            return
        script = self._script
        if self.granularity == "token":
            segment = replace(segment, text=segment.text.lstrip())
            script = replace(script, live=True, non_streaming_mode=False)
        script = replace(script, text=segment.text)
        prompt = self._engine.prompter.prompt(script)
        check_fit(prompt, script, resolved.capabilities, context)
        job = Job(
            prompt,
            Sampling(*resolved.sampling, segment_seed(self.seed, self._submitted)),
            max_steps,
            paced=self.paced,
            speed=resolved.options.speed,
            starts_at=self.clock.runs_dry_at if self.paced and self.clock.is_playing(now) else None,
            continuation=self._submitted > 0,
            utterance=self._id,
            last=self._ended and not self._segmenter.waiting,
        )
        running = GuardedSegment(self._engine, resolved, segment, job)
        if not self.paced:
            running.collect(on_first_sound=self._advance)
        self._submitted += 1
        self._engine_expects_more = not job.last
        self.text_at = self.text_at or now
        self._running.append(running)
        self._to_play.append(running)

    # The listener's side: audio goes out.

    def present_words(self) -> list[Word]:
        """Return the words so far of the segment that has had its start event but not its end."""
        return self._playing.with_fed_words().words() if self._playing else []

    def follow_clock(self) -> None:
        """Tell the engine the deadline of the segment that is being heard, as the clock has it."""
        if self.paced and self._running:
            head = self._running[0]
            passed = head.seconds_passed / self.resolved.options.speed
            head.retime((self.clock.runs_dry_at or time.monotonic()) + self._pause_owed - passed)

    async def __aiter__(self) -> AsyncIterator[UtteranceEvent]:
        self._submitting = not self.cancelled
        try:
            async for event in self._events():
                if self.cancelled:
                    return
                yield event
        finally:
            self._close()

    async def _events(self) -> AsyncIterator[UtteranceEvent]:
        while item := await self._next_to_play():
            if isinstance(item, Silence):
                # It waits for the next sound, so that a refusal still comes before any audio.
                self._pause_owed += item.seconds
            elif isinstance(item, Flushed):
                for event in (*self._lone_pause(), item):
                    yield event
            else:
                async for event in self._play(item):
                    yield event
        if self._whole is not None and not (self._submitted or self._pause_owed):
            self._pause_owed = NOTHING_SECONDS
        for event in self._lone_pause():
            yield event

    async def _next_to_play(self) -> GuardedSegment | Silence | Flushed | None:
        while True:
            self._changed.clear()
            self._advance()
            if self._to_play:
                break
            if self._ended and not self._flushes:
                return None
            await (asyncio.sleep(0) if self._changed.is_set() else self._changed.wait())
        item = self._to_play.popleft()
        if isinstance(item, RequestError):
            raise item
        return item

    async def _play(self, running: GuardedSegment) -> AsyncIterator[UtteranceEvent]:
        if running.job.starts_at:  # more audio has been sent since it was submitted
            self.follow_clock()
        started = False
        async for pcm in running.audio():
            if not started:
                started, self._playing = True, running
                yield SegmentStart(self._played, running.segment)
                if self._pause_owed:
                    pause, self._pause_owed = Silence(self._pause_owed), 0.0
                    yield pause
            yield pcm
            self._put_off_starving()
            self._advance()
        if self.cancelled:
            return
        self._retire(running)
        if started:
            if running.segment.pause_after:
                yield Silence(running.segment.pause_after)
            yield SegmentEnd(self._played, running.finish_reason)
            self._playing = None
            self._played += 1
        elif not self._played or running.finish_reason != "length":
            raise self._no_audio(running)

    def _lone_pause(self) -> Iterator[UtteranceEvent]:
        """Play a pause that no speech follows as a segment of its own."""
        if self._pause_owed:
            pause, self._pause_owed = Silence(self._pause_owed), 0.0
            self.text_at = self.text_at or time.monotonic()
            yield SegmentStart(self._played, Segment("", "", self.characters, self.characters))
            yield pause
            yield SegmentEnd(self._played, "stop")
            self._played += 1

    def _retire(self, running: GuardedSegment) -> None:
        self._running.popleft()
        self._retired_usage = Usage(
            self._retired_usage.input_tokens + len(running.job.prompt.rows),
            self._retired_usage.output_tokens + running.steps,
        )
        self.guard_stops += running.guard_stops
        self._note_reason(running.finish_reason)
        if self.queue_seconds is None:
            self.queue_seconds = running.queue_seconds
        if self._needs_anchor and running.codes is not None and len(running.codes):
            anchor = EncodedClip(running.codes[: self.resolved.anchor_frames])
            self._script = replace(self._script, clip=anchor)

    def _note_reason(self, reason: FinishReason) -> None:
        self.finish_reason = max(self.finish_reason, reason, key=_SEVERITY.index)

    def _no_audio(self, running: GuardedSegment) -> RequestError:
        enough = self.resolved.capabilities.extra_steps + 1
        if running.finish_reason == "length" and running.job.max_steps < enough:
            return invalid("max_new_tokens", f"this model may need {enough} for its first sound")
        return RequestError("generation_failed", "The model gave no audio.")
