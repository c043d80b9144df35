"""Gives the words of one segment their times, as its audio arrives."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import regex

from motet.audio.alignment import Span, align
from motet.text.segment import Word

_UNSETTLED_SECONDS = 0.5
"""While more audio is to come, words that end this close to its end may still move."""
_CONTEXT_SECONDS = 2.0
"""This much audio whose words already have times is aligned again, to anchor the words after it."""

# These scripts put no space between words, so each character is timed, with its punctuation.
_UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"
_HAS_UNSPACED = regex.compile(rf"[{_UNSPACED}]")
_PIECE = regex.compile(
    rf"\W*(?:[{_UNSPACED}][\p{{M}}ー]*[^\w\p{{Ps}}\p{{Pi}}]*|[^{_UNSPACED}]+)(?:\W+$)?"
)


@dataclass(frozen=True, slots=True)
class WordTime:
    """When a word is heard. The times are approximate."""

    word: str
    """The caller's own spelling, with its punctuation."""
    start: float
    end: float
    """Seconds from the start of the audio."""
    position: int
    """The index of the word's first character in the caller's text."""


class WordTimer:
    """Call `add` with the segment's audio, `take_settled` at any time, and `take_rest` once.

    Each word is returned once, in order. `offset` is where the segment starts in the utterance, in
    seconds before the change of `speed`.
    """

    def __init__(self, words: Sequence[Word], rate: int, offset: float, speed: float) -> None:
        self._words = [piece for word in words for piece in _pieces(word)]
        self._rate = rate
        self._speed = speed
        self._pcm = bytearray()
        self._offset = offset
        """Where `_pcm` starts. Audio and words that are no longer needed are dropped."""
        self._taken = 0
        """How many of `_words` have been returned."""
        self._taken_until = offset

    def add(self, pcm: bytes) -> None:
        self._pcm += pcm

    def take_settled(self) -> list[WordTime]:
        """Return the words whose times more audio is unlikely to change."""
        limit = len(self._pcm) / 2 / self._rate - _UNSETTLED_SECONDS
        spans = [span for span in self._align(complete=False) if span.end <= limit]
        times = self._take(spans)
        if old := [span for span in spans if span.start <= spans[-1].end - _CONTEXT_SECONDS]:
            self._drop(len(old) - 1, old[-1].start)
        return times

    def take_rest(self, complete: bool) -> list[WordTime]:
        """Return the remaining words. If the audio is not `complete`, only those it reached."""
        return self._take(self._align(complete))

    def _align(self, complete: bool) -> list[Span]:
        spoken = [word.spoken for word in self._words]
        return align(bytes(self._pcm), self._rate, spoken, complete=complete)

    def _take(self, spans: list[Span]) -> list[WordTime]:
        times = []
        for word, span in zip(self._words[self._taken :], spans[self._taken :], strict=False):
            start = max(self._offset + span.start, self._taken_until)
            end = self._taken_until = max(self._offset + span.end, start)
            times.append(WordTime(word.text, start / self._speed, end / self._speed, word.start))
        self._taken += len(times)
        return times

    def _drop(self, words: int, seconds: float) -> None:
        samples = round(seconds * self._rate)
        del self._words[:words], self._pcm[: 2 * samples]
        self._taken -= words
        self._offset += samples / self._rate


def _pieces(word: Word) -> Iterator[Word]:
    """Split a word of a script that has no spaces into its characters."""
    if word.text.isascii() or not _HAS_UNSPACED.search(word.text):
        yield word
        return
    for piece in _PIECE.finditer(word.text):
        yield Word(piece[0], word.start + piece.start(), word.start + piece.end(), piece[0])
