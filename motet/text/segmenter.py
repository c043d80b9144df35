"""Cleans the caller's text and cuts it into segments. This is an utterance's text stage.

    written ─▶ opening reasoning ─▶ invisible ─▶ markup ─▶ pronunciations ─▶ splitter ─▶ Segment

Each pass records its edits. When the splitter cuts, the cut is traced back through the passes to
its place in the caller's text.
"""

import re
from collections import deque
from copy import copy
from dataclasses import dataclass

from motet.errors import RequestError
from motet.text.budget import Budget
from motet.text.invisible import LOST_HALF, InvisibleRemover, mark_lost_halves
from motet.text.markup import MarkupReader
from motet.text.pronunciations import Lexicon, Pronouncer
from motet.text.reasoning import OpeningReasoning
from motet.text.rewriter import Edits, Rewriter
from motet.text.segment import Segment
from motet.text.speakers import CarriedSpeaker
from motet.text.splitter import Granularity, Splitter
from motet.text.spoken import PAUSE, has_words, tidy_spaces
from motet.text.words import Trace

_READ_AT_ONCE = 256  # characters: the first segment must not wait for a long text to be cleaned
_UNCLOSED_REASONING = (
    "The text opens with <think> and has no </think>, so all of it is reasoning and nothing would "
    "be spoken. Let the language model finish its answer, or remove the tag."
)


@dataclass(frozen=True, slots=True)
class TextRules:
    """How one request's text becomes segments."""

    size: int | None
    """The most weight in a segment. With None, the text is never split."""
    raw: bool = False
    """The model gets the text exactly as it was written."""
    tags: re.Pattern[str] | None = None
    """Matches the model's control tags."""
    lasting_tags: re.Pattern[str] | None = None
    """Matches the tags that apply to a whole generation, which each later segment repeats."""
    plain: bool = False
    """The text has no markup, and is not cleaned."""
    silent_tags: frozenset[str] = frozenset()
    """The names of more tags that are dropped, as `<name ...>` and as `[name]`."""
    lexicons: tuple[Lexicon, ...] = ()
    """Pronunciations. Where two have the same entry, the first one wins."""
    language: str | None = None
    pauses_split: bool = True
    """A pause ends its segment. Otherwise it is one of the segment's `pauses_within`."""
    speaker_tags: bool = False
    """The model's tags choose the speaker, so each segment must open with one."""


@dataclass(frozen=True, slots=True)
class Flush:
    """All the text that was written before a call of `flush` has been taken."""


