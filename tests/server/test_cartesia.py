"""Cartesia's API, message by message. `tests/clients` drives the real clients."""

import asyncio
import base64
import json

import numpy as np
import pytest

from motet.server.access import Access
from motet.voices.store import VoiceStore
from tests.server.sockets.talking import bare, of_type, types, until

RAW = {"container": "raw", "encoding": "pcm_s16le", "sample_rate": 24000}
REQUEST = {"model_id": "sonic-3", "voice": {"mode": "id", "id": "ada"}, "output_format": RAW}
SOCKET = "/tts/websocket"


async def send(client, id, transcript, more=False, **fields):
    message = REQUEST | {"context_id": id, "transcript": transcript, "continue": more} | fields
    await client.socket.send(json.dumps(message))


async def pending(client):
    """Return all that the server has sent so far. It answers messages in order."""
    await send(client, "marker", "", voice=None)
    events = [await client.next()]
    while events[-1]["context_id"] != "marker":
        events.append(await client.next())
    return events[:-1]


async def post(puppet, path, **fields):
    reply = asyncio.create_task(
        puppet.http.post(path, json=REQUEST | {"transcript": "Hi."} | fields)
    )
    pcm = await puppet.speak(seconds=0.8)
    return await reply, pcm


def audio(events):
    return b"".join(base64.b64decode(event["data"]) for event in of_type(events, "chunk"))


def timed(events):
    lists = [event["word_timestamps"] for event in of_type(events, "timestamps")]
    return [pair for each in lists for pair in zip(each["words"], each["start"], strict=True)]


async def test_bytes_come_as_floats_and_hints_are_named(puppet):
    floats = RAW | {"encoding": "pcm_f32le"}
    hints = {"accent": "x", "save": None, "generation_config": {"emotion": "calm"}}
    reply, pcm = await post(puppet, "/tts/bytes", voice="ADA", output_format=floats, **hints)
    assert (np.frombuffer(reply.content, "<f4") * 32768 == np.frombuffer(pcm, "<i2")).all()
    assert reply.headers["x-ignored-fields"] == "accent,emotion"
    assert puppet.metric("requests_total", transport="cartesia", outcome="stop") == 1


async def test_mp3_has_the_bit_rate_that_was_asked_for(puppet):
    mp3 = {"container": "mp3", "sample_rate": 44100, "bit_rate": 192000}
    reply, _ = await post(puppet, "/tts/bytes", output_format=mp3)
    assert 8 * len(reply.content) / 192000 == pytest.approx(0.8, abs=0.1)


async def test_events_are_the_socket_s_messages_and_no_tag_is_spoken(puppet, monkeypatch):
    prompted, prompt = [], puppet.prompter.prompt
    monkeypatch.setattr(puppet.prompter, "prompt", lambda s: prompted.append(s.text) or prompt(s))
    text = '<emotion value="calm"/>Code [laughter] <spell>AB</spell>.'
    reply, pcm = await post(puppet, "/tts/sse", transcript=text, add_timestamps=True)
    events = [json.loads(line.removeprefix("data: ")) for line in reply.text.split("\n\n")[:-1]]
    assert types(events) == ["chunk", "timestamps", "done"] and audio(events) == pcm
    assert [word for word, _ in timed(events)] == ["Code", "AB</spell>."]
    assert not any(part in prompted[0] for part in ("<", "calm", "laughter"))


@pytest.mark.parametrize(
    ("fields", "status", "code", "named"),
    [
        ({"voice": "a0e99841"}, 404, "voice_not_found", "motet voices create"),
        ({"voice": {"mode": "embedding", "embedding": [0.1]}}, 400, "unsupported_parameter", "id"),
        ({"transcript": ""}, 400, "invalid_value", "'transcript'"),
        ({"transcript": "a" * 20_001}, 400, "input_too_long", "'transcript'"),
        ({"output_format": {"container": "raw"}}, 400, "missing_parameter", "format.sample_rate'"),
        ({"output_format": RAW | {"sample_rate": 7}}, 400, "invalid_value", "format.sample_rate'"),
        ({"output_format": RAW | {"container": "wav"}}, 400, "invalid_value", "format.container'"),
        ({"generation_config": {"speed": 0}}, 400, "invalid_value", "'generation_config.speed'"),
        ({"add_phoneme_timestamps": True}, 400, "unsupported_parameter", "phonemes"),
    ],
)
async def test_a_wrong_request_gets_cartesia_s_error(puppet, fields, status, code, named):
    reply = await puppet.http.post("/tts/sse", json=REQUEST | {"transcript": "Hi."} | fields)
    error = reply.json()
    assert (reply.status_code, error["error_code"]) == (status, code) and named in error["message"]
    assert error["request_id"] == reply.headers["x-request-id"]
    assert puppet.metric("requests_total", transport="cartesia", outcome="invalid") == 1


@pytest.mark.parametrize("access", [Access.from_options("127.0.0.1", "secret", [])])
async def test_the_key_is_checked(puppet):
    assert (await puppet.http.get("/voices")).json()["error_code"] == "invalid_api_key"
    assert (await puppet.http.get("/voices", headers={"X-API-Key": "secret"})).status_code == 200


