"""Decides when each segment of a request goes to the engine, and keeps their audio in order."""

import asyncio
import random
import time
from collections import Counter, deque
from collections.abc import AsyncIterator, Iterator

from motet.engine.client import Engine
from motet.engine.messages import Job
from motet.errors import RequestError, invalid
from motet.models.prompt import Sampling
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
from motet.speech.guards import CHARACTERS_PER_SECOND, GuardedSegment, worst
from motet.speech.pauses import audio_with_pauses
from motet.speech.request import MAX_INPUT
from motet.speech.resolved import ResolvedRequest, check_fit
from motet.speech.seeds import random_seed, segment_seed
from motet.text.segment import Segment, Word
from motet.text.segmenter import Flush, Segmenter, has_speech
from motet.text.splitter import Granularity

LOOKAHEAD_SECONDS = 5.0
"""The next segment starts when about this much of the present one is left to make."""
STARVED_SECONDS = 10.0
"""A generation that is fed word by word is finished after it has waited this long for one."""
NOTHING_SECONDS = 0.1
"""The silence that answers a whole text with nothing to say."""

# A text with nothing to say, such as ten thousand full stops, must not block the event loop.
_SEGMENTS_PER_TURN, _CHARACTERS_PER_TURN, _READS_PER_SEGMENT = 100, 2_000, 8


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
        self.characters = len(whole or "")
        self.finish_reason: FinishReason = "stop"
        """The worst of its segments' reasons."""
        self.guard_stops: list[GuardReason] = []
        self.lost_text: list[str] = []
        """The sentences of which the model left words out."""
        self.text_at: float | None = None
        """When the text of the first segment was complete."""
        self.queue_seconds: float | None = None
        """How long the first segment waited for a slot."""
        self._engine, self._whole, self._at_once = engine, whole, at_once
        self._id = random.getrandbits(63)
        self._writer = Segmenter(resolved.text_rules, granularity) if whole is None else None
        """It takes the caller's text, and is None once no more can come."""

        # A segment passes through these three in order.
        self._segmenter = self._writer or resolved.read(whole or "", granularity)
        self._next: Segment | Flush | None = None
        self._running: deque[GuardedSegment] = deque()

        self._to_play: deque[GuardedSegment | Silence | Flushed | RequestError] = deque()
        self._flushes: deque[Flushed | None] = deque([] if whole is None else [None])
        """The event for each flush that the segmenter still holds, if it has one."""
        self._changed = asyncio.Event()
        self._submitting = self._engine_expects_more = False
        self._submitted = self._played = 0
        self._submitted_in_turn: Counter[int] = Counter()
        self._pause_owed = 0.0
        self._playing: GuardedSegment | None = None
        self._retired_usage = Usage(0, 0)
        self._starving: asyncio.TimerHandle | None = None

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
    def held_bytes(self) -> int:
        """How much of the model's audio is in memory and has not been read."""
        return sum(each.held_bytes for each in self._running)

    @property
    def usage(self) -> Usage:
        return sum((each.usage for each in self._running), self._retired_usage)

    @property
    def prebuffer(self) -> float:
        """The seconds of audio that a listener needs before playback starts."""
        return self._running[0].prebuffer if self._running else 0.0

    # The caller's side: text comes in.

    def would_add(self, text: str) -> int:
        """Return how many characters `write` would add to `unspoken`."""
        return self._writer.would_add(text) if self._writer else 0

    def write(self, text: str) -> None:
        if self._writer is None or not text:
            return
        if self.unspoken + self.would_add(text) > MAX_INPUT:
            message = (
                f"At most {MAX_INPUT:,} characters can wait to be spoken. Send the rest later."
            )
            raise RequestError("input_too_long", message, "text")
        self.characters += len(text)
        self._writer.write(text)
        self.clock.excuse_gap(time.monotonic())
        self._advance()
        self._put_off_starving()

    def flush(self) -> None:
        """Speak all that has been written. A `Flushed` event follows its audio."""
        self._flush(Flushed())

    def end(self) -> None:
        self._flush(None, is_last=True)

    def cancel(self) -> None:
        self.cancelled = True
        self._close()

    def _flush(self, event: Flushed | None, is_last: bool = False) -> None:
        if self._writer is None:
            return
        self._flushes.append(event)
        self._writer.flush(is_last)
        if is_last:
            self._writer = None
        self.clock.excuse_gap(time.monotonic())
        self._advance()

    def _put_off_starving(self) -> None:
        if self.granularity == "token" and self._writer:
            if self._starving:
                self._starving.cancel()
            self._starving = asyncio.get_running_loop().call_later(STARVED_SECONDS, self._starve)

    def _starve(self) -> None:
        if any(each.takes_words for each in self._running):
            self._flush(None)

    def _close(self) -> None:
        self._writer, self._submitting = None, False
        self._retired_usage = self.usage
        for each in self._running:
            if each.seconds_passed:  # The listener has heard this speaker.
                each.resolved.offer_anchor(each.text, each.codes)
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

    def _advance(self) -> None:
        """Give the engine the text that it may have now. If that sets `_changed`, call again."""
        read_until = self._segmenter.waiting - _CHARACTERS_PER_TURN
        try:
            for _ in range(_SEGMENTS_PER_TURN):
                if not (self._submitting and self._place_next()):
                    break
                self._changed.set()
                if self._segmenter.waiting < read_until:
                    break
        except RequestError as error:
            self._submitting = False
            self._to_play.append(error)  # the listener gets the earlier audio first
            self._changed.set()

    def _place_next(self) -> bool:
        """Move the next segment or flush on, and return whether that was possible."""
        item = self._next = self._next or self._segmenter.take(_READS_PER_SEGMENT)
        last = self._running[-1] if self._running else None
        raw = self.resolved.options.raw
        if item is None:
            if self._segmenter.has_unread:
                self._changed.set()
            return False
        if last and last.takes_words:
            if isinstance(item, Flush) or not last.has_room_for(item.text):
                last.end_feeding()
                return True
            last.feed(item)
        elif isinstance(item, Flush):
            if event := self._flushes.popleft():
                self._to_play.append(event)
        elif has_speech(item.text, self.resolved.capabilities.tags) or (raw and item.text):
            if last and not self._may_follow(last, self.resolved.for_segment(item)):
                return False
            self._submit(item)
        elif pause := item.pause_after + sum(item.pauses_within):
            self._to_play.append(Silence(pause))
        self._next = None
        return True

    def _may_follow(self, last: GuardedSegment, resolved: ResolvedRequest) -> bool:
        """Return whether the next segment may start before all of `last` has been read."""
        if resolved.needs_anchor or resolved.options.max_new_tokens:
            return False  # its job may depend on how the running segments turn out
        if not self._running[0].has_sounded:
            return False  # the request may yet be refused
        if self._at_once:
            return len(self._running) < self._at_once
        return len(self._running) == 1 and last.seconds_to_make < LOOKAHEAD_SECONDS

    def _submit(self, segment: Segment) -> None:
        resolved, now = self.resolved.for_segment(segment), time.monotonic()
        checkpoint = resolved.checkpoint
        context = self._engine.context(checkpoint)
        max_steps = min(
            context, resolved.max_steps(segment.text, self._retired_usage.output_tokens)
        )
        if max_steps < 1:
            self.finish_reason = worst(self.finish_reason, "length")
            return
        script = resolved.script_for(segment.text, self.granularity)
        prompt = checkpoint.prompter.prompt(script)
        check_fit(prompt, script, resolved.capabilities, context)
        # Each turn of a dialogue gets the seeds that it would have as a request of its own.
        seed = segment_seed(self.seed, self._submitted_in_turn[segment.turn])
        job = Job(
            prompt,
            Sampling(*resolved.sampling, seed),
            max_steps,
            paced=self.paced,
            speed=resolved.options.speed,
            starts_at=self.clock.runs_dry_at if self.paced and self.clock.is_playing(now) else None,
            continuation=self._submitted > 0,
            utterance=self._id,
            last=self._writer is None and not self._segmenter.waiting,
            checkpoint=checkpoint.index,
            other_checkpoints=self.resolved.checkpoints_beside(checkpoint),
        )
        running = GuardedSegment(self._engine, resolved, segment, script, job)
        if not self.paced:
            running.collect(on_first_sound=self._advance)
        self._submitted += 1
        self._submitted_in_turn[segment.turn] += 1
        self._engine_expects_more = not job.last
        self.text_at = self.text_at or now
        self._running.append(running)
        self._to_play.append(running)

    # The listener's side: audio goes out.

    def present_words(self) -> list[Word]:
        """Return the words so far of the segment that has had its start event but not its end."""
        return self._playing.segment.words() if self._playing else []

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
            if self._writer is None and not self._flushes:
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
        async for pcm in audio_with_pauses(running):
            if not started:
                if running.resolved.text_rules.speaker_tags and not self.resolved.options.raw:
                    running.resolved.note_speakers(running.script)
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
            if running.pause_after:
                yield Silence(running.pause_after)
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
        self._retired_usage += running.usage
        self.guard_stops += running.guard_stops
        self.lost_text += running.lost_text
        self.finish_reason = worst(self.finish_reason, running.finish_reason)
        if self.queue_seconds is None:
            self.queue_seconds = running.queue_seconds
        running.resolved.offer_anchor(running.text, running.codes)

    def _no_audio(self, running: GuardedSegment) -> RequestError:
        enough = self.resolved.capabilities.extra_steps + 1
        if running.finish_reason == "length" and running.job.max_steps < enough:
            return invalid("max_new_tokens", f"this model may need {enough} for its first sound")
        return RequestError(
            "generation_failed", "The model gave no audio. Try again with another seed or text."
        )
