"""Defines a segment: what one generation says, and where that stands in the caller's text."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from motet.text.spoken import tidy_spaces
from motet.text.words import Trace, Word

__all__ = ["Segment", "Word", "join"]


@dataclass(frozen=True, slots=True)
class Segment:
    text: str
    """What the model is given. If it is empty, there is nothing to say."""
    written: str
    """The caller's own text from `start` to `end`."""
    start: int
    end: int
    """The segment's span in the caller's text, counted from the start of the utterance."""
    pause_after: float = 0.0
    """The seconds of silence that follow it."""
    pauses_within: tuple[float, ...] = ()
    """The lengths of the pauses between its words, where a pause must not end a generation."""
    trace: Trace | None = field(default=None, compare=False, repr=False)
    """How `written` became `text`. Without it, they are the same."""
    carried_tags: str = ""
    """The model's tags from earlier segments, with which `text` begins."""
    turn: int = 0
    """In a dialogue, the turn that it belongs to."""
    parts: tuple["Segment", ...] = ()
    """Its piece of each turn, if it has several. Its own span and turn are those of the first."""

    @property
    def own_text(self) -> str:
        return self.text.removeprefix(self.carried_tags)

    def words(self) -> list[Word]:
        """Map the spoken text back to the caller's words. This runs only when it is asked for."""
        if not self.parts:
            return self._trace().words(self.pauses_within)
        words: list[Word] = []
        pause = 0.0
        for part in self.parts:
            for word in part.words():
                words.append(replace(word, pause_before=word.pause_before + pause))
                pause = 0.0
            pause += part.pause_after
        return words

    def _trace(self) -> Trace:
        return self.trace or Trace(self.written, self.start, self.written)


def join(segments: Sequence[Segment]) -> Segment:
    """Make one segment of the neighbouring words that were fed into one generation."""
    trace = Trace.join([segment._trace() for segment in segments])
    return Segment(
        tidy_spaces("".join(segment.text for segment in segments)).strip(),
        trace.written,
        segments[0].start,
        segments[-1].end,
        segments[-1].pause_after,
        tuple(pause for segment in segments for pause in segment.pauses_within),
        trace,
    )
