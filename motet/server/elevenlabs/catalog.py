"""The voices and the models as ElevenLabs' clients see them."""

from typing import Any

from fastapi import APIRouter, Request
from fastapi.routing import APIRoute
from starlette.routing import Match
from starlette.types import Scope

from motet.engine.client import Checkpoint
from motet.server.state import server_of, voices_of
from motet.text.languages import code_of
from motet.voices.voice import Voice

_CATEGORIES = {
    "preset": "premade",
    "alias": "premade",
    "audio_sample": "cloned",
    "prompt": "generated",
}

router = APIRouter(include_in_schema=False)


@router.get("/v1/voices")
@router.get("/v2/voices")
async def list_voices(request: Request, search: str = "") -> dict[str, Any]:
    voices = [voice for voice in await voices_of(request).list() if voice.mentions(search)]
    return {"voices": list(map(_describe, voices)), "has_more": False, "total_count": len(voices)}


@router.get("/v1/voices/{id}")
async def get_voice(id: str, request: Request) -> dict[str, Any]:
    return _describe(await voices_of(request).get(id))


async def list_models(request: Request) -> list[dict[str, Any]]:
    server = server_of(request)
    server.check_open()
    return [_describe_model(checkpoint) for checkpoint in server.engine.checkpoints]


def _describe_model(checkpoint: Checkpoint) -> dict[str, Any]:
    languages = [
        {"language_id": code_of(name), "name": name.title()}
        for name in sorted(checkpoint.capabilities.languages)
    ]
    name = checkpoint.name
    return {"model_id": name, "name": name, "can_do_text_to_speech": True, "languages": languages}


class _OwnClientsOnly(APIRoute):
    """OpenAI's API has the same path, so only ElevenLabs' key header selects this route."""

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        own = any(name == b"xi-api-key" for name, _ in scope["headers"])
        return super().matches(scope) if own else (Match.NONE, {})


router.add_api_route("/v1/models", list_models, route_class_override=_OwnClientsOnly)


def _describe(voice: Voice) -> dict[str, Any]:
    return {
        "voice_id": voice.id,
        "name": voice.display_name or voice.id,
        "category": _CATEGORIES[voice.type],
        "description": voice.speaker_description,
        "labels": {},
    }
