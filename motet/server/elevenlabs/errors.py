"""Errors in ElevenLabs' shape, with motet's codes."""

from starlette.responses import Response

from motet.errors import RequestError
from motet.server import dialects
from motet.server.errors import describe


def render_error(error: RequestError, request_id: str) -> Response:
    detail = describe(error).model_dump() | {"status": error.code, "request_id": request_id}
    return dialects.error_response(error, {"detail": detail})
