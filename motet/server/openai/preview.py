"""`POST /v1/audio/speech/preview`: the segments of a speech request. It runs no model."""

from fastapi import APIRouter, Request

from motet.server.bodies import read_json
from motet.server.errors import documented
from motet.server.openai import speech
from motet.server.state import server_of
from motet.speech.preview import Preview, preview
from motet.speech.request import SpeechRequest

router = APIRouter(tags=["Speech"])


@router.post(
    f"{speech.PATH}/preview",
    operation_id="preview_speech",
    response_model_exclude_none=True,
    responses=documented(400, 401, 403, 413, 500, 503),
    openapi_extra={"requestBody": {"required": True, "content": {"application/json": speech.BODY}}},
)
async def preview_speech(request: Request) -> Preview:
    """Show what the model would be given for a speech request, and the pauses in between."""
    server = server_of(request)
    server.check_open()
    asked = SpeechRequest.parse(await read_json(request))
    return await preview(await server.speech.resolve(asked, for_preview=True), asked.text)
