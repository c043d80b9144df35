"""Turns an utterance's text into sentences, and decides when each one goes to the engine."""

import asyncio
import re
import time
from collections import deque
from dataclasses import dataclass, replace

from motet.engine.client import Engine
from motet.engine.messages import Job
from motet.errors import RequestError
from motet.models.prompt import EncodedClip, Sampling
from motet.speech.events import Flushed
from motet.speech.guards import GuardedSegment, has_speech
from motet.speech.resolved import ResolvedRequest, check_fit
from motet.text.abbreviations import ends_in_abbreviation
from motet.text.splitter import Granularity, Splitter, weight

LOOKAHEAD_SECONDS = 5.0
"""The next sentence starts when about this much of the present one is left to make."""

_STEPS_A_TURN = 100  # so that ten thousand lone full stops hold up nobody else
_SEED_STRIDE = 0x9E3779B97F4A7C15  # far from 1, so that neighbouring seeds share no sentence


@dataclass(slots=True)
class _Passage:
    """The text between two flushes."""

    splitter: Splitter
    marked: bool = False


class Lineup:
    """`queue` holds what is ready to be heard, in order, and `changed` is set as it grows.

    With `at_once`, nobody listens as the speech is made, and so many sentences run together.
    """

    def __init__(
        self,
        engine: Engine,
        resolved: ResolvedRequest,
        granularity: Granularity,
        seed: int,
        at_once: int | None,
    ) -> None:
        self.queue: deque[GuardedSegment | Flushed | RequestError] = deque()
        self.running: deque[GuardedSegment] = deque()
        """Started, and not yet retired."""
        self.changed = asyncio.Event()
        self.active = False
        """Sentences may start."""
        self.plays_until = 0.0
        """When the listener will have heard all that was sent."""
        self.started = 0
        self.steps = 0
        self.cut_short = False
        """`max_new_tokens` ran out with text left."""
        self.first_text_at: float | None = None
        self._engine, self._resolved, self._script = engine, resolved, resolved.script
        self._granularity: Granularity = granularity
        self._seed, self._at_once = seed, at_once
        self._passages = deque([self._passage()])
        self._next_text: str | None = None
        self._lasting_tags: dict[str, str] = {}

    @property
    def exhausted(self) -> bool:
        return not self._passages

    @property
    def unspoken(self) -> int:
        waiting = sum(len(passage.splitter) for passage in self._passages)
        return waiting + len(self._next_text or "") + sum(len(s.text) for s in self.running)

    def write(self, text: str) -> None:
        self._passages[-1].splitter.write(text)
        self.advance()

    def flush(self, marked: bool, last: bool = False) -> None:
        self._passages[-1].splitter.close()
        self._passages[-1].marked = marked
        if not last:
            self._passages.append(self._passage())
        self.advance()

    def retire(self) -> None:
        """The oldest sentence has been heard."""
        sentence = self.running.popleft()
        self.steps += sentence.steps
        if self._needs_anchor and sentence.codes is not None and len(sentence.codes):
            anchor = EncodedClip(sentence.codes[: self._resolved.anchor_frames])
            self._script = replace(self._script, clip=anchor)

    def cancel(self) -> None:
        for sentence in self.running:
            sentence.cancel()
        self.running.clear()
        self.queue.clear()
        self._passages.clear()
        self._next_text = None
        self.changed.set()

    def advance(self) -> None:
        """Hand the engine the text that it may have now. Call again if that set `changed`."""
        try:
            for _ in range(_STEPS_A_TURN):
                if not (self.active and self._passages and self._step()):
                    break
                self.changed.set()
        except RequestError as error:
            self.active = False
            self.queue.append(error)
            self.changed.set()

    @property
    def _needs_anchor(self) -> bool:
        return self._resolved.anchor_frames > 0 and self._script.clip is None

    def _passage(self) -> _Passage:
        return _Passage(
            Splitter(
                self._granularity, self._resolved.segment_size, self._resolved.capabilities.tags
            )
        )

    def _step(self) -> bool:
        """Move one piece of text on, if it can be."""
        splitter = self._passages[0].splitter
        text = self._next_text = self._next_text or splitter.take()
        if text is None and not splitter.closed:
            return False
        last = self.running[-1] if self.running else None
        if last and last.open:
            if text is None or self._is_full(last, text):
                last.feed("", final=True)
                return True
            last.feed(text)
        elif text is None:
            if self._passages.popleft().marked:
                self.queue.append(Flushed())
        elif has_speech(text, self._resolved.capabilities.tags) or (
            self._resolved.options.raw and text.strip()
        ):
            if last and not self._may_follow(last):
                return False
            self._start(text if self._resolved.options.raw else text.strip())
        self._next_text = None
        return True

    def _is_full(self, sentence: GuardedSegment, word: str) -> bool:
        """Whether one that is fed word by word should end here: at a full stop, if it can."""
        size, text = self._resolved.segment_size or 0, sentence.text
        at_stop = text[-1] in ".!?。！？" and not ends_in_abbreviation(text, len(text))
        return weight(text + word) > size or (at_stop and weight(text) > 0.75 * size)

    def _may_follow(self, last: GuardedSegment) -> bool:
        """Whether the next sentence may start while `last` has not all been heard."""
        if self._needs_anchor or self._resolved.options.max_new_tokens:
            return False  # it depends on how `last` turns out
        if not self.running[0].sounded:
            return False  # the request may yet be refused
        if self._at_once:
            return len(self.running) < self._at_once
        return len(self.running) == 1 and last.seconds_left < LOOKAHEAD_SECONDS

    def _start(self, text: str) -> None:
        resolved, context, now = self._resolved, self._engine.info.context, time.monotonic()
        budget = resolved.options.max_new_tokens
        steps = context if budget is None else min(context, budget - self.steps)
        if steps < 1:
            self.cut_short = True
            return
        self.first_text_at = self.first_text_at or now
        script = replace(self._script, text=self._with_lasting_tags(text))
        if self._granularity == "token":
            script = replace(script, live=True, non_streaming_mode=False)
        prompt = self._engine.prompter.prompt(script)
        check_fit(prompt, script, resolved.capabilities, context)
        seed = (self._seed + self.started * _SEED_STRIDE + 2**63) % 2**64 - 2**63  # int64
        paced = self._at_once is None
        job = Job(
            prompt,
            Sampling(*resolved.sampling, seed),
            steps,
            paced=paced,
            speed=resolved.options.speed,
            starts_at=self.plays_until if paced and self.plays_until > now else None,
            continuation=self.started > 0,
        )
        sentence = GuardedSegment(self._engine, resolved, text, job)
        if not paced:
            sentence.gather(self.advance)
        self.started += 1
        self.queue.append(sentence)
        self.running.append(sentence)

    def _with_lasting_tags(self, text: str) -> str:
        """Tags that colour a whole generation hold until another of their kind is written."""
        if (pattern := self._resolved.capabilities.lasting_tags) is None:
            return text
        own = {_kind(match.group()): match.group() for match in pattern.finditer(text)}
        carried = [tag for kind, tag in self._lasting_tags.items() if kind not in own]
        self._lasting_tags |= own
        return "".join(carried) + text


def _kind(tag: str) -> str:
    """`<|emotion:awe|>` is an emotion, and `<|prosody:speed_slow|>` a speed."""
    return re.sub(r":([^_]*_)?.*", r":\1", tag)
