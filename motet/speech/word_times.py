"""Gives an utterance's words their times, as its audio arrives."""

from collections.abc import Sequence

from motet.audio.alignment import Span, align
from motet.speech.events import Silence, Words, WordTime
from motet.text.segment import Word

MAX_UNTIMED_SECONDS = 8.0
"""A longer segment is aligned in parts, so that one alignment takes only a few milliseconds."""
FIRST_EARLY_SECONDS = 0.75
"""A fast engine has made the whole first segment before its listener is this far into it."""
EARLY_LEAD_SECONDS = 0.2
"""Times are wanted this long before the listener reaches the words that have none."""
EARLY_STEP_SECONDS = 1.0
"""A segment is aligned again only after this much more of its audio has come."""

_HURRIED_STEP_SECONDS, _HURRIED_UNSETTLED_SECONDS = 0.15, 0.1
"""These replace `EARLY_STEP_SECONDS` and `_UNSETTLED_SECONDS` when the listener cannot wait."""
_UNSETTLED_SECONDS = 0.5
"""While more audio is to come, words that end this close to its end may still move."""
_CONTEXT_SECONDS = 2.0
"""This much audio whose words already have times is aligned again, to anchor the words after it."""
_KEPT_PAUSE_SECONDS = 0.2
"""The aligner is shown only this much of a pause that the text asked for."""


class WordTimer:
    """Add all audio as it passes. Call `take_settled` within a segment, and `take_rest` to end it.

    Both take all the words of the present segment, and return those that they have not returned
    before. Times are as the listener hears them. Inside, they are the model's, before `speed`.
    """

    def __init__(self, rate: int, speed: float) -> None:
        self._rate, self._speed = rate, speed
        self._added_until = self._tried_until = self._taken_until = 0.0
        self._begin_segment()

    def add(self, audio: bytes | Silence) -> None:
        if isinstance(audio, bytes):
            self._pcm += audio
            self._added_until += len(audio) / 2 / self._rate
            return
        length = audio.seconds * self._speed
        kept = round(min(length, _KEPT_PAUSE_SECONDS) * self._rate)
        left_out = length - kept / self._rate
        self._left_out.append((self._seconds_held + kept / 2 / self._rate, left_out))
        self.add(bytes(2 * kept))
        self._added_until += left_out

    def must_hurry(self, heard: float, underran: bool) -> bool:
        """Return whether the listener would hear words before the usual step gives their times.

        That happens when the engine is slower than playback, or is hardly faster.
        """
        in_hand = self._added_until / self._speed - heard
        is_close = in_hand < EARLY_STEP_SECONDS + _UNSETTLED_SECONDS
        may_be_slow = underran or heard >= FIRST_EARLY_SECONDS
        return is_close and may_be_slow and self._has_caught_up(heard)

    def is_due(self, heard: float | None, hurry: bool) -> bool:
        """Return whether to call `take_settled`, for a listener who has `heard` so many seconds.

        When an agent is interrupted, it counts a word that has no time yet as not heard.
        """
        fresh = self._added_until - self._tried_until
        if hurry:
            return fresh >= _HURRIED_STEP_SECONDS
        if heard is None or heard < FIRST_EARLY_SECONDS:
            return fresh >= MAX_UNTIMED_SECONDS
        return fresh >= (EARLY_STEP_SECONDS if self._has_caught_up(heard) else MAX_UNTIMED_SECONDS)

    def _has_caught_up(self, heard: float) -> bool:
        return heard + EARLY_LEAD_SECONDS >= self._taken_until / self._speed

    def take_settled(self, words: Sequence[Word], hurry: bool = False) -> Words:
        """Return the words whose times more audio is unlikely to change. The last is never one."""
        self._tried_until = self._added_until
        limit = self._seconds_held - (_HURRIED_UNSETTLED_SECONDS if hurry else _UNSETTLED_SECONDS)
        spans = self._align(words, complete=False)[: len(words) - self._first - 1]
        spans = [span for span in spans if span.end <= limit]
        times = self._take(words, spans)
        if old := [span for span in spans if span.start <= spans[-1].end - _CONTEXT_SECONDS]:
            self._drop(len(old) - 1, old[-1].start)
        return Words(times, self._taken_until / self._speed)

    def take_rest(self, words: Sequence[Word], complete: bool) -> Words:
        """End the segment. If its audio is not `complete`, return only the words it reached."""
        times = self._take(words, self._align(words, complete))
        self._begin_segment()
        return Words(times, self._added_until / self._speed)

    def _begin_segment(self) -> None:
        self._pcm = bytearray()
        self._left_out: list[tuple[float, float]] = []
        """The place in `_pcm` and the length of each piece of silence that it lacks."""
        self._offset = self._tried_until = self._taken_until = self._added_until
        """Where `_pcm` starts in the utterance."""
        self._first = 0
        """The first of the segment's words that `_pcm` still holds."""
        self._next = 0
        """The first of them that has not been returned."""

    @property
    def _seconds_held(self) -> float:
        return len(self._pcm) / 2 / self._rate

    def _align(self, words: Sequence[Word], complete: bool) -> list[Span]:
        spoken = [word.spoken for word in words[self._first :]]
        return align(bytes(self._pcm), self._rate, spoken, complete=complete)

    def _take(self, words: Sequence[Word], spans: list[Span]) -> list[WordTime]:
        times = []
        for index, span in enumerate(spans[self._next - self._first :], self._next):
            word = words[index]
            start = max(self._in_utterance(span.start), self._taken_until)
            end = self._taken_until = max(self._in_utterance(span.end), start)
            ends_run = index + 1 == len(words) or words[index + 1].start > word.end
            heard = start / self._speed, end / self._speed
            times.append(WordTime(word.untagged, *heard, word.start, word.text, ends_run))
        self._next += len(times)
        return times

    def _in_utterance(self, seconds: float) -> float:
        left_out = sum(length for place, length in self._left_out if place < seconds)
        return self._offset + seconds + left_out

    def _drop(self, words: int, seconds: float) -> None:
        """Forget the first words and their audio."""
        self._first += words
        self._offset = self._in_utterance(seconds)
        self._left_out = [(at - seconds, length) for at, length in self._left_out if at >= seconds]
        del self._pcm[: 2 * round(seconds * self._rate)]
