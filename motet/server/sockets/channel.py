"""A WebSocket with a queue each way, so that neither direction ever waits for the other."""

import asyncio
import itertools
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, NoReturn

import pydantic_core
from starlette.types import Message
from starlette.websockets import WebSocket, WebSocketDisconnect

from motet.errors import RequestError
from motet.server.bodies import parse_json, parsed_size
from motet.server.connection import Connection, connection_of, message_size
from motet.server.limits import MAX_BODY_BYTES

_PIECE_BYTES = 1 << 19
"""Streamed audio in one message: many clients refuse a message over 1 MiB, base64 included."""


class Channel:
    """`post` never waits, so no audio can come between the messages that answer a cancel.

    Whoever posts audio then waits for `drained`, so a slow reader holds up only its own generation.
    The client's messages, and the unsent replies to them, count as the connection's input.
    """

    def __init__(self, websocket: WebSocket) -> None:
        self.active_at = time.monotonic()
        """When a message last passed, in either direction."""
        self._websocket = websocket
        self.connection = connection_of(websocket.scope)
        self._inbox = _Queue(self.connection)
        self._outbox = _Queue(self.connection)
        self._handler: asyncio.Task[object] | None = None
        """The task that takes the messages. Whatever it posts is a reply."""
        self._bytes_in_hand = 0
        self._looking_at = 0

    async def next_message(self) -> dict[str, Any]:
        """Wait for the client's next message. Raise `RequestError` if it is not a JSON object."""
        self._handler = asyncio.current_task()
        self.connection.hold_input(-self._bytes_in_hand)  # the last message has been handled
        self._bytes_in_hand = 0
        await self._outbox.at_most(MAX_BODY_BYTES)  # a client that asks, but reads no answers
        while (frame := await self._inbox.get()).get("skipped"):
            pass
        message = _parse(frame)
        self._bytes_in_hand = parsed_size(message)
        self.connection.hold_input(self._bytes_in_hand)
        return message

    async def look_ahead(self) -> AsyncIterator[dict[str, Any]]:
        """Yield the waiting messages, and then new ones, while nobody calls `next_message`."""
        for self._looking_at in itertools.count():
            if message := _parse_quietly(await self._inbox.peek(self._looking_at)):
                yield message
            await asyncio.sleep(0)

    def skip_latest(self) -> None:
        """Keep `next_message` from returning the message that `look_ahead` has just yielded."""
        self._inbox.messages[self._looking_at]["skipped"] = True

    def skip_earlier(self, chosen: Callable[[dict[str, Any]], bool]) -> None:
        """Do the same for the chosen messages between that one and the last that was skipped."""
        for index in reversed(range(self._looking_at)):
            frame = self._inbox.messages[index]
            if frame.get("skipped"):
                break
            frame["skipped"] = chosen(_parse_quietly(frame))

    def post(self, message: Mapping[str, Any] | bytes) -> None:
        if isinstance(message, bytes):
            self._outbox.put({"type": "websocket.send", "bytes": message})
        else:
            text = pydantic_core.to_json(message, inf_nan_mode="null").decode()
            is_reply = asyncio.current_task() is self._handler
            self._outbox.put({"type": "websocket.send", "text": text}, is_input=is_reply)

    async def drained(self) -> None:
        await self._outbox.at_most(0)

    def close(self, code: int, reason: str = "") -> None:
        """Close the socket after everything that has been posted is sent."""
        self._outbox.put({"type": "websocket.close", "code": code, "reason": reason})

    async def receive(self) -> NoReturn:
        """Fill the inbox. Like `transmit`, it ends by raising `WebSocketDisconnect`."""
        while (message := await self._websocket.receive())["type"] == "websocket.receive":
            self.active_at = time.monotonic()
            self._inbox.put(message, is_input=True)
            del message  # it may be large, and the next one may be long in coming
            await self._inbox.at_most(MAX_BODY_BYTES)
        raise WebSocketDisconnect

    async def transmit(self) -> NoReturn:
        while True:
            message = await self._outbox.get()
            try:
                await self._websocket.send(message)
            except RuntimeError:  # uvicorn has closed it, as it does for too large a message
                break
            self.active_at = time.monotonic()
            if message["type"] == "websocket.close":
                break
        raise WebSocketDisconnect


def pieces(audio: bytes) -> list[bytes]:
    return [audio[start : start + _PIECE_BYTES] for start in range(0, len(audio), _PIECE_BYTES)]


def _parse(frame: Message) -> dict[str, Any]:
    if (text := frame.get("text")) is None:
        raise RequestError("invalid_json", "Send JSON in a text frame, not a binary one.")
    return parse_json(text)


def _parse_quietly(frame: Message) -> dict[str, Any]:
    """A bad frame counts as empty here. It gets its error when its turn comes."""
    try:
        return {} if frame.get("skipped") else _parse(frame)
    except RequestError:
        return {}


class _Queue:
    """ASGI messages, counted in bytes."""

    def __init__(self, connection: Connection) -> None:
        self.messages: deque[Message] = deque()
        self._connection = connection
        self._size = 0
        self._grew = asyncio.Event()
        self._shrank = asyncio.Event()

    def put(self, message: Message, is_input: bool = False) -> None:
        size = message_size(message)
        self.messages.append({**message, "size": size, "is_input": is_input})
        self._size += size
        self._grew.set()
        if is_input:
            self._connection.hold_input(size)

    async def get(self) -> Message:
        await self.peek(0)
        message = self.messages.popleft()
        self._size -= message["size"]
        self._shrank.set()
        if message["is_input"]:
            self._connection.hold_input(-message["size"])
        return message

    async def peek(self, index: int) -> Message:
        while index >= len(self.messages):
            self._grew.clear()
            await self._grew.wait()
        return self.messages[index]

    async def at_most(self, size: int) -> None:
        while self._size > size:
            self._shrank.clear()
            await self._shrank.wait()
