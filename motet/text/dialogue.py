"""Cuts a dialogue into segments. Each turn is read by itself, so no markup reaches the next."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from motet.text.budget import Budget
from motet.text.segment import Segment
from motet.text.segmenter import Flush, Segmenter, TextRules
from motet.text.speakers import disarm
from motet.text.splitter import Granularity, weight


@dataclass(frozen=True, slots=True)
class TurnText:
    text: str
    rules: TextRules
    pause_after: float
    speaker: int = 1
    """The number in its tag, if the rules have `speaker_tags`."""


class DialogueSegmenter:
    """Gives segments as a `Segmenter` does. A segment's span is counted within its own turn."""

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
            return item and self._in_turn(item)
        turn = self._turns[self._index]
        self._budget.count_pause(turn.pause_after)
        pause = Segment("", "", len(turn.text), len(turn.text), turn.pause_after, turn=self._index)
        self._index += 1
        if self._index < len(self._turns):
            self._segmenter = self._start_turn()
        return pause

    def _in_turn(self, segment: Segment) -> Segment:
        """Mark a segment with its turn. Its tag comes after cleaning, so markup cannot hide it."""
        turn = self._turns[self._index]
        if turn.rules.speaker_tags and segment.text:
            tag = f"[S{turn.speaker}]"
            segment = replace(segment, text=tag + disarm(segment.text), carried_tags=tag)
        return replace(segment, turn=self._index)

    def _start_turn(self) -> Segmenter:
        turn = self._turns[self._index]
        self._later_characters -= len(turn.text)
        rules = turn.rules
        if rules.speaker_tags:
            rules = replace(rules, tags=None, speaker_tags=False)
        segmenter = Segmenter(rules, self._granularity, self._budget)
        segmenter.write(turn.text)
        segmenter.flush(is_last=True)
        return segmenter


class TurnPacker:
    """Packs tagged turns into as few segments as possible, so the model hears the conversation."""

    def __init__(self, turns: DialogueSegmenter, rules: TextRules) -> None:
        self.has_unread = True
        self._turns, self._rules = turns, rules
        self._parts: list[Segment] = []
        self._weight = 0
        self._held: Segment | Flush | None = None
        """What came after the last segment, and did not fit into it."""

    @property
    def waiting(self) -> int:
        held = [self._held] if isinstance(self._held, Segment) else []
        return self._turns.waiting + sum(len(part.written) for part in self._parts + held)

    def take(self, most_reads: int | None = None) -> Segment | Flush | None:
        """Return what comes next. With `most_reads`, stop after each turn to let other work run."""
        while item := self._held or self._turns.take(most_reads):
            self._held = None
            if isinstance(item, Segment) and self._add(item):
                if most_reads is None:
                    continue
                return None
            if self._parts:
                self._held = item
                return self._pack()
            self.has_unread = not isinstance(item, Flush)
            return item
        return None

    def _add(self, item: Segment) -> bool:
        """Add a piece of a turn or a pause to the next segment, if it belongs there."""
        parts, size = self._parts, self._rules.size
        if not item.text:
            if parts:
                pause = parts[-1].pause_after + item.pause_after + sum(item.pauses_within)
                parts[-1] = replace(parts[-1], pause_after=pause)
            return bool(parts)
        is_full = size is not None and self._weight + weight(item.text) > size
        if parts and (is_full or (parts[-1].pause_after and self._rules.pauses_split)):
            return False
        parts.append(item)
        self._weight += weight(item.text)
        return True

    def _pack(self) -> Segment:
        parts, self._parts, self._weight = self._parts, [], 0
        *within, after = (p for part in parts for p in (*part.pauses_within, part.pause_after))
        return replace(
            parts[0],
            text=" ".join(part.text for part in parts),
            written=" ".join(part.written for part in parts),
            pause_after=after,
            pauses_within=tuple(filter(None, within)),
            parts=tuple(parts),
        )
