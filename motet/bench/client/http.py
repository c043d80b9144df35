"""OpenAI's speech route over HTTP/1.1: a byte stream, server-sent events or a whole file."""

import re
from collections.abc import Mapping

import httptools

from motet.bench.client.connection import Connection, parse_event
from motet.bench.listener import Listener
from motet.bench.target import SPEECH_ROUTE, Target
from motet.bench.workload import Request

_NOT_PCM = re.compile(r"text/|json|mpeg|mp3|ogg|opus|aac|flac|pcm[ua]")


class HttpConnection(Connection):
    """Speaks HTTP/1.1. The `on_` methods are the parser's callbacks."""

    _reply: "Reply"

    def __init__(self, target: Target, listener: Listener) -> None:
        super().__init__(target, listener)
        self._parser = httptools.HttpResponseParser(self)
        self._headers: dict[str, str] = {}
        self._expects_events = False
        self._ends_by_closing = False
        head = [
            f"POST {target.root}{SPEECH_ROUTE} HTTP/1.1",
            f"Host: {target.authority}",
            *(f"{name}: {value}" for name, value in target.headers.items()),
            "Content-Type: application/json",
            "Content-Length: ",
        ]
        self._head = "\r\n".join(head).encode()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._ends_by_closing and exc is None:
            self._answered.set()
        super().connection_lost(exc)

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.decode("latin-1").lower()] = value.decode("latin-1")

    def on_headers_complete(self) -> None:
        self._ends_by_closing = not self._headers.keys() & {"content-length", "transfer-encoding"}
        status = self._parser.get_status_code()
        self._reply = Reply(self._listener, status, self._headers, self._expects_events)

    def on_body(self, data: bytes) -> None:
        self._reply.feed(data, self._read_at)

    def on_message_complete(self) -> None:
        self._answered.set()
        if not self._parser.should_keep_alive():
            self.close()

    async def _send(self, request: Request) -> None:
        self._headers = {}
        self._expects_events = request.fields.get("stream_format") == "sse"
        body = request.encode({"input": " ".join(request.sentences), **request.fields})
        self._transport.write(b"%b%d\r\n\r\n%b" % (self._head, len(body), body))

    def _receive(self, data: bytes) -> None:
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserError as error:
            self._break(f"the answer cannot be read: {error.__context__ or error}")


class Reply:
    """Takes the audio out of one response's body. `headers` has its names in lower case."""

    def __init__(
        self, listener: Listener, status: int, headers: Mapping[str, str], expects_events: bool
    ) -> None:
        self._listener = listener
        self._is_error = status != 200
        self._has_events = expects_events
        self._partial_line = b""
        content_type = headers.get("content-type", "")
        if self._is_error:
            listener.fail(str(status))
        elif expects_events:
            if "event-stream" not in content_type:
                listener.fail("not_sse", content_type)
        elif listener.format in ("pcm", "wav") and _NOT_PCM.search(content_type):
            listener.fail("not_pcm", content_type)  # Any bytes would pass for loud samples.
        stated = (
            f"rate={headers.get('x-sample-rate')} channels={headers.get('x-channels')} "
            f"{content_type}"
        )
        rate = re.search(r"rate=([1-9]\d{3,})", stated)
        channels = re.search(r"channels=([1-9])", stated)
        listener.on_start(int(rate[1]) if rate else None, int(channels[1]) if channels else 1)

    def feed(self, data: bytes, now: float) -> None:
        outcome = self._listener.outcome
        if self._is_error:
            outcome.detail = outcome.detail or data[:300].decode(errors="replace")
        elif not self._has_events:
            self._listener.on_audio(data, now)
        elif not outcome.failure:
            data, start = self._partial_line + data, 0
            while (end := data.find(b"\n", start)) >= 0:  # `split` is ten times slower
                if data.startswith((b"data: {", b"data:{"), start):
                    self._on_event(data[start + len(b"data:") : end], now)
                start = end + 1
            self._partial_line = data[start:]

    def _on_event(self, text: bytes, now: float) -> None:
        match parse_event(text):
            case {"type": "speech.audio.delta", "audio": audio}:
                self._listener.on_base64(audio, now)
            case {"type": "speech.audio.error", "error": error}:
                self._listener.on_error(str(error.get("code")), str(error.get("message")))
