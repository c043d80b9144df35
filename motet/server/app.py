"""The application: its routes behind the gate, and one shape for every error."""

from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.routing import Match
from starlette.types import ASGIApp, Receive, Scope, Send

from motet.errors import RequestError
from motet.server.errors import error_response
from motet.server.gate import Gate
from motet.server.metrics import VERSION
from motet.server.routes import models, operations, page, speech, voices
from motet.server.service import Service


class _Application(FastAPI):
    def openapi(self) -> dict[str, Any]:
        """With the key, which the gate checks, and without FastAPI's 422, which is never sent."""
        schema = super().openapi()
        schema["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        for name in ("HTTPValidationError", "ValidationError"):
            schema["components"]["schemas"].pop(name, None)
        for path in schema["paths"].values():
            for operation in path.values():
                operation["responses"].pop("422", None)
                if "401" in operation["responses"]:
                    operation["security"] = [{"key": []}, {}]  # a server may have none
        return schema


def create_app(service: Service, api_key: str | None) -> ASGIApp:
    app = _Application(
        title="motet",
        version=VERSION,
        summary="Streaming text-to-speech, with OpenAI's API.",
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={RequestError: _refused, 405: _wrong_method, Exception: _broken},
    )
    app.state.service = service
    app.router.default = _no_route
    app.include_router(speech.router)
    app.include_router(voices.router)
    app.include_router(models.router)
    app.include_router(operations.router)
    app.include_router(page.router)
    return Gate(app, service, api_key)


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
