"""Cartesia's HTTP routes for speech: plain bytes, and server-sent events."""

from collections.abc import Iterable

import pydantic_core
from fastapi import APIRouter, Request, Response

from motet.errors import RequestError
from motet.server.cartesia.messages import Messages, error_message
from motet.server.cartesia.schema import Generation
from motet.server.dialects import VendorReply, admit, speak_whole, validate
from motet.server.request_metrics import RequestMetrics
from motet.server.sockets.contexts import Message
from motet.server.state import server_of
from motet.speech.events import Event
from motet.speech.output import Output

router = APIRouter(include_in_schema=False)


@router.post("/tts/bytes")
async def speak_bytes(request: Request) -> Response:
    async with admit(request, "cartesia") as (body, request_metrics):
        output = await _speak(request, validate(Generation, body), request_metrics, False)
        return VendorReply(output, request_metrics)


@router.post("/tts/sse")
async def speak_events(request: Request) -> Response:
    async with admit(request, "cartesia") as (body, request_metrics):
        asked = validate(Generation, body)
        output = await _speak(request, asked, request_metrics, True)
        return _EventStream(output, request_metrics, asked.context_id, request.state.request_id)


async def _speak(
    request: Request, asked: Generation, request_metrics: RequestMetrics, in_messages: bool
) -> Output:
    speech = server_of(request).speech
    translation = await asked.translate(speech, in_messages)
    return await speak_whole(speech, asked.transcript, translation, request_metrics)


class _EventStream(VendorReply):
    """Sends server-sent events. There is no `[DONE]`, since the SDK parses every event as JSON."""

    MEDIA_TYPE = "text/event-stream"

    def __init__(
        self, output: Output, metrics: RequestMetrics, context_id: str | None, request_id: str
    ) -> None:
        super().__init__(output, metrics)
        self._context_id, self._request_id = context_id or request_id, request_id
        self._messages = Messages(self._context_id)

    def translate(self, event: Event) -> bytes:
        return _as_events(self._messages.translate(event))

    def translate_error(self, error: RequestError) -> bytes:
        return _as_events([error_message(error, self._context_id, self._request_id)])


def _as_events(messages: Iterable[Message]) -> bytes:
    return b"".join(b"data: %b\n\n" % pydantic_core.to_json(message) for message in messages)
