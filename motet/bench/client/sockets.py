"""The three WebSocket protocols: motet's stream socket, OpenAI's Realtime and Cartesia's."""

import asyncio
import time
from abc import abstractmethod
from collections import deque
from dataclasses import dataclass, field
from typing import Any, ClassVar

from pydantic_core import to_json
from websockets.client import ClientProtocol
from websockets.frames import Frame, Opcode
from websockets.http11 import Response
from websockets.uri import parse_uri

from motet.bench.client.connection import Connection, parse_event
from motet.bench.listener import Listener
from motet.bench.target import Target
from motet.bench.workload import Request
from motet.errors import MotetError


class SocketConnection(Connection):
    """Sends a text piece by piece, as an agent sends an LLM's answer. It stays open for more."""

    ROUTE: ClassVar[str]
    FORMATS: ClassVar[dict[str, str] | None] = None
    """The protocol's name for each format that it has. With None, it has all of motet's."""

    def __init__(self, target: Target, listener: Listener) -> None:
        super().__init__(target, listener)
        uri = f"{'wss' if target.tls else 'ws'}://{target.authority}{target.root}{self.ROUTE}"
        self._protocol = ClientProtocol(parse_uri(uri), max_size=None)
        self._opened: asyncio.Event | None = None
        self._fragments: list[Frame] = []
        self._configured_for: object = None

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._opened:
            self._opened.set()

    @abstractmethod
    def _begin_turn(self, request: Request) -> None: ...

    @abstractmethod
    def _write(self, text: str, ends_sentence: bool) -> None: ...

    @abstractmethod
    def _end_turn(self) -> None: ...

    @abstractmethod
    def _on_message(self, message: dict[str, Any]) -> None: ...

    async def _send(self, request: Request) -> None:
        if self._opened is None:
            await self._open()
        self._begin_turn(request)
        kind, outcome = request.kind, self._listener.outcome
        for index, sentence in enumerate(request.sentences):
            pieces = [sentence] if kind.by_sentence else sentence.split()
            for number, piece in enumerate(pieces, 1):
                if kind.words_per_second:
                    paused_at = time.monotonic()
                    await asyncio.sleep(len(piece.split()) / kind.words_per_second)
                    if index == 0:  # The clock starts when the first sentence is complete.
                        outcome.due += time.monotonic() - paused_at
                ends_sentence = number == len(pieces)
                ends_text = ends_sentence and index == len(request.sentences) - 1
                self._write(piece if ends_text else piece + " ", ends_sentence)
        self._end_turn()

    async def _open(self) -> None:
        self._opened = asyncio.Event()
        handshake = self._protocol.connect()
        handshake.headers.update(self._target.headers)
        self._protocol.send_request(handshake)
        self._flush()
        await self._opened.wait()

    def _needs_configuring(self, request: Request) -> bool:
        """Whether the request's settings differ from those of the socket's previous turn."""
        previous, self._configured_for = self._configured_for, (request.fields, request.take)
        return previous != self._configured_for

    def _format_name(self, request: Request) -> str:
        names = self.FORMATS or {request.format: request.format}
        if request.format not in names:
            raise MotetError(
                f"@{request.kind.transport} has no {request.format}. Use {', '.join(names)}."
            )
        return names[request.format]

    def _post(self, message: dict[str, Any] | bytes) -> None:
        if not self._transport.is_closing():
            text = message if isinstance(message, bytes) else to_json(message)
            self._protocol.send_text(text)
            self._flush()

    def _flush(self) -> None:
        for data in self._protocol.data_to_send():
            if data and not self._transport.is_closing():
                self._transport.write(data)

    def _receive(self, data: bytes) -> None:
        self._protocol.receive_data(data)
        for event in self._protocol.events_received():
            if isinstance(event, Frame):
                self._on_frame(event)
            elif isinstance(event, Response):
                self._on_handshake(event)
        if problem := self._protocol.handshake_exc or self._protocol.parser_exc:
            self._break(str(problem))
        self._flush()  # the answers to pings

    def _on_handshake(self, response: Response) -> None:
        if response.status_code != 101:
            detail = bytes(response.body[:300]).decode(errors="replace")
            self._listener.fail(str(response.status_code), detail)
        elif self._opened and not self._protocol.handshake_exc:
            self._opened.set()

    def _on_frame(self, frame: Frame) -> None:
        if frame.opcode is Opcode.CLOSE:
            self._break(f"the server closed the socket: {self._protocol.close_rcvd}")
        elif frame.opcode not in (Opcode.PING, Opcode.PONG):
            self._fragments.append(frame)
            if frame.fin:
                fragments, self._fragments = self._fragments, []
                data = b"".join(fragment.data for fragment in fragments)
                if fragments[0].opcode is Opcode.BINARY:
                    self._listener.on_audio(data, self._read_at)
                else:
                    self._on_message(parse_event(data))

    def _on_error(self, code: object, message: object) -> None:
        """Fail the turn and close the socket, so that its rest cannot reach the next turn."""
        if not self._answered.is_set():
            self._listener.on_error(str(code), str(message))
        self._break(str(message))


