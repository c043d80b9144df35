"""A client for both sockets, with the messages that tests send most."""

import asyncio
import base64
import contextlib
import json

import pytest
from websockets import ConnectionClosed
from websockets.asyncio.client import connect

from tests.servers import PATIENCE

STREAM = "/v1/audio/speech/stream"


async def until(condition):
    async with asyncio.timeout(PATIENCE):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


class Client:
    """Binary frames are given as `{"type": "binary", "data": …}`."""

    def __init__(self, socket):
        self.socket = socket

    async def send(self, type, **fields):
        await self.socket.send(json.dumps({"type": type, **fields}))

    async def next(self):
        async with asyncio.timeout(PATIENCE):
            message = await self.socket.recv()
        if isinstance(message, bytes):
            return {"type": "binary", "data": message}
        return json.loads(message, parse_constant=pytest.fail)

    async def until(self, type):
        events = [await self.next()]
        while events[-1]["type"] != type:
            events.append(await self.next())
        return events

    async def pending(self):
        """All that the server has sent so far: it answers messages in order."""
        await self.send("marker")
        events = [await self.next()]
        while "'marker'" not in str(events[-1]):
            events.append(await self.next())
        return events[:-1]

    async def close_code(self):
        """The next thing to arrive must be the close."""
        with pytest.raises(ConnectionClosed) as closed:
            pytest.fail(f"unexpected {await self.next()}")
        return closed.value.rcvd.code

    async def say(self, text):
        await self.send("input.text", text=text)
        await self.send("input.done")

    async def respond(self, text, **fields):
        await self.send("response.create", response={"input": [message(text)], **fields})


@contextlib.asynccontextmanager
async def bare(server, path, **options):
    async with connect(server.ws_url + path, proxy=None, ping_interval=None, **options) as socket:
        yield Client(socket)


@contextlib.asynccontextmanager
async def stream(server, **config):
    async with bare(server, STREAM) as client:
        await client.send("session.config", **config)
        client.configured = await client.next()
        assert client.configured["type"] == "session.configured", client.configured
        yield client


@contextlib.asynccontextmanager
async def realtime(server, **options):
    async with bare(server, "/v1/realtime?model=any", **options) as client:
        client.created = await client.next()
        yield client


def message(*texts, role="user"):
    content = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "role": role, "content": content}


def types(events):
    return [event["type"] for event in events]


def of_type(events, type):
    return [event for event in events if event["type"] == type]


def audio(events):
    deltas = of_type(events, "response.output_audio.delta")
    frames = [event["data"] for event in of_type(events, "binary")]
    return b"".join(frames + [base64.b64decode(e["delta"], validate=True) for e in deltas])
