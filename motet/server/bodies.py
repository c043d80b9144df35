"""Request bodies, held to their limits while they are read."""

import re
from typing import Any

import pydantic_core
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartParser
from starlette.requests import Request
from starlette.types import Message, Receive, Scope

from motet.errors import RequestError
from motet.server.connection import connection_of
from motet.server.limits import MAX_BODY_BYTES, MAX_JSON_VALUES

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


MultiPartParser.spool_max_size = MAX_BODY_BYTES  # an upload needs no writable disk


async def read_body(scope: Scope, receive: Receive) -> bytes:
    receive = _within_limits(scope, receive)
    pieces = []
    while True:
        message = await receive()
        pieces.append(message["body"])
        if not message["more_body"]:
            return b"".join(pieces)


async def read_form(request: Request) -> dict[str, str | bytes]:
    """The text fields and the one file of a form. Empty ones count as not given."""
    if "form" not in request.headers.get("content-type", "").lower():
        raise RequestError("invalid_value", "The body must be multipart/form-data.")
    limited = Request(request.scope, _within_limits(request.scope, request.receive))
    try:
        async with limited.form(max_files=1, max_fields=100) as form:
            fields = {k: v if isinstance(v, str) else await v.read() for k, v in form.items()}
    except HTTPException as error:
        raise RequestError("invalid_value", f"The form cannot be read: {error.detail}") from None
    return {name: value for name, value in fields.items() if value != ""}


def parse_json(body: bytes | str) -> dict[str, Any]:
    data = body.encode() if isinstance(body, str) else body
    _check_values(data)
    try:
        fields = pydantic_core.from_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise RequestError("invalid_json", f"This is not valid UTF-8 JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise RequestError("invalid_json", "A JSON object is expected.")
    return fields


def _within_limits(scope: Scope, receive: Receive) -> Receive:
    _check_size(int(dict(scope["headers"]).get(b"content-length", 0)))
    size = 0

    async def limited() -> Message:
        nonlocal size
        message = await receive()
        if message["type"] == "http.disconnect":
            await connection_of(scope).drop()
        size += len(message["body"])
        _check_size(size)
        return message

    return limited


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestError("payload_too_large", f"The body is over {MAX_BODY_BYTES >> 20} MiB.")


def _check_values(data: bytes) -> None:
    """Megabytes of `[{},{},...]` would take seconds of the event loop, and gigabytes, to decode."""

    def crowded(text: bytes) -> bool:
        return sum(map(text.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES

    # Strings are taken out only on a second look, since that is slower than counting.
    if crowded(data) and crowded(_STRING.sub(b"", data, count=2 * MAX_JSON_VALUES)):
        raise RequestError("payload_too_large", f"The JSON has over {MAX_JSON_VALUES:,} values.")