async def test_a_cloned_voice_is_listed_in_pages_and_deleted(puppet, cloning, tmp_path):
    puppet.service.speech._store = VoiceStore(tmp_path)
    clip = {"clip": base64.b64decode(cloning.partition(",")[2])}
    made = await puppet.http.post("/voices/clone", files=clip, data={"name": "Zoë / support"})
    id = made.json()["id"]
    assert (await puppet.http.get(f"/voices/{id}")).json()["name"] == "Zoë / support"

    async def page(**params):
        reply = (await puppet.http.get("/voices", params=params)).json()
        return [voice["id"] for voice in reply["data"]], reply["has_more"]

    first, last = sorted(["ada", id])
    assert await page(limit=1) == ([first], True)
    assert await page(starting_after=first) == ([last], False)
    assert await page(ending_before=last) == ([first], False)
    assert await page(q="ZOË") == ([id], False)
    assert (await puppet.http.delete(f"/voices/{id}")).status_code == 204
    assert (await puppet.http.get(f"/voices/{id}")).status_code == 404


async def test_a_context_is_one_stream_with_one_clock(puppet, caplog):
    caplog.set_level("INFO", "motet.requests")
    async with bare(puppet, SOCKET) as client:
        first = {"add_timestamps": True, "max_buffer_delay_ms": 0, "a hint": 1}
        await send(client, "c", "On Friday.", more=True, **first)
        pcm = await puppet.speak(seconds=1.6)
        await send(client, "c", "Please", more=True, flush=True)
        pcm += await puppet.speak(seconds=0.8)
        await send(client, "c", " come", voice="a stock voice", output_format=None)
        pcm += await puppet.speak(seconds=0.8)
        events = await client.until("done")
    assert audio(events) == pcm and max(len(json.dumps(event)) for event in events) < 1 << 16
    words, starts = zip(*timed(events), strict=True)
    assert words == ("On", "Friday.", "Please", "come")
    assert starts[0] < starts[1] < 1.6 <= starts[2] < 2.4 <= starts[3] < 3.2
    flushed = types(events).index("flush_done")
    assert [event["flush_id"] for event in events[:-1]] == [1] * (flushed + 1) + [2, 2]
    assert "ignored=a%20hint" in caplog.text


async def test_an_unfinished_sentence_waits_for_the_buffer_delay(puppet):
    async with bare(puppet, SOCKET) as client:
        await send(client, "c", "Well", more=True, max_buffer_delay_ms=60_000)
        assert await pending(client) == [] and not puppet.running
        await send(client, "c", " then", more=True, max_buffer_delay_ms=1)
        pcm = await puppet.speak()
        assert audio([await client.next()]) == pcm


async def test_a_later_generation_config_applies_to_later_text(puppet):
    async with bare(puppet, SOCKET) as client:
        await send(client, "c", "Slow. ", more=True, add_timestamps=True)
        await send(client, "c", "Fast.", generation_config={"speed": 2})
        for _ in range(2):
            await puppet.speak(seconds=0.8)
        events = await client.until("done")
        assert await pending(client) == []
    assert len(audio(events)) == 2 * 24000 * 1.2
    assert [word for word, _ in timed(events)] == ["Slow.", "Fast."]
    assert 0.8 <= timed(events)[1][1] < 1.2


async def test_an_id_may_be_used_again_at_once(puppet):
    async with bare(puppet, SOCKET) as client:
        for text in ("One.", "", "Two."):
            await send(client, "c", text)
        for _ in range(2):
            pcm = await puppet.speak()
            assert audio(await client.until("done")) == pcm
        assert await pending(client) == []


async def test_a_context_waits_for_no_other_and_a_cancel_ends_it_in_silence(puppet):
    async with bare(puppet, SOCKET) as client:
        await send(client, "old", "Never finished.")
        old = await puppet.submitted()
        await send(client, "new", "Hello.")
        await puppet.speak()
        assert {event["context_id"] for event in await client.until("done")} == {"new"}
        for id in ("old", "unknown"):
            await client.socket.send(json.dumps({"context_id": id, "cancel": True}))
        assert await pending(client) == [] and old not in puppet.running


@pytest.mark.parametrize("cause", [5, "a" * 20_000, "engine"], ids=["type", "length", "engine"])
async def test_an_error_ends_its_own_context_and_no_other(puppet, cause):
    async with bare(puppet, SOCKET) as client:
        await send(client, "good", "Hello.")
        good = await puppet.submitted()
        await send(client, "bad", "One. Tw", more=True)
        bad = await puppet.submitted()
        puppet.fail(bad) if cause == "engine" else await send(client, "bad", cause, more=True)
        error = await client.next()
        assert (error["type"], error["context_id"], error["done"]) == ("error", "bad", False)
        await send(client, "bad", "o. Three. ", more=True)
        await send(client, "bad", "")
        await client.socket.send("not JSON")
        assert [event["context_id"] for event in await pending(client)] == [None]
        assert puppet.running == [good]
        await send(client, "bad", "")
        assert (await client.next())["type"] == "done"


async def test_open_contexts_are_limited_and_abandoned_ones_expire(puppet, monkeypatch):
    async with bare(puppet, SOCKET) as client:
        for id in range(257):
            await send(client, str(id), "", more=True)
        error = await client.next()
        assert (error["context_id"], error["error_code"]) == ("256", "overloaded")
    monkeypatch.setattr("motet.server.sockets.contexts.ABANDONED_SECONDS", 0.3)
    async with bare(puppet, SOCKET) as client:
        await send(client, "c", "Hello. ", more=True)
        await puppet.speak()
        await until(lambda: puppet.metric("requests_open") == 0)
        assert set(types(await pending(client))) == {"chunk"}
