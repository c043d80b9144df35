"""Sends an utterance's events as one HTTP response. A protocol's subclass says how they look."""

import time
from collections.abc import Mapping

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from motet.errors import RequestError
from motet.server.connection import connection_of
from motet.server.request_metrics import RequestMetrics
from motet.speech.events import Audio, Done, Event
from motet.speech.output import Output

_WRITE_BYTES = 1 << 18
"""A whole file is written in pieces, so that the connection never holds a second copy of it."""


class AudioReply(Response):
    """By itself, it sends the audio as plain bytes.

    The response starts with the first audio, so an early failure still gets a real HTTP status.
    """

    def __init__(self, output: Output, request_metrics: RequestMetrics) -> None:
        super().__init__()
        self.output = output
        self._request_metrics = request_metrics
        self._started = False
        request_metrics.watch(output)

    def reply_headers(self, first_body: bytes) -> Mapping[str, object]:
        """Return the headers. With the packaging `file`, the first body is all the audio."""
        return {
            "content-type": self.output.spec.content_type,
            "cache-control": "no-store",
            "x-accel-buffering": "no",
        }

    def translate(self, event: Event) -> bytes:
        """Return the bytes of the body for an event, which may be none."""
        return event.data if isinstance(event, Audio) else b""

    def translate_error(self, error: RequestError) -> bytes:
        """Return the last bytes of a body that has started and cannot be finished."""
        return b""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_metrics = self._request_metrics
        connection_of(scope).expect_bit_rate(self.output.spec.bit_rate)
        with request_metrics, self.output as output:
            try:
                async for event in output:
                    if isinstance(event, Audio):
                        request_metrics.count(event)
                    body, is_last = self.translate(event), isinstance(event, Done)
                    if is_last and output.utterance.paced and _takes_trailers(scope):
                        await self._write(scope, send, body, is_last=False)
                        await self._end_with_reason(scope)
                    elif body or is_last:
                        await self._write(scope, send, body, is_last)
            except RequestError as error:
                if not self._started:
                    raise
                request_metrics.fail(error)
                await self._write(scope, send, self.translate_error(error), is_last=False)
                # After a 200, only a broken connection tells every client of a failure.
                await connection_of(scope).drop()
            request_metrics.end(output.utterance.finish_reason)

    async def _end_with_reason(self, scope: Scope) -> None:
        if end := connection_of(scope).end_with_trailer:  # it is None once the client has left
            await end(b"x-finish-reason: %b" % self.output.utterance.finish_reason.encode())

    async def _write(self, scope: Scope, send: Send, body: bytes, is_last: bool) -> None:
        if not self._started:
            self._started = True
            headers = [(k.encode(), str(v).encode()) for k, v in self.reply_headers(body).items()]
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        reader_is_slow = connection_of(scope).congested
        for start in range(0, len(body) or 1, _WRITE_BYTES):
            end = start + _WRITE_BYTES
            more = not is_last or end < len(body)
            await send({"type": "http.response.body", "body": body[start:end], "more_body": more})
        if reader_is_slow:
            self.output.utterance.clock.excuse_gap(time.monotonic())


def _takes_trailers(scope: Scope) -> bool:
    """Return whether the client has sent `TE: trailers`. Some others would fail on a trailer."""
    return any(name == b"te" and b"trailers" in value.lower() for name, value in scope["headers"])
