"""Defines the body of every HTTP error, and the status of each code."""

from typing import Any, Literal

from pydantic import BaseModel, Field
from starlette.responses import Response

from motet.errors import RequestError

_CODES = {
    400: (
        "invalid_json",
        "missing_parameter",
        "invalid_value",
        "unsupported_parameter",
        "input_too_long",
        "invalid_audio",
        "voice_not_found",
        "voice_required",
        "invalid_state",
        "unknown_event",
        "response_cancel_not_active",
    ),
    401: ("invalid_api_key",),
    403: ("origin_not_allowed", "voices_read_only"),
    404: ("not_found",),
    405: ("method_not_allowed",),
    409: ("voice_exists", "voice_is_preset", "too_many_voices"),
    413: ("payload_too_large",),
    500: ("generation_failed", "internal_error", "voices_unreadable"),
    503: ("overloaded", "not_ready", "shutting_down"),
}
STATUS = {code: status for status, codes in _CODES.items() for code in codes}

HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}
_MEANINGS = {
    400: "A field is wrong. `param` names it.",
    401: "The server has an API key, and the request lacks it.",
    403: "The request comes from another site's page, or the voices cannot be written.",
    404: "There is no such voice.",
    409: "The name is taken or is a preset's, or the folder is full.",
    413: "The body is over 16 MiB.",
    500: "The server failed. Nothing is wrong with the request.",
    503: "The server is full, loading or shutting down. `Retry-After` says when to try again.",
}

ErrorType = Literal["invalid_request_error", "server_error"]


class Error(BaseModel):
    message: str = Field(description="The cause, in a sentence.")
    type: ErrorType
    param: str | None = Field(description="The field at fault.")
    code: str


class ErrorBody(BaseModel):
    error: Error


def error_type(code: str) -> ErrorType:
    return "server_error" if STATUS[code] >= 500 else "invalid_request_error"


def describe(error: RequestError) -> Error:
    # A message may quote the caller, and a lone surrogate in it has no UTF-8 form.
    message = error.message.encode(errors="replace").decode()
    return Error(message=message, type=error_type(error.code), param=error.param, code=error.code)


def error_response(error: RequestError, status: int | None = None) -> Response:
    status = status or STATUS[error.code]
    body = ErrorBody(error=describe(error)).model_dump_json()
    return Response(body, status, HEADERS.get(status), "application/json")


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """Return a route's `responses`, for OpenAPI."""
    return {status: {"model": ErrorBody, "description": _MEANINGS[status]} for status in statuses}
