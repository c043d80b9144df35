"""Stored voices and presets: list, get, create and delete."""

from collections.abc import Callable, Coroutine
from typing import Any, Literal

from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, ConfigDict, Field, Json, ValidationError

from motet.errors import RequestError, explain
from motet.server.bodies import read_form
from motet.server.errors import documented, error_response
from motet.server.openai.ignored import ignored_fields_header
from motet.server.state import server_of, voices_of
from motet.voices.settings import SETTINGS, Pronunciations, VoiceSettings


class VoiceForm(VoiceSettings):
    """Exactly one of `audio_sample`, `prompt` and `preset` is given.

    Unknown fields are ignored, and named in the header `X-Ignored-Fields`.
    """

    model_config = ConfigDict(extra="allow", use_attribute_docstrings=True)

    name: str
    """Becomes the id, in lower case: 1 to 64 letters, digits, spaces and `._-'()`."""
    audio_sample: bytes | None = Field(None, strict=True)
    """A file to clone: wav, flac, mp3, ogg, m4a or webm, 1 to 30 s and up to 10 MiB."""
    prompt: str | None = None
    """The voice's description. If a checkpoint clones, it is spoken once and kept as a clip."""
    preset: str | None = None
    """The preset that this name becomes an alias of."""
    ref_text: str | None = None
    """The clip's transcript. With `prompt`, the text to speak for the clip."""
    speaker_description: str | None = None
    """A note, stored and shown."""
    consent: str | None = None
    """Stored, and not verified."""
    type: str | None = None
    """If given, it must match the source."""
    pronunciations: Json[Pronunciations] | None = None
    """A JSON object of words, and what is said in their place."""
    replace: bool = False
    """Overwrite a different voice of this name, which is otherwise a 409 `voice_exists`."""


class Voice(BaseModel):
    """It also has each of the form's request settings, such as `speed`, that it was given."""

    model_config = ConfigDict(extra="allow")

    id: str
    object: Literal["audio.voice"]
    name: str
    type: Literal["audio_sample", "prompt", "alias", "preset"]
    created_at: int
    duration: float | None = Field(description="Of the clip, in seconds.")
    ref_text: str | None
    speaker_description: str | None


class VoiceList(BaseModel):
    object: Literal["list"] = "list"
    voices: list[Voice]


class Deleted(BaseModel):
    id: str
    object: Literal["audio.voice.deleted"] = "audio.voice.deleted"
    deleted: Literal[True] = True
    success: Literal[True] = True


class _VoiceRoute(APIRoute):
    """A voice that the path names, and that is not there, is a 404. In a body it is a 400."""

    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handler(request: Request) -> Response:
            try:
                return await handle(request)
            except RequestError as error:
                if error.code != "voice_not_found" or not request.path_params:
                    raise
                return error_response(error, 404)

        return handler


router = APIRouter(
    prefix="/v1/audio/voices",
    tags=["Voices"],
    responses=documented(401, 403, 500, 503),
    route_class=_VoiceRoute,
)


@router.get("")
async def list_voices(request: Request, model: str | None = None) -> VoiceList:
    """List the voices by id, or those of one `model`. Without the key, only presets are listed."""
    server = server_of(request)
    server.check_open()
    routes = server.speech.router
    voices = await routes.voices_of(routes.named(model)).list(stored=request.state.trusted)
    return VoiceList(voices=[Voice.model_validate(voice.describe()) for voice in voices])


@router.post(
    "",
    responses=documented(400, 409, 413),
    openapi_extra={
        "requestBody": {
            "required": True,
            "content": {"multipart/form-data": {"schema": VoiceForm.model_json_schema()}},
        }
    },
)
async def create_voice(request: Request, response: Response) -> Voice:
    """Store a clip, a description or an alias. Storing the very same voice again is harmless."""
    voices = voices_of(request)
    try:
        form = VoiceForm.model_validate(await read_form(request))
    except ValidationError as error:
        raise explain(error) from None
    ignored = form.model_extra or {}
    response.headers.update(ignored_fields_header(tuple(ignored)))
    fields = form.model_dump(exclude={*ignored, *SETTINGS})
    voice = await voices.add(**fields, settings=form.given_settings())
    return Voice.model_validate(voice.describe())


@router.get("/{id}", responses=documented(404))
async def get_voice(id: str, request: Request) -> Voice:
    """Describe one voice. Its clip is never returned."""
    return Voice.model_validate((await voices_of(request).get(id)).describe())


@router.delete("/{id}", responses=documented(404, 409))
async def delete_voice(id: str, request: Request) -> Deleted:
    """Delete a stored voice. Requests that have begun keep it."""
    return Deleted(id=await voices_of(request).delete(id))
