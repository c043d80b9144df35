"""The requests of Open WebUI 0.12.4 and wyoming-openai 0.8.0, which are too heavy to run here."""

import struct

import httpx
import pytest

from tests.decoding import decode
from tests.server.sockets.talking import audio, message, of_type, realtime

pytestmark = pytest.mark.clients

TEXT = "Hello."
PROMPT = "You are a text-to-speech engine. Do not answer the message."
PCM = {"type": "audio/pcm", "rate": 24000}
KEY = {"Authorization": "Bearer any"}


def check_completed(events):
    assert not of_type(events, "error")
    (created,) = of_type(events, "response.created")
    done = events[-1]["response"]
    assert (done["id"], done["status"]) == (created["response"]["id"], "completed")
    assert abs(decode(audio(events), "pcm")[0]).max() > 0.05


def test_open_webui_fills_its_pickers_and_gets_an_mp3(demo_server):
    with httpx.Client(base_url=f"{demo_server.url}/v1", trust_env=False, timeout=None) as http:
        voices = http.get("/audio/voices").json()["voices"]
        assert {voice["id"]: voice["name"] for voice in voices} == {"ada": "ada"}
        assert [model["id"] for model in http.get("/audio/models").json()["models"]] == ["demo"]
        body = {"input": TEXT, "voice": "alloy", "model": "tts-1"}
        reply = http.post("/audio/speech", json=body, headers=KEY)
    assert reply.headers["content-type"] == "audio/mpeg"
    assert abs(decode(reply.content, "mp3")[0]).max() > 0.05


async def test_open_webui_over_realtime(demo_server):
    shared = {"output_modalities": ["audio"], "tools": [], "tool_choice": "none"}
    shared["instructions"] = PROMPT
    sound = {
        "input": {"turn_detection": None, "transcription": None},
        "output": {"format": PCM, "voice": "alloy"},
    }
    async with realtime(demo_server, additional_headers=KEY) as client:
        assert client.created["type"] == "session.created"
        await client.send("session.update", session={"type": "realtime", "audio": sound, **shared})
        assert (await client.next())["type"] == "session.updated"
        await client.respond(TEXT, conversation="none", **shared)
        events = await client.until("response.done")
    assert not of_type(events, "session.updated")  # on each, it would ask again
    check_completed(events)


def test_wyoming_takes_it_for_openai_and_gets_an_open_ended_wav(demo_server):
    http = demo_server.http
    assert http.get("/v1/readyz").status_code == http.get("/v1/test").status_code == 404
    assert http.get("/health").text != "OK"
    fields = {"model": "tts-1", "voice": "alloy", "seed": 1}
    wav = demo_server.speak(TEXT, response_format="wav", **fields).content
    assert struct.unpack_from("<HI8x4sI", wav, 22) == (1, 24000, b"data", 0xFFFFFFFF)
    assert wav[44:] == demo_server.speak(TEXT, **fields).content


async def test_wyoming_over_realtime(demo_server):
    session = {
        "type": "realtime",
        "output_modalities": ["audio"],
        "tool_choice": "none",
        "instructions": PROMPT,
        "audio": {"output": {"voice": "alloy", "format": PCM, "speed": 1.2}},
    }
    response = {"conversation": "none", "output_modalities": ["audio"], "input": [message(TEXT)]}
    async with realtime(demo_server, additional_headers=KEY) as client:
        await client.send("session.update", session=session)
        await client.send("response.create", response=response)
        events = await client.until("response.done")
    check_completed(events)
    (spoken,) = of_type(events, "response.output_audio_transcript.done")
    assert spoken["transcript"] == TEXT
