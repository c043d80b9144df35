"""The three ways that audio leaves over HTTP: a byte stream, server-sent events, a whole file."""

import base64
import json
from dataclasses import dataclass, field
from typing import NoReturn
from urllib.parse import quote

from starlette.types import Scope, Send

from motet.audio.encoder import Encoder
from motet.audio.formats import content_type
from motet.errors import RequestError
from motet.server.connection import connection_of
from motet.server.errors import describe
from motet.server.request_metrics import RequestMetrics
from motet.speech.request import SpeechRequest
from motet.speech.resolved import ResolvedRequest
from motet.speech.utterance import Utterance

_MAX_IGNORED = 16
_MAX_NAME = 64


@dataclass
class ByteStream:
    """The status line waits for the first audio."""

    scope: Scope
    send: Send
    model: str
    resolved: ResolvedRequest
    utterance: Utterance
    encoder: Encoder
    request_metrics: RequestMetrics
    started: bool = False
    seconds: float = 0.0

    async def write(self, audio: bytes) -> None:
        if audio:
            self.request_metrics.audio(self.encoder.seconds - self.seconds)
            self.seconds = self.encoder.seconds
            await self._deliver(audio)

    async def end(self) -> None:
        await self._body(b"", more=False)

    async def fail(self, error: RequestError) -> NoReturn:
        """Once 200 has been said, only a broken connection tells every client of a failure."""
        if not self.started:
            raise error
        await connection_of(self.scope).drop()

    async def _deliver(self, audio: bytes) -> None:
        await self._body(audio)

    async def _body(self, data: bytes, more: bool = True) -> None:
        if not self.started:
            self.started = True
            headers = [
                (name.encode(), str(value).encode()) for name, value in self._headers().items()
            ]
            await self.send({"type": "http.response.start", "status": 200, "headers": headers})
        waits = connection_of(self.scope).congested
        await self.send({"type": "http.response.body", "body": data, "more_body": more})
        if waits:
            self.request_metrics.rest()

    def _headers(self) -> dict[str, object]:
        format, rate = self.encoder.format, self.encoder.sample_rate
        headers: dict[str, object] = {
            "content-type": content_type(format, rate),
            "cache-control": "no-store",
            "x-accel-buffering": "no",
            "x-model": quote(self.model),
            "x-voice": quote(self.resolved.voice),
            "x-seed": self.utterance.seed,
            "x-sample-rate": rate,
            "x-channels": 1,
        }
        if format in ("pcm", "wav"):
            headers["x-bit-depth"] = 16
        if ignored := self.resolved.ignored[:_MAX_IGNORED]:
            names = (quote(name[:_MAX_NAME], safe="") for name in ignored)
            headers["x-ignored-fields"] = ",".join(names)
        return headers


class EventStream(ByteStream):
    async def end(self) -> None:
        spent, made = self.utterance.input_tokens, self.utterance.output_tokens
        usage = {"input_tokens": spent, "output_tokens": made, "total_tokens": spent + made}
        reason = self.utterance.finish_reason
        await self._body(_event("done", finish_reason=reason, usage=usage), more=False)

    async def fail(self, error: RequestError) -> NoReturn:
        if self.started:  # and the connection still breaks: some clients skip unknown events
            await self._body(_event("error", error=describe(error).model_dump()))
        await super().fail(error)

    async def _deliver(self, audio: bytes) -> None:
        delta = b'data: {"type":"speech.audio.delta","audio":"%b"}\n\n'
        await self._body(delta % base64.b64encode(audio))

    def _headers(self) -> dict[str, object]:
        return super()._headers() | {"content-type": "text/event-stream"}


@dataclass
class WholeFile(ByteStream):
    pieces: list[bytes] = field(default_factory=list)

    async def end(self) -> None:
        if header := self.encoder.exact_header():
            self.pieces[0] = header + self.pieces[0][len(header) :]
        for piece in self.pieces:
            await self._body(piece)
        await super().end()

    async def _deliver(self, audio: bytes) -> None:
        self.pieces.append(audio)

    def _headers(self) -> dict[str, object]:
        return super()._headers() | {
            "content-length": sum(map(len, self.pieces)),
            "x-finish-reason": self.utterance.finish_reason,
            "x-prompt-tokens": self.utterance.input_tokens,
            "x-completion-tokens": self.utterance.output_tokens,
        }


def reply_to(asked: SpeechRequest) -> type[ByteStream]:
    if not asked.stream:
        return WholeFile
    return EventStream if asked.stream_format == "sse" else ByteStream


def _event(kind: str, **fields: object) -> bytes:
    event = json.dumps({"type": f"speech.audio.{kind}", **fields}, separators=(",", ":"))
    return f"data: {event}\n\n".encode()
