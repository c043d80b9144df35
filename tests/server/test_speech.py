import base64
import io
import json
import wave

import numpy as np
import pytest
import soundfile

from motet.audio.formats import FORMATS
from tests.decoding import PADDING, decode
from tests.server.wire import ENDLESS, Caller, error_of, events_of

SHORT = {"raw": True, "seed": 7, "max_new_tokens": 5}
TYPES = {
    "pcm": "audio/pcm;rate=24000;channels=1",
    "wav": "audio/wav",
    "mp3": "audio/mpeg",
    "opus": "audio/ogg",
    "aac": "audio/aac",
    "flac": "audio/flac",
    "mulaw": "audio/pcmu;rate=8000",
    "alaw": "audio/pcma;rate=8000",
}


def test_the_headers_say_what_was_used(small_server):
    headers = {"x-request-id": "call-7.a_b", "accept-encoding": "gzip"}
    body = {"input": "Hi.", "model": "tts-1", "voice": "alloy", "response_format": "pcm", **SHORT}
    response = small_server.http.post("/v1/audio/speech", json=body, headers=headers)
    assert len(response.content) == 5 * 3840
    assert {k: v for k, v in response.headers.items() if k != "date"} == {
        "content-type": TYPES["pcm"],
        "transfer-encoding": "chunked",
        "cache-control": "no-store",
        "x-accel-buffering": "no",
        "x-request-id": "call-7.a_b",
        "x-model": "endless",
        "x-voice": "ryan",
        "x-seed": "7",
        "x-sample-rate": "24000",
        "x-channels": "1",
        "x-bit-depth": "16",
    }


@pytest.mark.parametrize("id", ["", "a b", "x" * 65, "a=1", '"<b>"'])
def test_an_unfit_request_id_is_replaced(small_server, id):
    response = small_server.http.get("/health", headers={"x-request-id": id})
    assert response.headers["x-request-id"].startswith("req_")


def test_the_drawn_seed_repeats_the_request(small_server):
    first, other = (small_server.speak(raw=True, max_new_tokens=5) for _ in range(2))
    again = small_server.speak(raw=True, max_new_tokens=5, seed=int(first.headers["x-seed"]))
    assert again.content == first.content != other.content


def test_the_default_is_streamed_mp3(small_server):
    response = small_server.speak(response_format=None, **SHORT)
    assert response.headers["content-type"] == "audio/mpeg"
    assert response.headers["transfer-encoding"] == "chunked"


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_has_the_length_of_pcm_as_bytes_events_and_a_file(small_server, format):
    streamed = small_server.speak(response_format=format, **SHORT)
    whole = small_server.speak(response_format=format, stream=False, **SHORT)
    sse = small_server.speak(response_format=format, stream_format="sse", **SHORT)
    *deltas, _ = events_of(sse.content)
    joined = b"".join(base64.b64decode(event["audio"], validate=True) for event in deltas)
    assert streamed.headers["content-type"] == whole.headers["content-type"] == TYPES[format]
    assert sse.headers["content-type"] == "text/event-stream"
    assert int(whole.headers["content-length"]) == len(whole.content)
    for data in (streamed.content, whole.content, joined):
        samples, rate = decode(data, format, int(streamed.headers["x-sample-rate"]))
        assert 0 <= len(samples) - 0.4 * rate <= PADDING.get(format, 0)
    assert joined[:20] == streamed.content[:20]


@pytest.mark.parametrize("format", FORMATS)
def test_sound_leaves_while_the_generation_runs(small_server, format):
    with Caller(small_server, ENDLESS | {"response_format": format, "stream": True}) as caller:
        data = b"".join(caller.response.read1() for _ in range(3))
        data += caller.response.read(caller.response.chunk_left or 0)  # the rest of a frame
        assert small_server.metric("requests_open") == 1
    assert np.abs(decode(data, format, 8000)[0]).max() > 0.001


def test_events_end_with_the_reason_and_the_usage_that_a_file_has_in_its_headers(small_server):
    *deltas, done = events_of(small_server.speak(stream_format="sse", **SHORT).content)
    headers = small_server.speak(stream=False, **SHORT).headers
    spent = int(headers["x-prompt-tokens"])
    assert spent > 5
    assert (headers["x-finish-reason"], headers["x-completion-tokens"]) == ("length", "5")
    assert {event["type"] for event in deltas} == {"speech.audio.delta"}
    assert done == {
        "type": "speech.audio.done",
        "finish_reason": "length",
        "usage": {"input_tokens": spent, "output_tokens": 5, "total_tokens": spent + 5},
    }


