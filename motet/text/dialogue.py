"""The text stage of a dialogue: each turn is read by itself, so no markup reaches the next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from motet.text.budget import Budget
from motet.text.segment import Segment
from motet.text.segmenter import Flush, Segmenter, TextRules
from motet.text.splitter import Granularity


@dataclass(frozen=True, slots=True)
class TurnText:
    text: str
    rules: TextRules
    pause_after: float


class DialogueSegmenter:
    """It is taken from as a `Segmenter` is. A segment's span is counted within its own turn."""

    def __init__(self, turns: Sequence[TurnText], granularity: Granularity) -> None:
        self._turns = turns
        self._granularity: Granularity = granularity
        self._budget = Budget()
        self._later_characters = sum(len(turn.text) for turn in turns)
        self._index = 0
        self._segmenter = self._start_turn()

    @property
    def waiting(self) -> int:
        return self._later_characters + self._segmenter.waiting

    @property
    def has_unread(self) -> bool:
        return self._segmenter.has_unread

    def take(self, most_reads: int | None = None) -> Segment | Flush | None:
        if self._index == len(self._turns):
            self._index += 1
            return Flush()
        item = self._segmenter.take(most_reads)
        if not isinstance(item, Flush):
            return item and replace(item, turn=self._index)
        turn = self._turns[self._index]
        self._budget.count_pause(turn.pause_after)
        pause = Segment("", "", len(turn.text), len(turn.text), turn.pause_after, turn=self._index)
        self._index += 1
        if self._index < len(self._turns):
            self._segmenter = self._start_turn()
        return pause

    def _start_turn(self) -> Segmenter:
        turn = self._turns[self._index]
        self._later_characters -= len(turn.text)
        segmenter = Segmenter(turn.rules, self._granularity, self._budget)
        segmenter.write(turn.text)
        segmenter.flush()
        return segmenter
