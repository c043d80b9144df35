"""The output stage: turns an utterance's PCM into the events that every protocol translates."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, Self, TypeAlias, TypeVar

from motet.audio.encoder import Encoder, passes_through
from motet.audio.formats import AudioSpec
from motet.errors import RequestError
from motet.speech.admission import EncodingAdmission
from motet.speech.encode_queue import EncodeQueue
from motet.speech.events import Audio, Done, Event, SegmentEnd, Silence, Words
from motet.speech.memory import AudioMemory
from motet.speech.utterance import Utterance
from motet.speech.word_times import WordTimer
from motet.text.segment import Word

T = TypeVar("T")
Packaging: TypeAlias = Literal["stream", "file", "segment_streams", "segment_files"]
"""The audio is one file or one for each segment, and each is sent as it is made or when whole."""

SLICE_SECONDS = 0.64
"""Audio is encoded this much at a time, so that a more urgent listener never waits for long."""
FILE_PATIENCE_SECONDS = 2.0
"""Audio that nobody is listening to is encoded as if it were due this much later."""
PREBUFFER_TURNS = 6
"""Playback starts with enough audio for this many turns of a busy event loop."""
BUSY_TURN_SECONDS = 0.02
"""While a turn of the event loop takes longer, no work is spent on giving word times early."""

_NO_WORDS = Words([], 0.0)


class Output:
    """Encodes one utterance. Iterate it once, and free it with a `with` block or `cancel`."""

    def __init__(
        self,
        utterance: Utterance,
        spec: AudioSpec,
        packaging: Packaging,
        queue: EncodeQueue,
        admission: EncodingAdmission,
        memory: AudioMemory | None = None,
    ) -> None:
        self.utterance = utterance
        self.spec = spec
        self.admission_seconds = 0.0
        """How long it waited for the worker to have room."""
        self._clock = utterance.clock
        self._queue, self._admission, self._memory = queue, admission, memory
        self._failure: RequestError | None = None
        self._source_rate = utterance.resolved.capabilities.sample_rate
        self._is_free = passes_through(spec, self._source_rate)
        self._file_per_segment = packaging in ("segment_streams", "segment_files")
        self._sends_whole_files = packaging in ("file", "segment_files")
        self._encoder: Encoder | None = None
        self._file_offset = 0.0
        """The seconds of audio in the files before the present one."""
        self._held: list[bytes] = []
        self._file_bytes = 0
        """How large the whole file is that is being made or sent."""
        self._wants_words = utterance.resolved.options.word_timestamps
        self._timer = WordTimer(self._source_rate, spec.speed) if self._wants_words else None
        self._unsent_words = _NO_WORDS
        """A cancel can come between an alignment and its event. It must not lose those words."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    @property
    def is_listening(self) -> bool:
        return self._clock.is_playing(time.monotonic()) or self.utterance.unspoken > 0

    @property
    def held_bytes(self) -> int:
        return self._file_bytes + self.utterance.held_bytes

    @property
    def may_give_way(self) -> bool:
        """Whether it is an unfinished file, or a stream whose reader is slower than playback."""
        if self._clock.seconds_sent:
            return not self._clock.is_playing(time.monotonic()) and not self._is_sending_file
        return self._sends_whole_files

    @property
    def _is_sending_file(self) -> bool:
        return self._file_bytes > 0 and not self._held

    def cancel(self) -> None:
        self.utterance.cancel()
        self._leave()

    def fail(self, error: RequestError) -> None:
        """Free the audio now. The iteration raises the error when it goes on."""
        self._failure = error
        self._held.clear()
        self.cancel()

    def _leave(self) -> None:
        self._admission.leave(self)
        if self._memory:
            self._memory.leave(self)

    def follow_words(self) -> None:
        """Make `words_reached` work without `word_timestamps`. Call this before iterating.

        `Words` events then come only for a segment that is long or is cut short.
        """
        self._timer = self._timer or WordTimer(self._source_rate, self.spec.speed)

    def words_reached(self) -> Words:
        """After a cancel or a failure, time the remaining words that the sent audio has reached."""
        sent = self._clock.seconds_sent
        if not self._timer:
            return _NO_WORDS
        unsent, self._unsent_words = self._unsent_words, _NO_WORDS
        rest = unsent.words + self._timer.take_rest(self.utterance.present_words(), False).words
        return Words([replace(w, end=min(w.end, sent)) for w in rest if w.start < sent], sent)

    def exact_header(self) -> bytes:
        """After a stream has ended, write this over its first bytes to state its length."""
        return self._encoder.exact_header() if self._encoder else b""

    @property
    def ends_at(self) -> float:
        """An estimate of when the listener will have heard all the text that has been written."""
        return max(self._clock.runs_dry_at or 0, time.monotonic()) + self.utterance.seconds_unspoken

    def start_at(self, when: float) -> None:
        """Note that the listener plays other audio first, so this audio is due only from `when`."""
        self._clock.start_at(when, time.monotonic())
        self.utterance.follow_clock()

    async def __aiter__(self) -> AsyncIterator[Event]:
        utterance = self.utterance
        try:
            await self._enter()
            if self._memory:
                self._memory.enter(self)
            async for event in utterance:
                if isinstance(event, bytes | Silence):
                    if self._timer:
                        self._timer.add(event)
                    for pcm in self._slices(event):
                        if audio := await self._encode(pcm):
                            yield audio
                    if self._timer and (words := await self._settled_words(self._timer)):
                        yield words
                    continue
                if isinstance(event, SegmentEnd):
                    if audio := await self._end_segment():
                        yield audio
                    if self._file_per_segment:
                        self._file_bytes = 0
                    if self._timer and (words := await self._last_words(self._timer, event)):
                        yield words
                if not utterance.cancelled:
                    yield event
            if self._encoder and (audio := await self._end_file()):
                yield audio
            if self._failure:
                raise self._failure
            if not utterance.cancelled:
                yield Done(utterance.finish_reason, utterance.usage)
        finally:
            self._leave()

    async def _enter(self) -> None:
        if self.utterance.paced and not self._is_free:
            began = time.monotonic()
            await self._admission.enter(self)
            self.admission_seconds = time.monotonic() - began

    def _slices(self, audio: bytes | Silence) -> Iterator[bytes]:
        size = 2 * round(SLICE_SECONDS * self._source_rate)
        if isinstance(audio, Silence):  # lengthened by the speed, which the encoder divides by
            length = 2 * round(audio.seconds * self.spec.speed * self._source_rate)
            return (bytes(min(size, length - start)) for start in range(0, length, size))
        if self._is_free:
            return iter([audio])
        return (audio[start : start + size] for start in range(0, len(audio), size))

    async def _encode(self, pcm: bytes) -> Audio | None:
        await self._run(partial(self._encode_now, pcm), len(pcm) / 2 / self._source_rate)
        return self._release() if self._is_enough_to_send() else None

    async def _end_segment(self) -> Audio | None:
        if not self._file_per_segment:
            return None if self._sends_whole_files else self._release()
        audio = await self._end_file()
        self._encoder, self._file_offset = None, self._clock.seconds_sent
        return audio

    async def _end_file(self) -> Audio | None:
        assert self._encoder
        await self._run(self._encoder.finish, 0.0)
        if self._sends_whole_files and self._held:
            header = self._encoder.exact_header()
            self._held[0] = header + self._held[0][len(header) :]
        return self._release()

    def _encode_now(self, pcm: bytes) -> bytes:
        self._encoder = self._encoder or Encoder(self.spec, self._source_rate)
        return self._encoder.encode(pcm)

    async def _run(self, work: Callable[[], bytes], source_seconds: float) -> None:
        """Do some encoding, and hold the bytes that it gives."""
        if data := work() if self._is_free else await self._in_turn(work, source_seconds):
            self._held.append(data)
            if self._sends_whole_files and self._memory:
                self._file_bytes += len(data)
                self._memory.note_growth(len(data))

    async def _settled_words(self, timer: WordTimer) -> Words | None:
        """Give times within a segment if it is long, or if its listener is running out of them."""
        heard, dry_at, hurry = None, self._clock.runs_dry_at, False
        if self._wants_words and dry_at and self._queue.turn_seconds < BUSY_TURN_SECONDS:
            heard = self._clock.seconds_sent - max(0.0, dry_at - time.monotonic())
            hurry = timer.must_hurry(heard, self._clock.underran)
        if not timer.is_due(heard, hurry):
            return None
        return await self._align(partial(timer.take_settled, hurry=hurry))

    async def _last_words(self, timer: WordTimer, end: SegmentEnd) -> Words | None:
        complete = end.finish_reason == "stop"
        if complete and not self._wants_words:
            timer.take_rest([], complete)  # with no words, it only drops the audio
            return None
        return await self._align(partial(timer.take_rest, complete=complete))

    async def _align(self, take: Callable[[Sequence[Word]], Words]) -> Words | None:
        def work() -> None:
            self._unsent_words = take(self.utterance.present_words())

        await self._in_turn(work, 0.0)
        if self.utterance.cancelled:
            return None
        words, self._unsent_words = self._unsent_words, _NO_WORDS
        return words if words.words else None

    def _in_turn(self, work: Callable[[], T], source_seconds: float) -> Awaitable[T]:
        """Run the work once no other listener's is more urgent, and tell admission its cost."""

        def timed() -> T:
            began = time.monotonic()
            result = work()
            heard_seconds = source_seconds / self.spec.speed
            self._admission.observe(self.spec, heard_seconds, time.monotonic() - began)
            return result

        return self._queue.run(timed, self._deadline())

    def _deadline(self) -> float | None:
        if self.utterance.paced:
            return self._clock.runs_dry_at
        return time.monotonic() + FILE_PATIENCE_SECONDS

    @property
    def _seconds_held(self) -> float:
        encoded = self._file_offset + (self._encoder.seconds if self._encoder else 0.0)
        return encoded - self._clock.seconds_sent

    def _is_enough_to_send(self) -> bool:
        """Return whether the held audio will last until the next audio can be sent.

        Only here is it known how much is left once the lead-in is trimmed and the codec has kept
        some back.
        """
        if self._sends_whole_files:
            return False
        if not self.utterance.paced or self._clock.is_playing(time.monotonic()):
            return True
        prebuffer = self.utterance.prebuffer  # 0 for a generation that may stop to wait for words
        if prebuffer and not self._is_free:
            prebuffer += PREBUFFER_TURNS * self._queue.turn_seconds
        return self._seconds_held > prebuffer

    def _release(self) -> Audio | None:
        if not self._held or self.utterance.cancelled:
            return None
        now = time.monotonic()
        audio = Audio(b"".join(self._held), self._clock.seconds_sent, self._seconds_held)
        self._held.clear()
        restarts = not self._clock.is_playing(now)
        self._clock.advance(audio.seconds, now)
        # The engine assumes that playback begins with its first chunk, and never stops.
        if restarts and (audio.offset or not self._is_free):
            self.utterance.follow_clock()
        return audio
