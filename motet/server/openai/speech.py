"""`POST /v1/audio/speech`: text in, and audio out as soon as it exists."""

import time

from starlette.types import Receive, Scope, Send

from motet.audio.encoder import Encoder
from motet.errors import FULL, RequestError
from motet.server.bodies import parse_json, read_body
from motet.server.errors import error_response
from motet.server.openai.replies import reply_to
from motet.server.request_metrics import RequestMetrics
from motet.server.state import ServerState
from motet.speech.request import SpeechRequest

PATH = "/v1/audio/speech"

_FULL = RequestError("overloaded", FULL)
_FULL_RESPONSE = error_response(_FULL)


class SpeechEndpoint:
    """Plain ASGI: every chunk of every stream wakes each layer that stands around this one."""

    def __init__(self, server: ServerState) -> None:
        self._server = server

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        server = self._server
        try:
            with server.track("http", scope["state"]["request_id"]) as request_metrics:
                server.check_open()
                if server.engine.full:  # before the body is read: a refusal must cost little
                    request_metrics.fail(_FULL)
                    await _FULL_RESPONSE(scope, receive, send)
                    return
                asked = SpeechRequest.parse(parse_json(await read_body(scope, receive)))
                await self._speak(asked, request_metrics, scope, send)
        except RequestError as error:
            error.__traceback__ = None  # a cycle through its frames, which a flood would pile up
            await error_response(error)(scope, receive, send)

    async def _speak(
        self, asked: SpeechRequest, request_metrics: RequestMetrics, scope: Scope, send: Send
    ) -> None:
        speech, model = self._server.speech, self._server.engine.name
        request_metrics.began = time.monotonic()
        request_metrics.characters, request_metrics.paced = len(asked.input), asked.stream
        resolved = await speech.resolve(asked)
        request_metrics.voice = resolved.voice
        encoder = Encoder(
            asked.response_format, speech.capabilities.sample_rate, asked.rate, asked.speed
        )
        with speech.speak(resolved, asked.input, paced=asked.stream) as utterance:
            request_metrics.utterance = utterance
            reply = reply_to(asked)(
                scope, send, model, resolved, utterance, encoder, request_metrics
            )
            try:
                async for event in utterance:
                    if isinstance(event, bytes):
                        await reply.write(await encoder.encode(event))
            except RequestError as error:
                request_metrics.fail(error)
                await reply.fail(error)
            await reply.write(await encoder.finish())
            await reply.end()
            request_metrics.end(utterance.finish_reason)
