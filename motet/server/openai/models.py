"""The checkpoints that a server holds, and what each can do."""

import time
from typing import Literal

from fastapi import APIRouter, Request
from pydantic import BaseModel, ConfigDict

from motet.engine.client import Checkpoint
from motet.server.errors import documented
from motet.server.state import server_of
from motet.speech.routing import Router

router = APIRouter(tags=["Models"], responses=documented(403, 503))

_STARTED = int(time.time())


class Defaults(BaseModel):
    """What a request gets for the fields that it leaves out."""

    voice: str | None
    temperature: float
    top_k: int
    top_p: float
    repetition_penalty: float


class Model(BaseModel):
    model_config = ConfigDict(use_attribute_docstrings=True)

    id: str
    """The hub name, or the last part of the folder's path."""
    object: Literal["model"] = "model"
    created: int = _STARTED
    """When the server started."""
    owned_by: str = "motet"
    family: str
    task_type: str | None
    """Which kind of Qwen checkpoint it is."""
    sample_rate: int
    """The model's own rate."""
    channels: int = 1
    languages: list[str]
    supports: list[str]
    """The model-dependent request fields that it honours."""
    defaults: Defaults


class Models(BaseModel):
    object: Literal["list"] = "list"
    data: list[Model]


class ModelName(BaseModel):
    id: str
    name: str


class ModelNames(BaseModel):
    models: list[ModelName]


@router.get("/v1/models", responses=documented(401))
async def list_models(request: Request) -> Models:
    """List the loaded checkpoints, in the order in which a voice chooses between them."""
    loaded = _loaded(request)
    return Models(data=[await _describe(loaded, each) for each in loaded.checkpoints])


@router.get("/v1/models/{id:path}", responses=documented(400, 401))
async def get_model(id: str, request: Request) -> Model:
    """Describe one checkpoint. OpenAI's names, which stock clients ask for, give the first one."""
    loaded = _loaded(request)
    return await _describe(loaded, loaded.named(id)[0])


@router.get("/v1/audio/models")
async def list_model_names(request: Request) -> ModelNames:
    """List the models' names for Open WebUI. This needs no key."""
    names = [checkpoint.name for checkpoint in _loaded(request).checkpoints]
    return ModelNames(models=[ModelName(id=name, name=name) for name in names])


def _loaded(request: Request) -> Router:
    server = server_of(request)
    server.check_open()
    return server.speech.router


async def _describe(loaded: Router, checkpoint: Checkpoint) -> Model:
    capabilities = checkpoint.capabilities
    params = capabilities.sampling.main
    return Model(
        id=checkpoint.name,
        family=capabilities.family,
        task_type=capabilities.task_type,
        sample_rate=capabilities.sample_rate,
        languages=sorted(capabilities.languages),
        supports=sorted(capabilities.supports),
        defaults=Defaults(
            voice=await loaded.voices_of([checkpoint]).default(),
            temperature=params.temperature,
            top_k=params.top_k,
            top_p=params.top_p,
            repetition_penalty=params.repetition_penalty,
        ),
    )