class Segmenter:
    """Call `write` and `flush` as text arrives, and `take` at any time.

    A segment with no `text` has nothing to say, but it may have a pause. With the granularity
    `token`, each segment is one word with the white space before it.
    """

    def __init__(
        self, rules: TextRules, granularity: Granularity, budget: Budget | None = None
    ) -> None:
        self.waiting = 0
        """The number of characters that have been written and not taken."""
        self._rules = rules
        self._granularity: Granularity = granularity
        self._cleans = not (rules.raw or rules.plain)
        self._reasoning = OpeningReasoning() if self._cleans else None
        self._passes: list[Rewriter] = []
        self._pauses: deque[float] = deque()
        if self._cleans:
            markup = MarkupReader(rules.tags, rules.silent_tags, rules.pauses_split)
            self._passes, self._pauses = [InvisibleRemover(), markup], markup.pauses
        if rules.lexicons and not rules.raw:
            self._passes.append(Pronouncer(rules.lexicons, rules.tags))
        self._splitter = self._new_splitter()

        self._unread: deque[str | Flush] = deque()
        """The text that no pass has seen yet."""
        self._written = ""
        """The text that the passes have read, from `_position` on."""
        self._position = 0
        self._cleaned = ""
        """The passes' output that the splitter has not seen yet, because a pause comes first."""
        self._flushing = False
        self._ends_in_reasoning = False
        self._carried_tags: CarriedSpeaker | _CarriedTags = (
            CarriedSpeaker() if rules.speaker_tags else _CarriedTags(rules)
        )
        self._budget = budget or Budget()

    @property
    def has_unread(self) -> bool:
        """Whether `take` has text to read that is already here."""
        return bool(self._unread)

    def would_add(self, text: str) -> int:
        """Return how much `write` would add to `waiting`. Opening reasoning is not counted."""
        return len(copy(self._reasoning).feed(text) if self._reasoning else text)

    def write(self, text: str) -> None:
        self._queue(mark_lost_halves(text), flush=False)

    def flush(self, is_last: bool = False) -> None:
        """Release all that has been written, even if it ends within a sentence."""
        self._queue("", flush=True)
        self._ends_in_reasoning = bool(is_last and self._reasoning and self._reasoning.is_open)
        self._unread.append(Flush())

    def take(self, most_reads: int | None = None) -> Segment | Flush | None:
        """Return what comes next, or None if that depends on text that is yet to be written.

        With `most_reads`, it also gives up after reading that many pieces of 256 characters, so
        that the caller can let other work run. Raises `RequestError` if the text asks for more
        than its `Budget`, or ends within the reasoning that opened it.
        """
        reads = 0
        while (cleaned := self._splitter.take() if self._splitter.may_cut else None) is None:
            if self._cleaned:
                if pause := self._pass_on():
                    return pause
            elif self._flushing:
                return self._finish_passage()
            elif self._unread and reads != most_reads:
                reads += 1
                self._read(self._unread.popleft())
            else:
                return None
        return self._segment(cleaned)

    def _new_splitter(self) -> Splitter:
        rules = self._rules
        return Splitter(self._granularity, rules.size, rules.tags, rules.language)

    def _queue(self, text: str, flush: bool) -> None:
        if self._reasoning:
            text, self._position = self._reasoning.feed(text, flush), self._reasoning.skipped
            if self._reasoning.is_over:
                self._reasoning = None
        self.waiting += len(text)
        for start in range(0, len(text), _READ_AT_ONCE):
            self._unread.append(text[start : start + _READ_AT_ONCE])

    def _read(self, piece: str | Flush) -> None:
        self._flushing = isinstance(piece, Flush)
        text = piece if isinstance(piece, str) else ""
        self._written, written = self._written + text, len(text)
        for rewriter in self._passes:
            text = rewriter.feed(text, self._flushing)
        self._cleaned = text
        self._budget.count_text(written, len(text))

    def _pass_on(self) -> Segment | None:
        """Give the splitter the text up to the next pause, or end a segment at that pause."""
        text = self._cleaned
        end = text.find(PAUSE) if self._pauses else -1
        if end == 0 and self._pause_ends_segment():
            return self._end_at_pause()
        end = len(text) if end < 0 else max(end, 1)
        self._splitter.write(text[:end])
        self._cleaned = text[end:]
        return None

    def _pause_ends_segment(self) -> bool:
        if self._rules.pauses_split:
            return True
        return self._granularity != "token" and not has_words(self._splitter.text, self._rules.tags)

    def _end_at_pause(self) -> Segment:
        self._splitter.close()
        cleaned = self._splitter.take() or ""
        if self._splitter.text:  # The pause follows a later segment.
            return self._segment(cleaned)
        segment = self._segment(cleaned, pause_follows=True)
        self._splitter, self._cleaned = self._new_splitter(), self._cleaned[1:]
        self._trace(PAUSE, with_trailing=False)
        return segment

    def _finish_passage(self) -> Segment | Flush:
        self._splitter.close()
        if self._splitter.text or self._written or self._carried_tags.has_sounds:
            return self._segment(self._splitter.take() or "")
        if self._ends_in_reasoning and not self._unread:
            raise RequestError("invalid_value", _UNCLOSED_REASONING, "input")
        self._splitter, self._flushing = self._new_splitter(), False
        return Flush()

    def _segment(self, cleaned: str, pause_follows: bool = False) -> Segment:
        rules = self._rules
        is_last = (
            self._flushing and self._splitter.closed and not (self._splitter.text or self._cleaned)
        )
        # Marks such as the stars in `**Done.** Next` stay with the sentence that they close. After
        # a line end or a CJK stop, the cut is made before such marks could have arrived.
        cut_at_once = not cleaned[-1:].strip() or (cleaned[-1] >= "\u3000" and not pause_follows)
        trace = self._trace(cleaned, with_trailing=is_last or not cut_at_once)
        start, end = trace.start, trace.start + len(trace.written)

        within, after = self._take_pauses(cleaned, pause_follows) if self._pauses else ((), 0.0)
        text = tidy_spaces(cleaned) if self._cleans else cleaned.replace(LOST_HALF, "")
        if self._granularity == "token" or (rules.raw and text.strip()):
            return Segment(text, trace.written, start, end, after, within, trace)
        carried, text = self._carried_tags.apply(text.strip(), is_last)
        written = trace.written.strip()
        start = end - len(trace.written.lstrip())
        return Segment(
            carried + text, written, start, start + len(written), after, within, trace, carried
        )

    def _trace(self, cleaned: str, with_trailing: bool) -> Trace:
        """Take the caller's text that became `cleaned`."""
        length = len(cleaned)
        passes: tuple[Edits, ...] = ()
        for rewriter in reversed(self._passes):
            edits = rewriter.trace(length, with_trailing)
            passes, length = (edits, *passes), edits.end - edits.start
        trace = Trace(self._written[:length], self._position, cleaned, passes, self._rules.tags)
        self._written = self._written[length:]
        self._position += length
        self.waiting -= length
        return trace

    def _take_pauses(self, cleaned: str, pause_follows: bool) -> tuple[tuple[float, ...], float]:
        """Return the pauses between the segment's words, and the silence after the last word."""
        *pieces, _ = parts = cleaned.split(PAUSE)
        pauses = [self._pauses.popleft() for _ in range(len(pieces) + pause_follows)]
        self._budget.count_pause(sum(pauses))
        within = len(pieces)
        while (
            within
            and self._granularity != "token"
            and not has_words(parts[within], self._rules.tags)
        ):
            within -= 1
        return tuple(pauses[:within]), sum(pauses[within:])


