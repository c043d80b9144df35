"""`POST /v1/audio/speech`: text goes in, and audio comes out as soon as it exists."""

import base64
import json
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any
from urllib.parse import quote

from fastapi import APIRouter, Request, Response

from motet.audio.formats import FORMATS, content_type
from motet.errors import RequestError
from motet.server.bodies import read_json
from motet.server.connection import connection_of
from motet.server.errors import describe, documented
from motet.server.openai.ignored import ignored_fields_header
from motet.server.replies import AudioReply
from motet.server.request_metrics import RequestMetrics
from motet.server.state import server_of
from motet.speech.events import Audio, Done, Event, Words
from motet.speech.output import Output
from motet.speech.request import SpeechRequest

PATH = "/v1/audio/speech"

_MEDIA_TYPES = [*(content_type(name, 0).partition(";")[0] for name in FORMATS), "text/event-stream"]
_HEADERS = {
    "X-Request-Id": "The caller's, or a new one.",
    "X-Model": "The checkpoint that speaks; in a dialogue, that of the first turn.",
    "X-Voice": "The voice that was used, `inline` for a clip in the request, or `none`.",
    "X-Seed": "The seed that was used.",
    "X-Sample-Rate": "In Hz.",
    "X-Channels": "1.",
    "X-Bit-Depth": "16, for `pcm` and `wav`.",
    "X-Ignored-Fields": "Up to 16 fields that had no effect, percent-encoded.",
    "X-Finish-Reason": "`stop`, `length` or `guard`. Only with a whole file.",
    "X-Prompt-Tokens": "Prompt positions. Only with a whole file.",
    "X-Completion-Tokens": "Autoregressive steps. Only with a whole file.",
}
_AUDIO: dict[str, Any] = {
    "description": "The audio, as bytes or inside server-sent events.",
    "content": {media_type: {} for media_type in _MEDIA_TYPES},
    "headers": {
        name: {"description": meaning, "schema": {"type": "string"}}
        for name, meaning in _HEADERS.items()
    },
}
BODY = {
    "schema": SpeechRequest.model_json_schema(ref_template="#/components/schemas/{model}"),
    "example": {"input": "Your table is ready.", "voice": "default", "response_format": "wav"},
}

router = APIRouter(tags=["Speech"])


@router.post(
    PATH,
    operation_id="create_speech",
    response_class=Response,
    responses={200: _AUDIO, **documented(400, 401, 403, 413, 500, 503)},
    # The body is read here, within its limits, so FastAPI has to be told what it holds.
    openapi_extra={"requestBody": {"required": True, "content": {"application/json": BODY}}},
)
async def create_speech(request: Request) -> Response:
    """The response starts with the first audio, so bad input and overload get real status codes.

    A later failure breaks the connection. Closing the connection cancels the request.
    """
    server = server_of(request)
    with ExitStack() as stack:
        request_metrics = stack.enter_context(server.track("http", request.state.request_id))
        server.check_open()
        server.speech.check_room()  # before the body is read, so that a refusal costs little
        asked = SpeechRequest.parse(await read_json(request))
        request_metrics.begin(asked.text)
        resolved = await server.speech.resolve(asked)
        connection_of(request.scope).release_input()  # the resolved request holds no clip
        utterance = server.speech.speak(resolved, asked.text, paced=asked.is_streamed)
        output = server.speech.output(utterance, "stream" if asked.is_streamed else "file")
        reply = EventStream if asked.stream_format == "sse" else ByteStream
        stack.pop_all()  # from here on, the reply ends the request
        return reply(output, request_metrics, resolved.checkpoint.name)


class ByteStream(AudioReply):
    def __init__(self, output: Output, request_metrics: RequestMetrics, model: str) -> None:
        super().__init__(output, request_metrics)
        self._model = model

    def reply_headers(self, first_body: bytes) -> Mapping[str, object]:
        utterance, spec = self.output.utterance, self.output.spec
        headers = {
            **super().reply_headers(first_body),
            "x-model": quote(self._model),
            "x-voice": quote(utterance.resolved.voice),
            "x-seed": utterance.seed,
            "x-sample-rate": spec.sample_rate,
            "x-channels": 1,
            **ignored_fields_header(utterance.resolved.ignored),
        }
        if spec.format in ("pcm", "wav"):
            headers["x-bit-depth"] = 16
        if not utterance.paced:
            headers["content-length"] = len(first_body)
            headers["x-finish-reason"] = utterance.finish_reason
            headers["x-prompt-tokens"] = utterance.usage.input_tokens
            headers["x-completion-tokens"] = utterance.usage.output_tokens
        return headers


class EventStream(ByteStream):
    """Sends the audio as server-sent events."""

    def reply_headers(self, first_body: bytes) -> Mapping[str, object]:
        return {**super().reply_headers(first_body), "content-type": "text/event-stream"}

    def translate(self, event: Event) -> bytes:
        match event:
            case Audio():
                delta = b'data: {"type":"speech.audio.delta","audio":"%b"}\n\n'
                return delta % base64.b64encode(event.data)
            case Words():
                return _event("timestamps", timestamps=event.as_dicts())
            case Done():
                usage = event.usage.as_dict()
                return _event("done", finish_reason=event.finish_reason, usage=usage)
        return b""

    def translate_error(self, error: RequestError) -> bytes:
        return _event("error", error=describe(error).model_dump())


def _event(kind: str, **fields: object) -> bytes:
    event = json.dumps({"type": f"speech.audio.{kind}", **fields}, separators=(",", ":"))
    return f"data: {event}\n\n".encode()
