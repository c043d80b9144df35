"""Serves the probes and the metrics. None of them needs the key."""

from typing import Any

from fastapi import APIRouter, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel
from starlette.responses import PlainTextResponse

from motet.server.errors import documented
from motet.server.state import Status, server_of

router = APIRouter(tags=["Operations"], responses=documented(403))


class Health(BaseModel):
    status: Status


_FAILING: dict[int | str, dict[str, Any]] = {503: {"model": Health, "description": "It is not."}}


@router.head("/health", include_in_schema=False)
@router.head("/ready", include_in_schema=False)
@router.get("/health", responses=_FAILING)
@router.get("/ready", responses=_FAILING)
async def ready(request: Request, response: Response) -> Health:
    """Say whether the model has warmed up and takes new work. A full server is still ready."""
    status = server_of(request).status
    return _probe(status, status == "ready", response)


@router.head("/live", include_in_schema=False)
@router.get("/live", responses=_FAILING)
async def live(request: Request, response: Response) -> Health:
    """Say whether the engine is alive. An engine that is still loading counts as alive."""
    status = server_of(request).status
    return _probe(status, status != "failed", response)


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(request: Request) -> Response:
    """Return the metrics of the whole server, as Prometheus text."""
    text = await server_of(request).report_metrics()
    return Response(text, media_type=CONTENT_TYPE_LATEST)


def _probe(status: Status, passes: bool, response: Response) -> Health:
    if not passes:
        response.status_code = 503
        response.headers["retry-after"] = "1"
    return Health(status=status)
