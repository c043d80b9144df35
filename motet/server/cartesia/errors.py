"""Errors in Cartesia's shape, with motet's codes."""

from http import HTTPStatus

from starlette.responses import Response

from motet.errors import RequestError
from motet.server import dialects
from motet.server.errors import describe


def error_fields(error: RequestError, request_id: str) -> dict[str, object]:
    return {
        "error_code": error.code,
        "title": HTTPStatus(dialects.status_of(error)).phrase,
        "message": describe(error).message,
        "request_id": request_id,
    }


def render_error(error: RequestError, request_id: str) -> Response:
    return dialects.error_response(error, error_fields(error, request_id))
