"""What both sockets share: leaving, slow readers, and the ways that the server closes them."""

import asyncio
import contextlib

import pytest
from websockets import ConnectionClosedError

from motet.audio.encoder import Encoder
from motet.engine.messages import Cancel, Encode, Pause
from motet.server.sockets import session
from tests.server.sockets.talking import STREAM, audio, bare, realtime, stream


class Stream:
    connect = staticmethod(stream)
    audio, done = "binary", "session.done"

    @staticmethod
    async def ask(client, text="Hello.", **fields):
        await client.send("session.config", **fields)
        await client.say(text)


class Realtime:
    connect = staticmethod(realtime)
    audio, done = "response.output_audio.delta", "response.done"

    @staticmethod
    async def ask(client, text="Hello.", **fields):
        await client.respond(text, motet=fields)


both = pytest.mark.parametrize("protocol", [Stream, Realtime])


@both
@pytest.mark.parametrize("heard", [False, True])
@pytest.mark.parametrize("politely", [False, True])
async def test_a_caller_who_leaves_is_cancelled(puppet, protocol, heard, politely):
    async with protocol.connect(puppet) as client:
        await protocol.ask(client)
        id = await puppet.submitted()
        if heard:
            puppet.sound(id)
            await client.until(protocol.audio)
        if not politely:
            client.socket.transport.abort()
    assert await puppet.command(Cancel) == Cancel(id)


@both
async def test_a_caller_who_leaves_while_a_clip_is_encoded_is_cancelled(puppet, protocol, cloning):
    async with protocol.connect(puppet) as client:
        await protocol.ask(client, ref_audio=cloning)
        id = (await puppet.command(Encode)).id
    assert await puppet.command(Cancel) == Cancel(id)


@both
async def test_a_slow_reader_pauses_only_its_own_generation_and_loses_nothing(puppet, protocol):
    async with protocol.connect(puppet) as slow, protocol.connect(puppet) as other:
        slow.socket.transport.pause_reading()
        await protocol.ask(slow, raw=True)
        id = await puppet.submitted()
        paused, made = asyncio.create_task(puppet.command(Pause)), []
        while not paused.done():
            made.append(puppet.sound(id, seconds=2))
            await other.pending()
            assert len(made) < 1000, "the server takes audio that nobody reads"
        assert paused.result() == Pause(id, True)

        await protocol.ask(other)
        pcm = await puppet.speak()
        assert audio(await other.until(protocol.done)) == pcm

        puppet.finish(id)
        slow.socket.transport.resume_reading()
        assert audio(await slow.until(protocol.done)) == b"".join(made)


async def test_a_cancel_is_read_and_drops_unsent_audio_while_the_reader_is_behind(puppet):
    async with stream(puppet, raw=True) as client:
        client.socket.transport.pause_reading()
        await client.say("Hello.")
        id = await puppet.submitted()
        made = sum(len(puppet.sound(id, seconds=2)) for _ in range(500))
        await client.send("input.cancel")
        assert await puppet.command(Cancel) == Cancel(id)
        client.socket.transport.resume_reading()
        events = await client.until("audio.cancelled")
        assert len(audio(events)) == events[-2]["total_bytes"] < made / 2
        assert await client.pending() == []


@both
async def test_a_drain_finishes_open_work_refuses_new_and_closes_with_1012(puppet, protocol):
    async with protocol.connect(puppet) as busy, protocol.connect(puppet) as idle:
        await protocol.ask(busy)
        await busy.pending()
        puppet.service.draining.set()
        assert await idle.close_code() == 1012
        await protocol.ask(busy)
        assert "shutting_down" in str(await busy.pending())
        pcm = await puppet.speak()
        assert audio(await busy.until(protocol.done)) == pcm
        assert await busy.close_code() == 1012


@both
async def test_a_dead_engine_fails_the_work_and_closes_with_1011(puppet, protocol):
    async with protocol.connect(puppet) as client:
        await protocol.ask(client)
        puppet.sound(await puppet.submitted())
        await client.until(protocol.audio)
        puppet.die()
        rest = "".join([message async for message in until_closed(client)])
        assert rest.count("generation_failed") == 1
        assert client.socket.close_code == 1011


@both
async def test_a_fault_in_the_server_closes_with_1011(puppet, protocol, monkeypatch, caplog):
    monkeypatch.delattr(Encoder, "encode")
    async with protocol.connect(puppet) as client:
        await protocol.ask(client)
        await puppet.speak()
        assert not [message async for message in until_closed(client) if protocol.done in message]
        assert client.socket.close_code == 1011
    assert "AttributeError" in caplog.text
    caplog.clear()


async def until_closed(client):
    await client.socket.wait_closed()
    with contextlib.suppress(ConnectionClosedError):
        async for message in client.socket:
            yield message


async def test_an_idle_socket_closes_with_1000(puppet, monkeypatch):
    monkeypatch.setattr(session, "IDLE_SECONDS", 0.05)
    async with realtime(puppet) as client:
        assert await client.close_code() == 1000


async def test_a_message_over_16_mib_closes_with_1009(puppet):
    async with bare(puppet, STREAM, compression=None) as client:
        # Only the header of the frame: it is refused before its body is read.
        client.socket.transport.write(b"\x81\xff" + ((16 << 20) + 1).to_bytes(8) + bytes(4))
        assert await client.close_code() == 1009
