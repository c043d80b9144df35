"""`POST /v1/audio/speech`: text in, and audio out as soon as it exists."""

import time

from starlette.types import Receive, Scope, Send

from motet.audio.encoder import Encoder
from motet.errors import FULL, RequestError
from motet.server.bodies import parse_json, read_body
from motet.server.errors import error_response
from motet.server.openai.replies import reply_to
from motet.server.request_metrics import Record
from motet.server.state import Service
from motet.speech.request import SpeechRequest

PATH = "/v1/audio/speech"

_FULL = RequestError("overloaded", FULL)
_FULL_RESPONSE = error_response(_FULL)


class SpeechEndpoint:
    """Plain ASGI: every chunk of every stream wakes each layer that stands around this one."""

    def __init__(self, service: Service) -> None:
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service = self._service
        try:
            with service.record("http", scope["state"]["request_id"]) as record:
                service.check_open()
                if service.engine.full:  # before the body is read: a refusal must cost little
                    record.fail(_FULL)
                    await _FULL_RESPONSE(scope, receive, send)
                    return
                asked = SpeechRequest.parse(parse_json(await read_body(scope, receive)))
                await self._speak(asked, record, scope, send)
        except RequestError as error:
            error.__traceback__ = None  # a cycle through its frames, which a flood would pile up
            await error_response(error)(scope, receive, send)

    async def _speak(self, asked: SpeechRequest, record: Record, scope: Scope, send: Send) -> None:
        speaker, model = self._service.speaker, self._service.engine.name
        record.began = time.monotonic()
        record.characters, record.paced = len(asked.input), asked.stream
        plan = await speaker.plan(asked)
        record.voice = plan.voice
        encoder = Encoder(asked.response_format, speaker.card.sample_rate, asked.rate, asked.speed)
        with speaker.speak(plan, asked.input, paced=asked.stream) as utterance:
            record.utterance = utterance
            reply = reply_to(asked)(scope, send, model, plan, utterance, encoder, record)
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
