"""One request's speech: text goes in, whole or piece by piece, and events come out in order."""

import asyncio
import time
from collections.abc import AsyncIterator
from typing import Self

from motet.engine.client import Engine
from motet.errors import RequestError, check_text, invalid
from motet.speech.events import (
    Event,
    FinishReason,
    Flushed,
    GuardReason,
    SegmentEnd,
    SegmentStart,
)
from motet.speech.guards import GuardedSegment, random_seed
from motet.speech.lineup import Lineup
from motet.speech.request import MAX_INPUT
from motet.speech.resolved import ResolvedRequest
from motet.text.splitter import Granularity

STARVED_SECONDS = 10.0
"""A generation that is fed word by word is flushed after waiting this long."""
NOTHING_SECONDS = 0.1
"""The silence that answers a whole text with nothing to say."""

_SEVERITY = ("stop", "length", "guard")


class Utterance:
    """Iterate it once. Nothing reaches the engine before that, and nothing is left after `cancel`.

    `whole` is all the text; without it, `write`, `flush` and `end` bring the text.
    """

    def __init__(
        self,
        engine: Engine,
        resolved: ResolvedRequest,
        granularity: Granularity,
        whole: str | None = None,
        at_once: int | None = None,
    ) -> None:
        self.seed = random_seed() if resolved.options.seed is None else resolved.options.seed
        self.guard_stops: list[GuardReason] = []
        self.input_tokens = 0
        self.characters = 0
        self.queue_seconds: float | None = None
        self._resolved, self._whole = resolved, whole
        self._fed_by_word = granularity == "token"
        self._lineup = Lineup(engine, resolved, granularity, self.seed, at_once)
        self._worst: FinishReason = "stop"
        self._ended = self._cancelled = False
        self._starving: asyncio.TimerHandle | None = None
        if whole is not None:
            self._add(whole, "input")
            self.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    @property
    def finish_reason(self) -> FinishReason:
        """The worst of its sentences'."""
        return "length" if self._lineup.cut_short and self._worst == "stop" else self._worst

    @property
    def output_tokens(self) -> int:
        return self._lineup.steps

    @property
    def text_at(self) -> float | None:
        """When the first sentence's text was in hand."""
        return self._lineup.first_text_at

    @property
    def unspoken(self) -> int:
        """Characters written whose audio has not all been read."""
        return self._lineup.unspoken

    def write(self, text: str) -> None:
        if self._ended or not text:
            return
        if self.unspoken + len(text) > MAX_INPUT:
            message = f"More than {MAX_INPUT:,} characters would be waiting to be spoken."
            raise RequestError("input_too_long", message, "text")
        self._add(text, "text")
        self._put_off_starving()

    def flush(self) -> None:
        if not self._ended:
            self._lineup.flush(marked=True)

    def end(self) -> None:
        if not self._ended:
            self._ended = True
            self._lineup.flush(marked=False, last=True)

    def cancel(self) -> None:
        self._ended = self._cancelled = True
        self._lineup.cancel()
        if self._starving:
            self._starving.cancel()

    async def __aiter__(self) -> AsyncIterator[Event]:
        lineup, index = self._lineup, 0
        lineup.active = True
        try:
            while head := await self._next():
                if isinstance(head, Flushed):
                    yield head
                    continue
                if head.job.starts_at:
                    head.retime(lineup.plays_until)
                opened = False
                async for pcm in head.audio():
                    if not (opened or self._cancelled):
                        opened = True
                        if index == 0:
                            self.seed = head.job.sampling.seed  # another, if it was retried
                        yield SegmentStart(index, "" if self._fed_by_word else head.text)
                    if self._cancelled:
                        return
                    self._count_sent(pcm)
                    yield pcm
                    lineup.advance()
                if self._cancelled:
                    return
                self._account(head)
                if opened:
                    yield SegmentEnd(index, head.reason)
                    index += 1
                elif index == 0 or head.reason != "length":
                    raise self._no_audio(head)
            if self._whole is not None and not lineup.started:
                lineup.first_text_at = time.monotonic()
                silence = bytes(
                    2 * round(NOTHING_SECONDS * self._resolved.capabilities.sample_rate)
                )
                for event in (SegmentStart(0, self._whole), silence, SegmentEnd(0, "stop")):
                    if not self._cancelled:
                        yield event
        finally:
            self.cancel()

    async def _next(self) -> GuardedSegment | Flushed | None:
        lineup = self._lineup
        while True:
            lineup.changed.clear()
            lineup.advance()
            if lineup.queue:
                break
            if lineup.exhausted:
                return None
            await (asyncio.sleep(0) if lineup.changed.is_set() else lineup.changed.wait())
        head = lineup.queue.popleft()
        if isinstance(head, RequestError):
            raise head
        return head

    def _no_audio(self, sentence: GuardedSegment) -> RequestError:
        enough = self._resolved.capabilities.extra_steps + 1
        if sentence.reason == "length" and sentence.job.max_steps < enough:
            return invalid("max_new_tokens", f"this model may need {enough} for its first sound")
        return RequestError("generation_failed", "The model gave no audio.")

    def _add(self, text: str, field: str) -> None:
        check_text(text, field)
        self.characters += len(text)
        self._lineup.write(text)

    def _count_sent(self, pcm: bytes) -> None:
        seconds = len(pcm) / (
            2 * self._resolved.capabilities.sample_rate * self._resolved.options.speed
        )
        self._lineup.plays_until = max(self._lineup.plays_until, time.monotonic()) + seconds
        self._put_off_starving()

    def _account(self, sentence: GuardedSegment) -> None:
        self._lineup.retire()
        self.input_tokens += len(sentence.job.prompt.rows)
        self.guard_stops += sentence.guard_stops
        self._worst = max(self._worst, sentence.reason, key=_SEVERITY.index)
        if self.queue_seconds is None:
            self.queue_seconds = sentence.queue_seconds

    def _put_off_starving(self) -> None:
        if self._fed_by_word and not self._ended:
            if self._starving:
                self._starving.cancel()
            self._starving = asyncio.get_running_loop().call_later(STARVED_SECONDS, self._starve)

    def _starve(self) -> None:
        if not self._ended and any(sentence.open for sentence in self._lineup.running):
            self._lineup.flush(marked=False)
