"""`/v1/audio/speech/stream`: text in piece by piece, audio out in binary frames."""

import asyncio
from typing import Any

from fastapi import APIRouter, WebSocket
from pydantic import BaseModel, ConfigDict, ValidationError
from starlette import status

from motet.errors import RequestError, explain, invalid
from motet.server.sockets.session import Interruption, Session, unknown_event
from motet.server.stream.turn import Config, Turn, error_event
from motet.speech.request import Options
from motet.text.segmenter import Segmenter
from motet.text.splitter import Granularity

CONFIG_SECONDS = 10.0
"""How long the first message may take."""
MAX_COMMITS = 1024
"""The most commits that may wait for their answer on one socket."""
MAX_IGNORED = 16
"""The most unknown fields of `input.text` that are named on one socket."""

_EVENTS = "session.config, input.text, input.commit, input.done, input.cancel, session.close"
_TEXT_EVENTS = ("input.text", "input.commit", "input.done")
_HEADERLESS = ("pcm", "mulaw", "alaw")


class _Delivery(BaseModel):
    """The fields that only this socket has."""

    model_config = ConfigDict(strict=True)

    stream_audio: bool | None = None
    split_granularity: Granularity | None = None


class StreamSession(Session[Turn]):
    AT_ONCE = 1

    _config: Config
    _writing: Turn | None = None
    """The utterance that has not had its `input.done`."""
    _closing = False
    _ignored: tuple[str, ...] = ()

    async def begin(self) -> bool:
        try:
            await self._configure(await self._first_message())
        except RequestError as error:
            self.channel.post(error_event(error, None))
            self.channel.close(status.WS_1008_POLICY_VIOLATION, "No valid session.config.")
            return False
        return True

    async def handle(self, message: dict[str, Any]) -> None:
        match message.get("type"):
            case "input.cancel":
                self._cancel_all()
            case _ if self._closing:
                raise RequestError("invalid_state", "Only input.cancel may follow session.close.")
            case "session.config":
                await self._configure(message)
            case "input.text":
                self._write(message.get("text"))
                self._name_ignored(message)
            case "input.commit":
                self._commit()
            case "input.done":
                self._turn().end()
                self._writing = None
            case "session.close":
                if self._writing in self.open:
                    self.cancel(self._writing)
                self._writing, self._closing = None, True
                self.spawn(self.close_when_done(status.WS_1000_NORMAL_CLOSURE))
            case other:
                raise unknown_event(other, _EVENTS)

    def interrupt(self, message: dict[str, Any]) -> Interruption:
        if message.get("type") != "input.cancel":
            return "wait"
        self._cancel_all()
        self.channel.skip_earlier(lambda earlier: earlier.get("type") in _TEXT_EVENTS)
        return "done"

    def refuse(self, error: RequestError, message: dict[str, Any]) -> None:
        self.channel.post(error_event(error, self._writing.index if self._writing else None))

    def _cancel_all(self) -> None:
        self.cancel(*self.open)
        self._writing = None
        self.channel.post({"type": "audio.cancelled", "next_utterance_index": self.started})

    def _name_ignored(self, message: dict[str, Any]) -> None:
        """Name each unknown field once, since a client sends the same ones with every word."""
        unknown = [name[:64] for name in message if name not in ("type", "text")]
        new = [name for name in unknown if name not in self._ignored]
        if new := new[: MAX_IGNORED - len(self._ignored)]:
            self._ignored += tuple(new)
            self.channel.post({"type": "input.ignored", "ignored_fields": new})

    async def _first_message(self) -> dict[str, Any]:
        try:
            async with asyncio.timeout(CONFIG_SECONDS):
                message = await self.channel.next_message()
        except TimeoutError:
            message = {}
        if message.get("type") != "session.config":
            problem = f"The first message must be session.config, within {CONFIG_SECONDS:.0f} s."
            raise RequestError("invalid_state", problem)
        return message

    async def _configure(self, message: dict[str, Any]) -> None:
        if self._writing:
            problem = "An utterance is open. Send input.done or input.cancel before session.config."
            raise RequestError("invalid_state", problem)
        fields = _config_fields(message)
        try:
            own = _Delivery(**{name: fields.pop(name, None) for name in _Delivery.model_fields})
        except ValidationError as error:
            raise explain(error) from None
        options = Options.parse(fields)
        resolved = await self.resolve(options)
        granularity = resolved.granularity(own.split_granularity)
        streamed = own.stream_audio
        if streamed is None:
            streamed = options.response_format in _HEADERLESS
        self.channel.connection.expect_bit_rate(options.bit_rate)
        self._config = Config(self.id, resolved, granularity, streamed)
        self.channel.post(
            {
                "type": "session.configured",
                "session_id": self.id,
                "response_format": options.response_format,
                "sample_rate": options.rate,
                "channels": options.channels,
                "stream_audio": streamed,
                "split_granularity": granularity,
                "ignored_fields": resolved.ignored_with(granularity),
            }
        )

    def _write(self, text: object) -> None:
        if text is None:
            raise RequestError("missing_parameter", "'text' is required.", "text")
        if not isinstance(text, str):
            raise invalid("text", "it should be a string")
        if text:
            config = self._config
            reader = self._writing or Segmenter(config.resolved.text_rules, config.granularity)
            self.check_length(reader.would_add(text), "text")
            self._turn().write(text)

    def _commit(self) -> None:
        if sum(turn.commits_waiting for turn in self.open) >= MAX_COMMITS:
            raise RequestError(
                "overloaded",
                f"This socket has {MAX_COMMITS:,} commits waiting. Wait for their answers.",
            )
        self._turn().commit()

    def _turn(self) -> Turn:
        if not self._writing:
            self.check_room()
            self._writing = Turn(self.server, self.channel, self._config, self.started)
            self.start(self._writing)
        return self._writing


def _config_fields(message: dict[str, Any]) -> dict[str, Any]:
    """Return a config's fields, which stand in the message itself or under `session`."""
    fields = {name: value for name, value in message.items() if value is not None}
    nested = fields.pop("session", {})
    if not isinstance(nested, dict):
        raise invalid("session", "it should be an object")
    del fields["type"]
    for name, value in nested.items():
        if value is not None and fields.setdefault(name, value) != value:
            raise invalid(name, "'session' gives it a second, different value")
    return fields


router = APIRouter()


@router.websocket("/v1/audio/speech/stream")
async def stream_socket(websocket: WebSocket) -> None:
    await StreamSession(websocket).serve()
