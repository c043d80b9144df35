"""Sockets that carry several turns at once, as Cartesia's and ElevenLabs' do.

A *context* is one turn, under an id that the client chooses. Its text arrives in pieces, and its
audio is one stream. Contexts never wait for each other, because after an interruption some clients
just abandon the old one.
"""

import asyncio
import time
from abc import abstractmethod
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Protocol, TypeAlias

from motet.errors import RequestError
from motet.server.dialects import Speech, Translation
from motet.server.metrics import Transport
from motet.server.request_metrics import RequestMetrics
from motet.server.sockets.session import MAX_OPEN, Session
from motet.speech.events import Audio, Done, Event, Flushed, Words
from motet.speech.output import Output

Message: TypeAlias = Mapping[str, Any]

MAX_ID_LENGTH = 256
MAX_FLUSHES = 1024
"""The most flushes of a context whose text is still unspoken."""
ABANDONED_SECONDS = 180.0
"""After so long with no text and no audio, a context speaks what it holds, or else is dropped."""


class Translator(Protocol):
    """Turns the events of one turn into a protocol's messages."""

    def translate(self, event: Event) -> Sequence[Message]: ...


@dataclass(slots=True)
class _Part:
    """One utterance of a context."""

    output: Output
    request_metrics: RequestMetrics
    translator: Translator
    flushes: deque[bool] = field(default_factory=deque)
    """For each flush that is still unspoken, whether the client is told when it has been."""
    continued: bool = False
    """The next part belongs to the same turn."""


class Context:
    """It usually has one utterance. More are spoken in order, and there are two reasons for them.

    The speed or the style may change within the turn, and the client may use the id for a new turn
    while the last one is still being spoken.
    """

    speech: Speech
    """How the next text is spoken."""

    def __init__(self, session: "ContextSession", id: str | None) -> None:
        self.id = id
        self.ended = False
        """The turn's text is complete."""
        self._session = session
        self._parts: deque[_Part] = deque()
        self._unflushed = False
        self._active_at = time.monotonic()
        self._loop = asyncio.get_running_loop()
        self._expiry = self._loop.call_later(ABANDONED_SECONDS, self._expire)
        self._delayed_flush: asyncio.TimerHandle | None = None

    @property
    def unspoken(self) -> int:
        return sum(part.output.utterance.unspoken for part in self._parts)

    @property
    def utterances(self) -> int:
        return len(self._parts)

    def begin(self, speech: Speech, translator: Translator) -> None:
        """Start a turn."""
        service, resolved = self._session.server.speech, speech.resolved
        utterance = service.open(resolved, resolved.granularity(None))
        output = service.output(utterance, "stream", speech.spec)
        self._session.channel.connection.expect_bit_rate(speech.spec.bit_rate)
        request_metrics = self._session.track()
        request_metrics.watch(output)
        request_metrics.note_ignored(resolved.ignored)
        self._parts.append(_Part(output, request_metrics, translator))
        self.speech, self.ended = speech, False

    def change(self, speech: Speech) -> None:
        """Speak the turn's later text in another way."""
        self._parts[-1].continued = True
        self.end()
        self.begin(speech, self._parts[-1].translator)

    def write(self, text: str, field: str) -> None:
        utterance = self._parts[-1].output.utterance
        self._session.check_length(utterance.would_add(text), field)
        utterance.write(text)
        self._unflushed = self._unflushed or bool(text.strip())
        self._active_at = time.monotonic()

    def flush(self, answered: bool = False) -> None:
        """Speak the text so far. If `answered`, the translator gets a `Flushed` after its audio."""
        part = self._parts[-1]
        if self.ended or not (self._unflushed or answered):
            return
        if len(part.flushes) >= MAX_FLUSHES:
            raise RequestError(
                "overloaded",
                f"This context has {MAX_FLUSHES:,} flushes waiting. Wait for their audio.",
            )
        self._unflushed = False
        part.flushes.append(answered)
        part.output.utterance.flush()

    def flush_after(self, seconds: float) -> None:
        """Flush then, unless this is called again first."""
        if self._delayed_flush:
            self._delayed_flush.cancel()
        self._delayed_flush = self._loop.call_later(seconds, self._flush_if_possible)

    def end(self) -> None:
        self.ended, self._unflushed = True, False
        self._parts[-1].output.utterance.end()

    async def run(self) -> None:
        offset = 0.0  # the seconds of audio in the turn's earlier parts
        try:
            while self._parts:
                part = self._parts[0]
                await self._speak(part, offset)
                self._parts.popleft()
                offset = offset + part.output.utterance.clock.seconds_sent if part.continued else 0
                if self._parts:
                    self._parts[0].output.start_at(part.output.ends_at)
        except RequestError as error:
            self.fail(error)
        self._close()

    def count_failure(self, error: RequestError) -> None:
        for part in self._parts:
            part.request_metrics.fail(error)

    def fail(self, error: RequestError) -> None:
        self.count_failure(error)
        self._close()
        self._session.report(error, self.id, more_text=not self.ended)

    def cancel(self) -> None:
        for part in self._parts:
            part.request_metrics.end("cancelled")
        self._close()

    async def _speak(self, part: _Part, offset: float) -> None:
        channel = self._session.channel
        async for event in part.output:
            match event:
                case Audio():
                    part.request_metrics.count(event)
                    self._active_at = time.monotonic()
                case Words() if offset:
                    event = _delayed(event, offset)
                case Flushed() if not part.flushes.popleft():
                    continue
                case Done():
                    part.request_metrics.end(event.finish_reason)
                    if part.continued:
                        continue
            for message in part.translator.translate(event):
                channel.post(message)
            if isinstance(event, Audio):
                await channel.drained()

    def _flush_if_possible(self) -> None:
        if len(self._parts[-1].flushes) < MAX_FLUSHES:
            self.flush()

    def _expire(self) -> None:
        """Drop an abandoned context, but never one whose text is still to be spoken."""
        if (left := self._active_at + ABANDONED_SECONDS - time.monotonic()) <= 0:
            if self.unspoken:
                self._flush_if_possible()
            if not (self.ended or len(self._parts) > 1 or self._parts[-1].flushes):
                self._session.cancel(self)
                return
            left = ABANDONED_SECONDS
        self._expiry = self._loop.call_later(left, self._expire)

    def _close(self) -> None:
        for part in self._parts:
            part.output.cancel()
        for timer in filter(None, (self._expiry, self._delayed_flush)):
            timer.cancel()