def test_wav_is_open_ended_when_streamed_and_exact_when_whole(small_server):
    pcm = small_server.speak(**SHORT).content
    streamed = small_server.speak(response_format="wav", **SHORT).content
    assert streamed[4:8] == streamed[40:44] == b"\xff" * 4
    assert streamed[44:] == pcm
    whole = small_server.speak(response_format="wav", stream=False, **SHORT).content
    with wave.open(io.BytesIO(whole)) as file:
        assert file.getparams()[:4] == (1, 2, 24000, len(pcm) // 2)


@pytest.mark.slow
def test_several_segments_share_one_container(tiny_server):
    asked = {"input": "The taxi is here, and it waits for you by the door. " * 30, "seed": 1}
    pcm = tiny_server.speak(**asked).content
    wav = tiny_server.speak(response_format="wav", **asked).content
    flac = tiny_server.speak(response_format="flac", stream=True, **asked).content
    assert (wav.count(b"RIFF"), flac.count(b"fLaC")) == (1, 1)
    assert len(wav) - 44 == len(pcm) == 2 * len(decode(flac, "flac")[0])


@pytest.mark.parametrize("delivery", [{}, {"stream": False}])
def test_rate_and_speed_are_applied_and_declared(small_server, delivery):
    response = small_server.speak(sample_rate=16000, speed=2, **SHORT, **delivery)
    assert response.headers["content-type"] == "audio/pcm;rate=16000;channels=1"
    assert response.headers["x-sample-rate"] == "16000"
    assert len(response.content) == 2 * 16000 * 0.4 / 2


def test_the_peers_spellings_mean_the_same(small_server):
    ours = small_server.speak(voice="vivian", instructions="Low.", response_format="mulaw", **SHORT)
    theirs = small_server.speak(
        speaker="Vivian", instruct="Low.", response_format="ulaw", extra_params=SHORT
    )
    assert "x-ignored-fields" not in theirs.headers
    assert theirs.content == ours.content


def test_unknown_fields_are_named_and_cannot_break_the_header(small_server):
    unknown = {"clip": 1, "a,b\r\nx-evil: é": 2, "n" * 100_000: 3} | {f"f{i}": i for i in range(30)}
    names = small_server.speak(**SHORT, **unknown).headers["x-ignored-fields"].split(",")
    assert names[:3] == ["clip", "a%2Cb%0D%0Ax-evil%3A%20%C3%A9", "n" * 64]
    assert len(names) == 16


@pytest.mark.parametrize(
    ("fields", "code", "param"),
    [
        ({"input": None}, "missing_parameter", "input"),
        ({"input": ""}, "invalid_value", "input"),
        ({"input": "a" * 20_001}, "input_too_long", "input"),
        ({"speed": "fast"}, "invalid_value", "speed"),
        ({"speed": float("nan")}, "invalid_value", "speed"),
        ({"seed": 2**63}, "invalid_value", "seed"),
        ({"response_format": "ogg"}, "invalid_value", "response_format"),
        ({"response_format": "opus", "sample_rate": 44100}, "invalid_value", "sample_rate"),
        ({"response_format": "alaw", "sample_rate": 24000}, "invalid_value", "sample_rate"),
        ({"stream": False, "stream_format": "sse"}, "invalid_value", "stream_format"),
        ({"language": "Klingon"}, "invalid_value", "language"),
        ({"voice": "bob"}, "voice_not_found", "voice"),
        ({"duration_tokens": 9}, "unsupported_parameter", "duration_tokens"),
        ({"ref_audio": "data:audio/wav;base64,AAAA"}, "unsupported_parameter", "ref_audio"),
        ({"word_timestamps": True}, "invalid_value", "stream_format"),
    ],
)
def test_a_wrong_field_is_a_400_that_names_it(small_server, fields, code, param):
    body = json.dumps({"input": "Hi.", **fields})
    response = small_server.http.post("/v1/audio/speech", content=body)
    assert error_of(response) == (400, code, param)


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"null", b'{"input": "caf\xe9"}', b"[" * 9999],
)
def test_what_is_not_a_json_object_is_a_400(small_server, body):
    response = small_server.http.post("/v1/audio/speech", content=body)
    assert error_of(response) == (400, "invalid_json", None)


def test_a_body_saved_on_windows_is_read(small_server):
    text = json.dumps({"input": "Hello there.", "response_format": "pcm", **SHORT}, indent=1)
    body = text.replace("\n", "\r\n").encode("utf-8-sig")
    response = small_server.http.post("/v1/audio/speech", content=body)
    assert response.content == small_server.speak(**SHORT).content


@pytest.mark.parametrize(("fields", "whole"), [({}, True), ({"stream": True}, False)])
def test_flac_is_a_whole_file_unless_a_stream_is_asked_for(tiny_server, fields, whole):
    reply = tiny_server.speak(response_format="flac", raw=True, max_new_tokens=2, seed=1, **fields)
    assert ("content-length" in reply.headers) == whole
    if whole:
        assert len(soundfile.read(io.BytesIO(reply.content))[0]) == 2 * 1920
