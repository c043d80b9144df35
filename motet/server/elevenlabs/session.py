"""ElevenLabs' sockets: `multi-stream-input`, and `stream-input` with its single context."""

import base64
from typing import Any

from fastapi import APIRouter, WebSocket
from starlette import status

from motet.errors import RequestError
from motet.server.dialects import audio_pieces, unusual_finish, validate
from motet.server.elevenlabs.characters import Alignment, SocketAlignment
from motet.server.elevenlabs.schema import PREFIX, Body, Query, SocketMessage
from motet.server.errors import describe
from motet.server.sockets.contexts import ContextSession, Message, context_id
from motet.speech.events import Audio, Done, Event, Words


class _Messages:
    """Translates the events of one turn."""

    def __init__(self, id: str | None, query: Query) -> None:
        self._id = id
        self._alignment = SocketAlignment(from_start=query.sync_alignment)

    def translate(self, event: Event) -> list[Message]:
        match event:
            case Audio():
                pieces = audio_pieces(event.data)
                return [self._partial(base64.b64encode(piece), None) for piece in pieces]
            case Words():
                return [self._partial(None, self._alignment.of(event))]
            case Done():
                return [{**_final(self._id), **unusual_finish(event)}]
        return []

    def _partial(self, audio: bytes | None, alignment: Alignment | None) -> Message:
        return {
            "contextId": self._id,
            "audio": audio,
            "alignment": alignment,
            "normalizedAlignment": alignment,
            "isFinal": None,
        }


def _final(id: str | None) -> Message:
    """Return the last message. It has no audio or times, because Pipecat would drop them."""
    return {"contextId": id, "audio": None, "isFinal": True}


class MultiStreamSession(ContextSession):
    TRANSPORT = "elevenlabs"

    _query: Query
    _closing = False

    def __init__(self, websocket: WebSocket) -> None:
        super().__init__(websocket)
        self._voice: str = websocket.path_params["voice"]

    async def serve(self) -> None:
        """Refuse a wrong voice or format at the handshake, as Pipecat reads no errors later."""
        speech = self.server.speech
        try:
            self._query = validate(Query, dict(self._websocket.query_params))
            translation = Body().translate(self._voice, self._query, timed=True)
            await translation.resolve(speech.resolve, speech)
        except RequestError as error:
            self.track().fail(error)
            raise
        await super().serve()

    async def handle(self, message: dict[str, Any]) -> None:
        given = validate(SocketMessage, message)
        await self._take_text(given.context_id, given)
        if given.close_context and (context := self.find(given.context_id)):
            if context.ended:  # Pipecat closes every turn, and closes it again to interrupt it
                self.cancel(context)
                self.channel.post(_final(context.id))
            else:
                context.end()
        if given.close_socket:
            self._finish()

    def refuse(self, error: RequestError, message: dict[str, Any]) -> None:
        self.fail_context(error, context_id(message), more_text=False)

    def report(self, error: RequestError, id: str | None, more_text: bool) -> None:
        """Send the error. The id stays usable, since Pipecat reopens it for the rest of a turn."""
        message = describe(error).message
        self.channel.post(
            {"contextId": id, "error": error.code, "message": message, "isFinal": True}
        )

    async def _take_text(self, id: str | None, given: SocketMessage) -> None:
        context = self.find(id)
        if given.text and not self._closing:  # an empty text only keeps the socket alive
            if not context or context.ended:
                speech = await self.settle(given.translate(self._voice, self._query, timed=True))
                context = self.begin_turn(id, speech, _Messages(id, self._query))
            context.write(given.text, "text")
        if context and (given.flush or self._query.auto_mode):
            context.flush()

    def _finish(self) -> None:
        """Speak all that has been sent, and then close the socket."""
        if not self._closing:
            self._closing = True
            for context in self.open:
                context.end()
            self.spawn(self.close_when_done(status.WS_1000_NORMAL_CLOSURE))


class SingleStreamSession(MultiStreamSession):
    """The socket ends with its context. The SDK reads until then, and raises unless it is 1000."""

    async def handle(self, message: dict[str, Any]) -> None:
        given = validate(SocketMessage, message)
        await self._take_text(None, given)
        if given.text == "" and not given.flush:
            if not self.started and not self._closing:
                self.channel.post(_final(None))
            self._finish()

    def refuse(self, error: RequestError, message: dict[str, Any]) -> None:
        self.fail_context(error, None, more_text=False)

    def report(self, error: RequestError, id: str | None, more_text: bool) -> None:
        super().report(error, id, more_text)
        self._closing = True
        self.channel.close(status.WS_1011_INTERNAL_ERROR, error.code)


router = APIRouter(prefix=PREFIX)


@router.websocket("/multi-stream-input")
async def multi_stream_socket(websocket: WebSocket) -> None:
    await MultiStreamSession(websocket).serve()


@router.websocket("/stream-input")
async def single_stream_socket(websocket: WebSocket) -> None:
    await SingleStreamSession(websocket).serve()
