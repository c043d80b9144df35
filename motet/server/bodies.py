"""Request bodies, held to their limits while they are read."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import pydantic_core
from starlette.requests import Request

from motet.errors import RequestError
from motet.server.connection import connection_of
from motet.server.limits import MAX_BODY_BYTES, STALL_SECONDS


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
