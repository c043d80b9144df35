"""ElevenLabs' API, message by message. `tests/clients` drives the real clients."""

import asyncio
import base64
import json

import pytest
from websockets import InvalidStatus

from tests.server.sockets.talking import bare

SPEAK = "/v1/text-to-speech/ada"
MULTI = f"{SPEAK}/multi-stream-input?output_format=pcm_24000"
SINGLE = f"{SPEAK}/stream-input?output_format=pcm_24000"


async def send(client, **message):
    await client.socket.send(json.dumps(message))


async def until_final(client):
    events = [await client.next()]
    while not events[-1]["isFinal"]:
        events.append(await client.next())
    return events


async def pending(client):
    """Return all that the server has sent so far. It answers messages in order."""
    await send(client, context_id="marker", text=5)
    events = [await client.next()]
    while events[-1]["contextId"] != "marker":
        events.append(await client.next())
    return events[:-1]


def audio(events, key="audio"):
    return b"".join(base64.b64decode(event[key] or "") for event in events)


@pytest.mark.parametrize(
    ("query", "media_type", "bytes_a_second"),
    [
        ("", "audio/mpeg", 16_000),
        ("?output_format=mp3_22050_32", "audio/mpeg", 4000),
        ("/stream?output_format=ulaw_8000", "audio/pcmu", 8000),
        ("/stream?output_format=pcm_16000", "audio/pcm", 32_000),
        ("?output_format=wav_48000", "audio/wav", 96_000),
    ],
)
async def test_the_format_comes_from_the_query(puppet, query, media_type, bytes_a_second):
    body = {"text": "Hi.", "voice_settings": {"stability": 0.5, "speed": 0.5}, "seed": None}
    reply = asyncio.create_task(puppet.http.post(SPEAK + query, json=body))
    await puppet.speak(seconds=0.8)
    reply = await reply
    assert reply.headers["content-type"].startswith(media_type)
    assert len(reply.content) / bytes_a_second == pytest.approx(1.6, abs=0.1)
    assert reply.headers["x-ignored-fields"] == "stability"


@pytest.mark.parametrize("route", ["with-timestamps", "stream/with-timestamps"])
@pytest.mark.parametrize(
    "text", [' Hi,  Ann <break time="1s"/> 你好。\n', 'A <break time="1s"/> b.']
)
async def test_the_characters_are_the_text_and_cover_all_the_audio(puppet, route, text):
    url = f"{SPEAK}/{route}?output_format=pcm_24000"
    reply = asyncio.create_task(puppet.http.post(url, json={"text": text}))
    for _ in range(2):
        await puppet.speak(seconds=0.8)
    lines = [json.loads(line) for line in (await reply).text.splitlines()]
    assert len(audio(lines, "audio_base64")) == 2 * 24000 * 2.6
    assert all(line["alignment"] == line["normalized_alignment"] for line in lines)
    alignments = [line["alignment"].values() for line in lines if line["alignment"]]
    rows = [row for alignment in alignments for row in zip(*alignment, strict=True)]
    assert "".join(character for character, _, _ in rows) == text
    times = [time for _, start, end in rows for time in (start, end)]
    assert times == sorted(times) and times[-1] == 2.6


@pytest.mark.parametrize(
    ("path", "status", "code", "param"),
    [
        ("/v1/text-to-speech/21m00Tcm/{}", 404, "voice_not_found", "voice_id"),
        (SPEAK + "/{}?output_format=mp3_44100_7", 400, "invalid_value", "output_format"),
        (SPEAK + "/{}?output_format=flac", 400, "invalid_value", "output_format"),
        (SPEAK + "/{}?language_code=tlh", 400, "invalid_value", "language_code"),
    ],
)
async def test_requests_and_handshakes_get_elevenlabs_error(puppet, path, status, code, param):
    reply = await puppet.http.post(path.format("stream"), json={"text": "Hi."})
    with pytest.raises(InvalidStatus) as refused:
        async with bare(puppet, path.format("multi-stream-input")):
            pass
    assert reply.status_code == refused.value.response.status_code == status
    for body in (reply.content, refused.value.response.body):
        detail = json.loads(body)["detail"]
        assert (detail["code"], detail["status"], detail["param"]) == (code, code, param)
    assert puppet.metric("requests_total", transport="elevenlabs", outcome="invalid") == 2


