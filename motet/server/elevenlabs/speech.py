"""ElevenLabs' HTTP routes for speech: whole or streamed, and with or without times."""

import base64

import pydantic_core
from fastapi import APIRouter, Request, Response

from motet.server.dialects import VendorReply, admit, audio_pieces, speak_whole, validate
from motet.server.elevenlabs.characters import Alignment, TextAlignment
from motet.server.elevenlabs.schema import PREFIX, Body, Query
from motet.server.request_metrics import RequestMetrics
from motet.server.state import server_of
from motet.speech.events import Audio, Done, Event
from motet.speech.output import Output, Packaging

router = APIRouter(prefix=PREFIX, include_in_schema=False)


@router.post("")
async def speak(request: Request) -> Response:
    return await _answer(request, "file", timed=False)


@router.post("/stream")
async def stream(request: Request) -> Response:
    return await _answer(request, "stream", timed=False)


@router.post("/with-timestamps")
async def speak_with_times(request: Request) -> Response:
    return await _answer(request, "file", timed=True)


@router.post("/stream/with-timestamps")
async def stream_with_times(request: Request) -> Response:
    return await _answer(request, "stream", timed=True)


async def _answer(request: Request, packaging: Packaging, timed: bool) -> Response:
    async with admit(request, "elevenlabs") as (fields, request_metrics):
        body, query = validate(Body, fields), validate(Query, dict(request.query_params))
        translation = body.translate(request.path_params["voice"], query, timed)
        speech = server_of(request).speech
        output = await speak_whole(speech, body.text, translation, request_metrics, packaging)
        if not timed:
            return VendorReply(output, request_metrics)
        reply = _TimedLines if packaging == "stream" else _TimedFile
        return reply(output, request_metrics, body.text or "")


class _TimedReply(VendorReply):
    MEDIA_TYPE = "application/json"

    def __init__(self, output: Output, request_metrics: RequestMetrics, text: str) -> None:
        super().__init__(output, request_metrics)
        self.alignment = TextAlignment(text)


class _TimedFile(_TimedReply):
    """Sends one object, with all the audio and all the times."""

    _audio = b""

    def translate(self, event: Event) -> bytes:
        self.alignment.add(event)
        if isinstance(event, Audio):
            self._audio = event.data
        return _line(self._audio, self.alignment.take()) if isinstance(event, Done) else b""


class _TimedLines(_TimedReply):
    """Sends one object on each line, with either audio or times."""

    def translate(self, event: Event) -> bytes:
        self.alignment.add(event)
        if isinstance(event, Audio):
            return b"".join(_line(piece, None) for piece in audio_pieces(event.data))
        return _line(b"", alignment) if (alignment := self.alignment.take()) else b""


def _line(audio: bytes, alignment: Alignment | None) -> bytes:
    fields = {
        "audio_base64": base64.b64encode(audio),
        "alignment": alignment,
        "normalized_alignment": alignment,
    }
    return pydantic_core.to_json(fields) + b"\n"