class _CarriedTags:
    """Carries a model's tags from one segment to later ones.

    A lasting tag holds until another tag of its kind is written. Any other tag, such as a sound,
    that stands in a segment without words is given to the next segment.
    """

    def __init__(self, rules: TextRules) -> None:
        self._tags, self._lasting_tags = rules.tags, rules.lasting_tags
        self._lasting: dict[str, str] = {}
        self._sounds = ""

    @property
    def has_sounds(self) -> bool:
        return bool(self._sounds)

    def apply(self, text: str, is_last: bool) -> tuple[str, str]:
        """Return the tags to put first, and the text. Without words, both are usually empty."""
        if self._tags is None:
            return "", text if has_words(text, None) else ""
        lasting = self._lasting_tags.findall(text) if self._lasting_tags else []
        own = {_kind(tag): tag for tag in lasting}
        self._lasting |= own
        if not has_words(text, self._tags):
            self._sounds += "".join(tag for tag in self._tags.findall(text) if tag not in lasting)
            if not (is_last and self._sounds):
                return "", ""
            text, own, self._sounds = self._sounds, {}, ""
        carried = [tag for kind, tag in self._lasting.items() if kind not in own]
        sounds, self._sounds = self._sounds, ""
        return "".join(carried) + sounds, text


def has_speech(text: str, tags: re.Pattern[str] | None) -> bool:
    return has_words(text, None) or bool(tags and tags.search(text))


def _kind(tag: str) -> str:
    """Return the kind: `<|emotion:awe|>` is an emotion, and `<|prosody:speed_slow|>` a speed."""
    return re.sub(r":([^_]*_)?.*", r":\1", tag)