class StreamConnection(SocketConnection):
    ROUTE = "/v1/audio/speech/stream"

    def _begin_turn(self, request: Request) -> None:
        if self._needs_configuring(request):
            config = {"type": "session.config", "stream_audio": True, **request.fields}
            self._post(request.encode(config))

    def _write(self, text: str, ends_sentence: bool) -> None:
        self._post({"type": "input.text", "text": text})

    def _end_turn(self) -> None:
        self._post({"type": "input.done"})

    def _on_message(self, message: dict[str, Any]) -> None:
        match message["type"]:
            case "audio.start":
                self._listener.on_start(message["sample_rate"])
            case "session.done":
                self._answered.set()
            case "error":
                self._on_error(message["code"], message["message"])


@dataclass(slots=True)
class _RealtimeResponse:
    id: str
    unheard: list[str] = field(default_factory=list)
    done: bool = False


class RealtimeConnection(SocketConnection):
    """Each piece of text is a conversation item, and each sentence is a response."""

    ROUTE = "/v1/realtime"
    FORMATS: ClassVar = {"pcm": "audio/pcm", "mulaw": "audio/pcmu", "alaw": "audio/pcma"}

    _responses: deque[_RealtimeResponse]
    _sentences_left: int

    def _begin_turn(self, request: Request) -> None:
        self._responses, self._sentences_left = deque(), len(request.sentences)
        if self._needs_configuring(request):
            fields = dict(request.fields)
            fields.pop("response_format", None)
            output: dict[str, Any] = {
                name: fields.pop(name) for name in ("voice", "speed") if name in fields
            }
            output["format"] = {"type": self._format_name(request)}
            session = {
                "type": "realtime",
                "audio": {"output": output},
                "max_output_tokens": fields.pop("max_new_tokens", "inf"),
                "motet": fields,
            }
            self._post(request.encode({"type": "session.update", "session": session}))

    def _write(self, text: str, ends_sentence: bool) -> None:
        content = [{"type": "input_text", "text": text.rstrip()}]
        item = {"type": "message", "role": "user", "content": content}
        self._post({"type": "conversation.item.create", "item": item})
        if ends_sentence:
            self._post({"type": "response.create"})

    def _end_turn(self) -> None:
        """The protocol has no message for this. The turn ends with its last response."""

    def _on_message(self, message: dict[str, Any]) -> None:
        match message["type"]:
            case "response.output_audio.delta":
                self._response(message["response_id"]).unheard.append(message["delta"])
                self._play_in_order()
            case "response.created":
                self._responses.append(_RealtimeResponse(message["response"]["id"]))
            case "response.done" if message["response"]["status"] == "failed":
                error = message["response"]["status_details"]["error"]
                self._on_error(error["code"], error["message"])
            case "response.done":
                self._response(message["response"]["id"]).done = True
                self._play_in_order()
            case "error":
                self._on_error(message["error"]["code"], message["error"]["message"])

    def _response(self, id: str) -> _RealtimeResponse:
        return next(response for response in self._responses if response.id == id)

    def _play_in_order(self) -> None:
        """A later response may send audio early, but that cannot fill a gap in an earlier one."""
        while self._responses:
            first = self._responses[0]
            for audio in first.unheard:
                self._listener.on_base64(audio, self._read_at)
            first.unheard.clear()
            if not first.done:
                return
            self._responses.popleft()
            self._sentences_left -= 1
        if self._sentences_left == 0:
            self._answered.set()


class CartesiaConnection(SocketConnection):
    """Each turn is a context, and asks for word times as the agent frameworks do."""

    ROUTE = "/tts/websocket"
    FORMATS: ClassVar = {"pcm": "pcm_s16le", "mulaw": "pcm_mulaw", "alaw": "pcm_alaw"}

    _turns = 0
    _request: Request
    _context: dict[str, Any]
    """The fields that every message of the turn repeats."""
    _own_fields: dict[str, Any] | None
    """motet's own fields, which go with the turn's first message."""
    _has_word_times: bool

    def _begin_turn(self, request: Request) -> None:
        self._turns += 1
        fields = dict(request.fields)
        fields.pop("response_format", None)
        rate = fields.pop("sample_rate", 24_000 if request.format == "pcm" else 8000)
        encoding = self._format_name(request)
        self._context = {
            "context_id": f"turn-{self._turns}",
            "model_id": fields.pop("model", "sonic-3"),
            "voice": {"mode": "id", "id": fields.pop("voice", "default")},
            "output_format": {"container": "raw", "encoding": encoding, "sample_rate": rate},
            "add_timestamps": fields.pop("add_timestamps", True),
        }
        if "speed" in fields:
            self._context["generation_config"] = {"speed": fields.pop("speed")}
        if request.kind.by_sentence:
            self._context["max_buffer_delay_ms"] = 0
        self._request, self._own_fields, self._has_word_times = request, fields, False
        self._listener.on_start(rate)

    def _write(self, text: str, ends_sentence: bool) -> None:
        message = {**self._context, "transcript": text, "continue": True}
        own_fields, self._own_fields = self._own_fields, None
        self._post(self._request.encode(message | {"motet": own_fields}) if own_fields else message)

    def _end_turn(self) -> None:
        self._post({**self._context, "transcript": "", "continue": False})

    def _on_message(self, message: dict[str, Any]) -> None:
        match message["type"]:
            case "chunk":
                self._listener.on_base64(message["data"], self._read_at)
            case "timestamps":
                self._has_word_times = True
            case "done":
                if self._context["add_timestamps"] and not self._has_word_times:
                    self._listener.fail("no_word_times", "the context ended without word times")
                self._answered.set()
            case "error":
                refused = message.get("status_code") == 503
                self._on_error(503 if refused else message["error_code"], message["message"])