async def test_only_elevenlabs_key_header_selects_its_list_of_models(puppet):
    (model,) = (await puppet.http.get("/v1/models", headers={"xi-api-key": "any"})).json()
    assert {"language_id": "en", "name": "English"} in model["languages"]
    assert (await puppet.http.get("/v1/models")).json()["object"] == "list"
    assert (await puppet.http.get("/v2/voices?search=zzz")).json()["voices"] == []
    assert (await puppet.http.get("/v1/voices")).json()["voices"][0]["voice_id"] == "ada"


@pytest.mark.parametrize(("query", "second_start"), [("", 0), ("&sync_alignment=true", 800)])
async def test_each_plugin_gets_the_clock_that_it_counts_on(puppet, query, second_start):
    async with bare(puppet, f"{MULTI}&auto_mode=true{query}") as client:
        pcm = b""
        await send(client, context_id="c", text=" ")
        for text in ("On\tFriday.", "Please"):
            await send(client, context_id="c", text=text)
            pcm += await puppet.speak(seconds=0.8)
        await send(client, context_id="c", close_context=True)
        *events, final = await until_final(client)
    assert audio(events) == pcm and final == {"contextId": "c", "audio": None, "isFinal": True}
    first, second = [event["alignment"] for event in events if event["alignment"]]
    assert "".join(first["chars"] + second["chars"]) == "On Friday. Please "
    for alignment, start in ((first, 0), (second, second_start)):
        assert alignment["charStartTimesMs"][-1] + alignment["charDurationsMs"][-1] == start + 800


async def test_closing_a_context_speaks_the_rest_and_closing_it_again_cancels(puppet):
    async with bare(puppet, MULTI) as client:
        await send(client, text="")
        await send(client, context_id="unknown", close_context=True)
        await send(client, context_id="c", text="Half a")
        assert await pending(client) == [] and not puppet.running
        await send(client, context_id="c", close_context=True)
        await puppet.submitted()
        await send(client, context_id="c", close_context=True)
        assert await pending(client) == [{"contextId": "c", "audio": None, "isFinal": True}]
        assert not puppet.running


async def test_a_quiet_context_speaks_what_it_holds_and_waits_for_a_slow_engine(
    puppet, monkeypatch
):
    monkeypatch.setattr("motet.server.sockets.contexts.ABANDONED_SECONDS", 0.02)
    async with bare(puppet, MULTI) as client:
        await send(client, context_id="c", text="Half a")
        id = await puppet.submitted()
        await asyncio.sleep(0.1)
        assert puppet.running == [id]
        pcm = puppet.sound(id)
        assert audio([await client.next()]) == pcm


async def test_after_a_failure_the_id_is_free_and_the_socket_closes_when_told(puppet):
    async with bare(puppet, MULTI) as client:
        await send(client, context_id="c", text="One", flush=True)
        puppet.fail(await puppet.submitted())
        assert (await client.next())["error"] == "generation_failed"
        await send(client, context_id="c", text="Two", flush=True)
        await send(client, close_socket=True)
        pcm = await puppet.speak()
        assert audio(await until_final(client)) == pcm
        assert await client.close_code() == 1000


@pytest.mark.parametrize(("fails", "code"), [(False, 1000), (True, 1011)])
async def test_the_single_socket_ends_with_its_text(puppet, fails, code):
    async with bare(puppet, SINGLE) as client:
        for text in (" ", "Hello ", ""):
            await send(client, text=text)
        puppet.fail(await puppet.submitted()) if fails else await puppet.speak()
        assert ("error" in (await until_final(client))[-1]) == fails
        assert await client.close_code() == code
