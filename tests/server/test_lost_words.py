"""Every protocol says so when the model has twice failed to speak a sentence."""

import asyncio
import json

import pytest

from motet.speech import early_stop
from tests.server.sockets.talking import bare, realtime

CARTESIA = {
    "transcript": "Hello.",
    "voice": "default",
    "output_format": {"container": "raw", "sample_rate": 24000},
    "context_id": "a",
}


@pytest.fixture
def failing(puppet, monkeypatch):
    """The guard takes each of the puppet's generations for an early stop."""
    monkeypatch.setattr(early_stop, "is_too_short", lambda *_: True)
    return puppet


async def fail_twice(puppet):
    return await puppet.speak() + await puppet.speak()


@pytest.mark.parametrize(
    ("asking", "trailer"), [(b"TE: trailers\r\n", b"x-finish-reason: guard\r\n"), (b"", b"")]
)
async def test_a_byte_stream_has_a_trailer_if_asked_and_its_connection_stays_usable(
    failing, asking, trailer
):
    body = json.dumps({"input": "Hello.", "response_format": "pcm"}).encode()
    reader, writer = await asyncio.open_connection(*failing.address)
    writer.write(b"POST /v1/audio/speech HTTP/1.1\r\n%b" % asking)
    writer.write(b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
    await fail_twice(failing)
    await reader.readuntil(b"\r\n0\r\n")
    writer.write(b"GET /health HTTP/1.1\r\nConnection: close\r\n\r\n")
    assert (await reader.read()).startswith(trailer + b"\r\nHTTP/1.1 200")
    writer.close()


@pytest.mark.parametrize("stream", [True, False])
async def test_asking_for_a_trailer_does_not_change_the_audio(failing, stream):
    failing.http.headers["te"] = "trailers"
    body = {"input": "Hello.", "response_format": "pcm", "stream": stream}
    reply = asyncio.create_task(failing.http.post("/v1/audio/speech", json=body))
    first, second = await failing.speak(), await failing.speak()
    assert (await reply).content == (first + second if stream else second)


async def test_a_vendor_s_whole_file_has_the_header(failing):
    reply = asyncio.create_task(failing.http.post("/v1/text-to-speech/ada", json={"text": "Hi."}))
    await fail_twice(failing)
    assert (await reply).headers["x-finish-reason"] == "guard"


async def test_a_realtime_response_is_completed_and_names_the_guard(failing):
    async with realtime(failing) as client:
        await client.respond("Hello.")
        await fail_twice(failing)
        response = (await client.until("response.done"))[-1]["response"]
    assert (response["status"], response["finish_reason"]) == ("completed", "guard")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/tts/websocket", CARTESIA),
        ("/v1/text-to-speech/ada/multi-stream-input", {"text": "Hello.", "close_context": True}),
    ],
)
async def test_a_vendor_s_last_message_names_the_guard(failing, path, message):
    async with bare(failing, path) as client:
        await client.socket.send(json.dumps(message))
        await fail_twice(failing)
        while not ((event := await client.next()).get("done") or event.get("isFinal")):
            pass
    assert event["finish_reason"] == "guard"
