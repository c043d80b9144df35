"""Builds the application from the gate, every protocol's routes and the error handlers."""

from fastapi import Request, Response
from starlette.requests import HTTPConnection
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from motet.errors import RequestError
from motet.server import operations, page
from motet.server.access import Access
from motet.server.cartesia.protocol import CARTESIA
from motet.server.elevenlabs.protocol import ELEVENLABS
from motet.server.gate import Gate
from motet.server.metrics import VERSION
from motet.server.openai.protocol import OPENAI
from motet.server.openapi import DescribedApp
from motet.server.protocol import Protocols
from motet.server.state import ServerState
from motet.server.stream.protocol import STREAM

PROTOCOLS = Protocols(ELEVENLABS, OPENAI, STREAM, CARTESIA)
"""ElevenLabs comes before OpenAI, because it claims `/v1/models` for its own clients."""


def create_app(server: ServerState, access: Access) -> ASGIApp:
    for transport in PROTOCOLS.transports:
        server.metrics.add_transport(transport)
    app = DescribedApp(
        title="motet",
        version=VERSION,
        summary="Streaming text-to-speech, with OpenAI's API.",
        docs_url=None,  # FastAPI's page needs a CDN, so `page.py` serves one that does not
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={RequestError: _refused, 405: _wrong_method, Exception: _broken},
    )
    app.state.server = server
    app.router.default = _no_route
    for router in (*PROTOCOLS.routers, operations.router, page.router):
        app.include_router(router)
    return Gate(app, server, access, PROTOCOLS)


async def _refused(request: HTTPConnection, error: RequestError) -> Response:
    return PROTOCOLS.error_response(request.scope, error)


async def _no_route(scope: Scope, _receive: Receive, _send: Send) -> None:
    """Refuse an unknown path, with a hint if a wrong base URL or a last slash explains it."""
    path = scope["path"].rstrip("/")
    for guess in (path, f"/v1{path}", path.removeprefix("/v1")):
        if _has_route({**scope, "path": guess}, Match.FULL, Match.PARTIAL):
            hint = f"Did you mean {guess}? An OpenAI client's base URL ends in /v1."
            raise RequestError("not_found", f"There is no such route. {hint}")
    raise RequestError("not_found", "There is no such route. See /docs.")


async def _wrong_method(request: Request, _error: Exception) -> Response:
    allowed = ", ".join(  # Starlette names only the methods of the first route with this path
        method
        for method in ("GET", "HEAD", "POST", "DELETE")
        if _has_route({**request.scope, "method": method}, Match.FULL)
    )
    error = RequestError("method_not_allowed", f"This route takes {allowed}.")
    response = await _refused(request, error)
    response.headers["allow"] = allowed
    return response


async def _broken(request: Request, _error: Exception) -> Response:
    """Answer 500. Starlette then raises the error again, so that its traceback is logged."""
    error = RequestError("internal_error", "The server failed. Its log says why.")
    return await _refused(request, error)


def _has_route(scope: Scope, *matches: Match) -> bool:
    return any(route.matches(scope)[0] in matches for route in scope["app"].routes)
