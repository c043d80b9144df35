"""Reads request bodies, and enforces their limits while it reads."""

import re
import sys
from codecs import BOM_UTF8
from collections.abc import AsyncGenerator
from typing import Any

import pydantic_core
from starlette.formparsers import FormParser, MultiPartException, MultiPartParser
from starlette.requests import Request

from motet.errors import RequestError
from motet.server.connection import connection_of
from motet.server.limits import MAX_BODY_BYTES, MAX_JSON_VALUES
from motet.text.invisible import LOST_HALF

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)
_MAX_FORM_FIELDS = 100


class _InMemoryParser(MultiPartParser):
    spool_max_size = MAX_BODY_BYTES  # an upload needs no writable disk


# JavaScript's `slice` can cut an emoji in two, and the parser refuses the half that is left.
_HALF_A_CHARACTER = re.compile(
    rb"\\u(?<!\\\\u)(?i:d[89ab]..(?!\\ud[c-f])|(?<!\\ud[89ab]..\\u)d[c-f]..)"
)
_LOST_HALF = LOST_HALF.encode()


async def read_json(request: Request) -> dict[str, Any]:
    """Read a JSON object. The memory that it takes counts as the connection's input."""
    body = bytearray()
    async for piece in _read_pieces(request):
        body += piece
    fields = parse_json(body)
    connection = connection_of(request.scope)
    connection.hold_input(parsed_size(fields) - len(body))
    connection.accept_input()
    return fields


async def read_form(request: Request) -> dict[str, str | bytes]:
    """Read the text fields and the one file of a form. Empty fields count as not given."""
    pieces = _read_pieces(request)
    parser: MultiPartParser | FormParser
    match request.headers.get("content-type", "").partition(";")[0].strip().lower():
        case "multipart/form-data":
            parser = _InMemoryParser(
                request.headers, pieces, max_files=1, max_fields=_MAX_FORM_FIELDS
            )
        case "application/x-www-form-urlencoded":
            parser = FormParser(request.headers, pieces, max_fields=_MAX_FORM_FIELDS)
        case _:
            raise RequestError("invalid_value", "The body must be multipart/form-data.")
    try:
        form = await parser.parse()
    except MultiPartException as error:
        raise RequestError("invalid_value", f"The form cannot be read: {error.message}") from None
    try:
        return {
            name: value if isinstance(value, str) else await value.read()
            for name, value in form.items()
            if value != ""
        }
    finally:
        await form.close()


def parse_json(body: bytes | bytearray | str) -> dict[str, Any]:
    data = body.encode() if isinstance(body, str) else body
    _check_values(data)
    if data.startswith(BOM_UTF8):
        data = data[len(BOM_UTF8) :]
    try:
        fields = pydantic_core.from_json(_HALF_A_CHARACTER.sub(_LOST_HALF, data))
    except ValueError as error:
        raise RequestError("invalid_json", f"This is not valid UTF-8 JSON: {error}.") from None
    if not isinstance(fields, dict):
        raise RequestError("invalid_json", "The JSON must be an object, in braces.")
    return fields


def parsed_size(value: object) -> int:
    """Return the memory that parsed JSON takes, which can be many times the size of its text."""
    size = sys.getsizeof(value)
    if isinstance(value, dict):
        return size + sum(map(parsed_size, (*value, *value.values())))
    return size + sum(map(parsed_size, value)) if isinstance(value, list) else size


async def _read_pieces(request: Request) -> AsyncGenerator[bytes, None]:
    """Yield the body as it arrives, and then an empty piece, which Starlette's parsers expect."""
    _check_size(int(request.headers.get("content-length", 0)))
    connection = connection_of(request.scope)
    size, more = 0, True
    while more:
        message = await request.receive()
        if message["type"] == "http.disconnect":
            await connection.drop()
        connection.check_input()
        size, more = size + len(message["body"]), message["more_body"]
        _check_size(size)
        if message["body"]:
            yield message["body"]
    connection.accept_input()
    yield b""


def _check_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        raise RequestError(
            "payload_too_large", f"The body is over {MAX_BODY_BYTES >> 20} MiB. Send a smaller one."
        )


def _check_values(data: bytes | bytearray) -> None:
    """Refuse megabytes of `[{},{},...]`, which would take seconds and gigabytes to decode."""

    def crowded(text: bytes | bytearray) -> bool:
        return sum(map(text.count, (b",", b"[", b"{"))) > MAX_JSON_VALUES

    # Strings are taken out only on a second look, since that is slower than counting.
    if crowded(data) and crowded(_STRING.sub(b"", data, count=2 * MAX_JSON_VALUES)):
        raise RequestError(
            "payload_too_large", f"The JSON has over {MAX_JSON_VALUES:,} values. Send fewer."
        )
