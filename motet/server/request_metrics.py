"""One request, utterance or response, as the metrics and its log line see it."""

import asyncio
import contextlib
import math
import sys
import time
from collections.abc import Callable
from typing import Self

from motet.errors import RequestError
from motet.server.errors import STATUS
from motet.server.metrics import Metrics, Outcome, Transport
from motet.speech.utterance import Utterance


class RequestMetrics:
    """The first `end` or `fail` counts. As a context manager, it never leaves without one."""

    def __init__(
        self,
        metrics: Metrics,
        transport: Transport,
        id: str,
        paced: bool,
        on_end: Callable[["RequestMetrics"], None],
    ) -> None:
        self.voice = "-"
        self.characters = 0
        self.utterance: Utterance | None = None
        self.began = time.monotonic()
        """When the text was in hand."""
        self.paced = paced
        """Someone listens as it is made, so a gap is an underrun."""
        self._metrics = metrics
        self._transport = transport
        self._id = id
        self._on_end = on_end
        self._first_audio: float | None = None
        self._seconds = 0.0
        self._dry_at = math.inf  # when a listener who began at the first audio has played it all
        self._underrun = self._ended = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, RequestError):
            self.fail(error)
        elif error is None or isinstance(error, asyncio.CancelledError):
            self.end("cancelled")
        else:
            self.end("error", "internal_error")

    def audio(self, seconds: float) -> None:
        """Note that so much audio is leaving now."""
        now = time.monotonic()
        if self._first_audio is None:
            self._first_audio = now - self.began
            self._metrics.first_audio[self._transport].observe(self._first_audio)
        if now > self._dry_at and self.paced and not self._underrun:
            self._underrun = True
            self._metrics.underruns.inc()
        self._dry_at = (now if self._dry_at == math.inf else self._dry_at) + seconds
        self._seconds += seconds
        self._metrics.audio_seconds.inc(seconds)

    def rest(self) -> None:
        """If the listener has run dry by now, that is the client's doing: playback begins anew."""
        if time.monotonic() > self._dry_at:
            self._dry_at = math.inf

    def fail(self, error: RequestError) -> None:
        status = STATUS[error.code]
        outcome: Outcome = "invalid" if status < 500 else "overloaded" if status == 503 else "error"
        self.end(outcome, error.code)

    def end(self, outcome: Outcome, code: str | None = None) -> None:
        if self._ended:
            return
        self._ended = True
        self._count(outcome)
        first_audio = "-" if self._first_audio is None else f"{self._first_audio * 1000:.1f}"
        _log(
            f"id={self._id} transport={self._transport} voice={self.voice}"
            f" characters={self.characters} first_audio_ms={first_audio}"
            f" audio_seconds={self._seconds:.2f} outcome={outcome}"
            + (f" code={code}" if code else "")
            + (" underrun=true" if self._underrun else "")
        )
        self._on_end(self)

    def _count(self, outcome: Outcome) -> None:
        metrics = self._metrics
        metrics.requests[self._transport, outcome].inc()
        if outcome not in ("invalid", "overloaded"):
            metrics.input_characters.inc(self.characters)
        if self._seconds and outcome in ("stop", "length", "guard"):
            metrics.real_time_factor.observe((time.monotonic() - self.began) / self._seconds)
        if self.utterance:
            for reason in self.utterance.guard_stops:
                metrics.guard_stops[reason].inc()
            if self.utterance.queue_seconds is not None:
                metrics.queue_seconds.observe(self.utterance.queue_seconds)


def _log(line: str) -> None:
    """As `logging` would write it, which costs more than all the rest of a refusal."""
    now = time.time()
    stamp = time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(now))
    with contextlib.suppress(OSError):  # a full disk or a closed pipe must fail no request
        sys.stderr.write(f"{stamp},{int(now % 1 * 1000):03} INFO {line}\n")