class ContextSession(Session[Context]):
    AT_ONCE = MAX_OPEN
    TRANSPORT: ClassVar[Transport]

    _requests = 0

    @abstractmethod
    def report(self, error: RequestError, id: str | None, more_text: bool) -> None:
        """Tell the client that a context has failed. It may not yet have sent all of its text."""

    async def begin(self) -> bool:
        return True

    def find(self, id: str | None) -> Context | None:
        return next((context for context in self.open if context.id == id), None)

    def track(self) -> RequestMetrics:
        self._requests += 1
        return self.server.track(self.TRANSPORT, f"{self.id}.{self._requests - 1}")

    def check_room(self) -> None:
        self.server.check_open()
        if sum(context.utterances for context in self.open) >= MAX_OPEN:
            message = f"This socket has {MAX_OPEN} open contexts. End or cancel some of them."
            raise RequestError("overloaded", message)

    async def settle(self, translation: Translation) -> Speech:
        """Resolve the request of a new turn."""
        self.check_room()
        return await translation.resolve(self.resolve, self.server.speech)

    def begin_turn(self, id: str | None, speech: Speech, translator: Translator) -> Context:
        if not (context := self.find(id)):
            self.start(context := Context(self, id))
        context.begin(speech, translator)
        return context

    def fail_context(self, error: RequestError, id: str | None, more_text: bool) -> None:
        """Answer a bad message. It ends its own context, and no other."""
        if context := self.find(id):
            context.count_failure(error)
            self.cancel(context)
        else:
            self.track().fail(error)
        self.report(error, id, more_text)


def context_id(message: Message) -> str | None:
    """Return the id of a message that may be wrong in any way."""
    id = message.get("context_id")
    return id if isinstance(id, str) and len(id) <= MAX_ID_LENGTH else None


def _delayed(event: Words, seconds: float) -> Words:
    words = [replace(w, start=w.start + seconds, end=w.end + seconds) for w in event.words]
    return Words(words, event.until + seconds)
