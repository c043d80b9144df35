"""The voices as Cartesia's clients see them: list, get, clone and delete."""

import uuid
from datetime import UTC, datetime
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import BaseModel, ConfigDict, Field

from motet.server.bodies import read_form
from motet.server.dialects import renaming, validate
from motet.server.openai.ignored import ignored_fields_header
from motet.server.state import voices_of
from motet.voices.settings import MAX_NOTE
from motet.voices.voice import Voice

router = APIRouter(prefix="/voices", include_in_schema=False)


class _Page(BaseModel):
    limit: int = Field(100, ge=1)
    q: str = ""
    is_owner: bool | None = None
    starting_after: str | None = None
    ending_before: str | None = None


class _CloneForm(BaseModel):
    model_config = ConfigDict(strict=True, extra="allow")

    clip: bytes
    name: str = Field(max_length=MAX_NOTE)
    description: str | None = Field(None, max_length=MAX_NOTE)


@router.get("")
async def list_voices(request: Request) -> dict[str, Any]:
    """List a page of voices. The SDK asks for more until one is empty, whatever `has_more` says."""
    page = validate(_Page, dict(request.query_params))
    voices = [
        voice
        for voice in await voices_of(request).list()
        if voice.mentions(page.q)
        and page.is_owner in (None, voice.type != "preset")
        and (page.starting_after is None or voice.id > page.starting_after)
        and (page.ending_before is None or voice.id < page.ending_before)
    ]
    shown = voices[-page.limit :] if page.ending_before else voices[: page.limit]
    return {"data": [_describe(voice) for voice in shown], "has_more": len(shown) < len(voices)}


@router.post("/clone")
async def clone_voice(request: Request, response: Response) -> dict[str, Any]:
    """Store a clip under a new UUID, because Cartesia's names are free text and may repeat."""
    voices = voices_of(request)
    form = validate(_CloneForm, await read_form(request))
    with renaming(audio_sample="clip"):
        voice = await voices.add(
            str(uuid.uuid4()),
            audio_sample=form.clip,
            display_name=form.name,
            speaker_description=form.description,
        )
    response.headers.update(ignored_fields_header(tuple(form.model_extra or ())))
    return _describe(voice) | {"user_id": "motet"}


@router.get("/{id}")
async def get_voice(id: str, request: Request) -> dict[str, Any]:
    return _describe(await voices_of(request).get(id))


@router.delete("/{id}", status_code=204)
async def delete_voice(id: str, request: Request) -> None:
    await voices_of(request).delete(id)


def _describe(voice: Voice) -> dict[str, Any]:
    stored = voice.type != "preset"
    return {
        "id": voice.id,
        "name": voice.display_name or voice.id,
        "description": voice.speaker_description or "",
        "tagline": "",
        "language": "auto",  # any voice speaks all of the model's languages
        "locales": [],
        "created_at": datetime.fromtimestamp(voice.created_at, UTC).isoformat(),
        "is_owner": stored,
        "access": "private" if stored else "public",
        "visibility": "owner" if stored else "all",
    }
