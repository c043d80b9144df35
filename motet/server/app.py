"""The application: its routes behind the gate, and one shape for every error."""

from collections.abc import Awaitable

from fastapi import Request, Response
from starlette.middleware.errors import ServerErrorMiddleware
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from motet.errors import RequestError
from motet.server import operations, page
from motet.server.access import AccessGate
from motet.server.errors import error_response
from motet.server.metrics import VERSION
from motet.server.openai import models, realtime, speech, voices
from motet.server.openapi import DescribedApp
from motet.server.state import ServerState
from motet.server.stream import session as stream


def create_app(server: ServerState, api_key: str | None) -> ASGIApp:
    app = DescribedApp(
        title="motet",
        version=VERSION,
        summary="Streaming text-to-speech, with OpenAI's API.",
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={RequestError: _refused, 405: _wrong_method, Exception: _broken},
    )
    app.state.server = server
    app.router.default = _no_route
    speak = ServerErrorMiddleware(speech.SpeechEndpoint(server), handler=_broken)
    app.router.routes.append(Route(speech.PATH, speak, methods=["POST"]))
    app.include_router(stream.router)
    app.include_router(realtime.router)
    app.include_router(voices.router)
    app.include_router(models.router)
    app.include_router(operations.router)
    app.include_router(page.router)

    def route(scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        """Speech skips FastAPI's layers, which would only lead to the same endpoint."""
        direct = scope["path"] == speech.PATH and scope.get("method") == "POST"
        return (speak if direct else app)(scope, receive, send)

    return AccessGate(route, server, api_key)


async def _refused(_: Request, error: RequestError) -> Response:
    return error_response(error)


async def _no_route(_scope: Scope, _receive: Receive, _send: Send) -> None:
    raise RequestError("not_found", "There is no such route. See /docs.")


async def _wrong_method(request: Request, _error: Exception) -> Response:
    allowed = ", ".join(  # Starlette knows only those of the first route with this path
        method
        for method in ("GET", "HEAD", "POST", "DELETE")
        for route in request.app.routes
        if route.matches({**request.scope, "method": method})[0] == Match.FULL
    )
    response = error_response(RequestError("method_not_allowed", f"This route takes {allowed}."))
    response.headers["allow"] = allowed
    return response


async def _broken(_request: Request, _error: Exception) -> Response:
    """Starlette raises the error again afterwards, so that its traceback is logged."""
    return error_response(RequestError("internal_error", "The server failed. Its log says why."))
