"""Request bodies, held to their limits while they are read."""

import asyncio
import re
from collections.abc import AsyncIterator
from typing import Any

import pydantic_core
from starlette.requests import Request

from motet.errors import RequestError
from motet.server.connection import connection_of
from motet.server.limits import MAX_BODY_BYTES, MAX_JSON_VALUES, STALL_SECONDS

_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?', re.DOTALL)


async def read_body(request: Request) -> bytes:
    return b"".join([piece async for piece in read_pieces(request)])


async def read_pieces(request: Request) -> AsyncIterator[bytes]:
    size = 0
    _check_size(int(request.headers.get("content-length", 0)))
    while True:
        try:
            async with asyncio.timeout(STALL_SECONDS):
                message = await request.receive()
        except TimeoutError:
            await connection_of(request.scope).drop()
        if message["type"] == "http.disconnect":
            await connection_of(request.scope).drop()
        size += len(message["body"])
        _check_size(size)
        yield message["body"]
        if not message["more_body"]:
            return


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
