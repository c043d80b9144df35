"""`POST /v1/audio/speech`: text in, and audio out as soon as it exists."""

import time

from fastapi import APIRouter, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from motet.errors import RequestError
from motet.server.bodies import parse_json, read_body
from motet.server.errors import documented
from motet.server.record import Record
from motet.server.replies import reply_to
from motet.server.service import Service, service_of
from motet.speech.formats import FORMATS, Encoder, content_type
from motet.speech.options import SpeechRequest

router = APIRouter(tags=["Speech"])

_AUDIO = {content_type(format, 0).partition(";")[0] for format in FORMATS}
_EXAMPLE = {"input": "Your table is ready.", "voice": "default", "response_format": "wav"}


@router.post(
    "/v1/audio/speech",
    response_class=Response,
    responses={
        200: {
            "description": "The audio, as bytes or inside server-sent events.",
            "content": {media_type: {} for media_type in [*sorted(_AUDIO), "text/event-stream"]},
        },
        **documented(400, 401, 403, 413, 500, 503),
    },
    openapi_extra={
        "requestBody": {
            "required": True,
            "content": {
                "application/json": {
                    "schema": SpeechRequest.model_json_schema(),
                    "example": _EXAMPLE,
                }
            },
        }
    },
)
async def create_speech() -> Response:
    """Speak a text.

    The status line waits for the first audio, so bad input and overload have real status codes.
    A later failure breaks the connection. Closing the connection cancels the request.
    """
    return _Speech()


class _Speech(Response):
    """Does its work while it is sent, so that one block holds the slot from first to last."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = Request(scope, receive)
        service = service_of(request)
        with service.record("http", request.state.request_id) as record:
            service.check_open()
            if service.engine.full:  # before the body is read: a refusal must cost little
                raise RequestError("overloaded", "The server is full. Try again shortly.")
            body = await read_body(request)
            record.began = time.monotonic()
            await _speak(service, SpeechRequest.parse(parse_json(body)), record, scope, send)


async def _speak(
    service: Service, asked: SpeechRequest, record: Record, scope: Scope, send: Send
) -> None:
    speaker = service.speaker
    record.characters, record.paced = len(asked.input), asked.stream
    plan = await speaker.plan(asked)
    record.voice = plan.voice
    encoder = Encoder(asked.response_format, speaker.card.sample_rate, asked.rate, asked.speed)
    with speaker.speak(plan, asked.input, paced=asked.stream) as utterance:
        record.utterance = utterance
        reply = reply_to(asked)(scope, send, service.engine.name, plan, utterance, encoder, record)
        try:
            async for event in utterance:
                if isinstance(event, bytes):
                    await reply.write(await encoder.encode(event))
        except RequestError as error:
            record.fail(error)
            await reply.fail(error)
        await reply.write(await encoder.finish())
        await reply.end()
        record.end(utterance.finish_reason)
