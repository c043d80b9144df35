"""Counts one request, utterance or response in the metrics, and writes its line in the log."""

import asyncio
import json
import logging
import time
from collections.abc import Callable, Sequence
from typing import Self
from urllib.parse import quote

from motet.errors import RequestError
from motet.server.errors import STATUS
from motet.server.metrics import Metrics, Outcome, Transport
from motet.speech.events import Audio
from motet.speech.output import Output

logger = logging.getLogger("motet.requests")


class RequestMetrics:
    """Only the first `end` or `fail` counts. A `with` block makes sure that there is one."""

    def __init__(
        self,
        metrics: Metrics,
        transport: Transport,
        id: str,
        on_end: Callable[["RequestMetrics"], None],
    ) -> None:
        self._metrics = metrics
        self._transport = transport
        self._id = id
        self._on_end = on_end
        self._output: Output | None = None
        self._began: float | None = None
        self._characters = 0
        self._ignored = ""
        self._first_audio_seconds: float | None = None
        self._underran = self._ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, RequestError):
            self.fail(error)
        elif error is None or isinstance(error, asyncio.CancelledError):
            self.end("cancelled")
        else:
            self.end("error", "internal_error")

    def begin(self, text: str) -> None:
        """Note that a whole text has arrived. Otherwise, time counts from the first segment."""
        self._began, self._characters = time.monotonic(), len(text)

    def watch(self, output: Output) -> None:
        self._output = output

    def note_ignored(self, fields: Sequence[str]) -> None:
        """Name fields in the log line, for a protocol that has no other place for them."""
        self._ignored = ",".join(quote(name, safe="") for name in fields)

    def count(self, audio: Audio) -> None:
        """Note that this audio of the watched output is being sent."""
        assert self._output
        utterance, metrics = self._output.utterance, self._metrics
        if self._first_audio_seconds is None:
            now = time.monotonic()
            self._began = self._began or (utterance.text_at or now) - self._output.admission_seconds
            self._first_audio_seconds = now - self._began
            if utterance.paced:
                metrics.first_audio[self._transport].observe(self._first_audio_seconds)
        if utterance.clock.underran and utterance.paced and not self._underran:
            self._underran = True
            metrics.underruns.inc()
        metrics.audio_seconds.inc(audio.seconds)

    def fail(self, error: RequestError) -> None:
        status = STATUS[error.code]
        outcome: Outcome = "invalid" if status < 500 else "overloaded" if status == 503 else "error"
        self.end(outcome, error.code)

    def end(self, outcome: Outcome, code: str | None = None) -> None:
        if self._ended:
            return
        self._ended = True
        voice, seconds = "-", 0.0
        if self._output:
            utterance = self._output.utterance
            voice, seconds = utterance.resolved.voice, utterance.clock.seconds_sent
            self._characters = utterance.characters
        self._count_outcome(outcome, seconds)
        first_audio = self._first_audio_seconds
        guards = self._output.utterance.guard_stops if self._output else []
        logger.info(
            "id=%s transport=%s voice=%s characters=%d first_audio_ms=%s audio_seconds=%.2f"
            " outcome=%s%s%s%s%s",
            self._id,
            self._transport,
            json.dumps(voice, ensure_ascii=False) if " " in voice else voice,
            self._characters,
            "-" if first_audio is None else f"{first_audio * 1000:.1f}",
            seconds,
            outcome,
            f" code={code}" if code else "",
            f" guards={','.join(sorted(set(guards)))}" if guards else "",
            " underrun=true" if self._underran else "",
            f" ignored={self._ignored}" if self._ignored else "",
        )
        self._on_end(self)

    def _count_outcome(self, outcome: Outcome, seconds: float) -> None:
        metrics = self._metrics
        metrics.requests[self._transport, outcome].inc()
        if outcome not in ("invalid", "overloaded"):
            metrics.input_characters.inc(self._characters)
        if self._began and seconds and outcome in ("stop", "length", "guard"):
            metrics.real_time_factor.observe((time.monotonic() - self._began) / seconds)
        if self._output:
            utterance = self._output.utterance
            metrics.model_audio_seconds.labels(utterance.resolved.checkpoint.name).inc(seconds)
            for reason in utterance.guard_stops:
                metrics.guard_stops[reason].inc()
            if utterance.queue_seconds is not None:
                waited = self._output.admission_seconds + utterance.queue_seconds
                metrics.queue_seconds.observe(waited)
