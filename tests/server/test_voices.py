import base64
import json
import shutil
import zipfile

import numpy as np
import pytest

from tests.server.wire import error_of
from tests.servers import FIXTURES, start_server

VOICES = "/v1/audio/voices"
SHORT = {"raw": True, "seed": 1, "max_new_tokens": 3}
CLIP = (FIXTURES / "qwen3-tts/clips/a.wav").read_bytes()


def form(**fields):
    """As multipart, though it has no file."""
    return {name: (None, value) for name, value in fields.items()}


def samples(pcm):
    return np.frombuffer(pcm, np.int16).astype(int)


@pytest.fixture
def cloning_server(servers):
    return servers(FIXTURES / "qwen3-tts/base-0b6")


def test_an_alias_is_created_listed_spoken_and_deleted(small_server):
    http, note = small_server.http, "Café <b>voice</b>"
    made = http.post(VOICES, files=form(name="Alloy", preset="vivian", speaker_description=note))
    voice = made.json()
    assert voice.pop("created_at") > 1_700_000_000
    assert voice == {
        "id": "alloy",
        "object": "audio.voice",
        "name": "alloy",
        "type": "alias",
        "duration": None,
        "ref_text": None,
        "speaker_description": note,
    }
    assert http.get(f"{VOICES}/ALLOY").json() == made.json()
    listed = http.get(VOICES).json()["voices"]
    assert made.json() in listed
    assert [v["id"] for v in listed] == sorted(v["name"] for v in listed)
    spoken = small_server.speak(voice="alloy", **SHORT)
    assert spoken.headers["x-voice"] == "alloy"
    assert spoken.content == small_server.speak(voice="vivian", **SHORT).content
    assert http.delete(f"{VOICES}/alloy").json() == {
        "id": "alloy",
        "object": "audio.voice.deleted",
        "deleted": True,
        "success": True,
    }
    for method in ("GET", "DELETE"):
        assert error_of(http.request(method, f"{VOICES}/alloy"))[:2] == (404, "voice_not_found")


def test_a_name_in_use_is_replaced_only_when_asked_and_unknown_fields_are_named(small_server):
    def store(**fields):
        return small_server.http.post(VOICES, files=form(name="小雨 Lee", **fields))

    first = store(preset="vivian", colour="red")
    assert (first.json()["id"], first.headers["x-ignored-fields"]) == ("小雨 lee", "colour")
    assert store(preset="vivian").json() == first.json()
    assert error_of(store(preset="ryan")) == (409, "voice_exists", "name")
    assert store(preset="ryan", replace="true").is_success
    spoken = small_server.speak(voice="小雨 LEE", **SHORT)
    assert spoken.content == small_server.speak(voice="ryan", **SHORT).content
    assert small_server.http.delete(f"{VOICES}/小雨 Lee").is_success


def test_a_voice_s_settings_speak_as_the_same_fields_of_a_request_do(small_server):
    settings = {"language": "en", "speed": 1.5, "volume": 0.5, "pronunciations": {"there": "you"}}
    texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in settings.items()}
    voice = small_server.http.post(VOICES, files=form(name="set", preset="ryan", **texts)).json()
    assert settings.items() <= voice.items()
    short = {"seed": 1, "max_new_tokens": 30}
    spoken = small_server.speak(voice="set", **short).raise_for_status().content
    assert spoken == small_server.speak(voice="ryan", **settings, **short).content
    assert spoken != small_server.speak(voice="ryan", **short).content
    assert small_server.http.delete(f"{VOICES}/set").is_success


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (form(preset="ryan"), (400, "missing_parameter", "name")),
        (form(name="a"), (400, "missing_parameter", "audio_sample")),
        (form(name="../a", preset="ryan"), (400, "invalid_value", "name")),
        (form(name="a", preset="bob"), (400, "voice_not_found", "preset")),
        (form(name="a", preset="ryan", speed="nan"), (400, "invalid_value", "speed")),
        (form(name="a", preset="ryan", language="elvish"), (400, "invalid_value", "language")),
        (
            form(name="a", preset="ryan", pronunciations="[]"),
            (400, "invalid_value", "pronunciations"),
        ),
        (form(name="Ryan", preset="vivian"), (409, "voice_is_preset", "name")),
        (form(name="a", audio_sample="a.wav"), (400, "invalid_value", "audio_sample")),
        (form(name="a") | {"audio_sample": CLIP}, (400, "unsupported_parameter", "audio_sample")),
    ],
)
def test_a_bad_form_is_refused_and_stores_nothing(small_server, files, expected):
    before = small_server.http.get(VOICES).json()
    assert error_of(small_server.http.post(VOICES, files=files)) == expected
    assert small_server.http.get(VOICES).json() == before


@pytest.mark.parametrize(
    "content_type", ["multipart/form-data", "multipart/form-data; boundary=x", "application/json"]
)
def test_what_is_not_a_form_is_told_so(small_server, content_type):
    headers = {"content-type": content_type}
    response = small_server.http.post(VOICES, content=b'{"name": "a"}', headers=headers)
    assert error_of(response) == (400, "invalid_value", None)
    assert "form" in response.json()["error"]["message"]


def test_a_preset_can_be_read_but_not_deleted(small_server):
    assert small_server.http.get(f"{VOICES}/ryan").json()["type"] == "preset"
    assert error_of(small_server.http.delete(f"{VOICES}/ryan"))[:2] == (409, "voice_is_preset")


@pytest.mark.slow
def test_an_uploaded_clip_speaks_and_is_encoded_once(cloning_server):
    server = cloning_server
    assert error_of(server.speak()) == (400, "voice_required", "voice")
    assert error_of(server.speak(voice="ryan")) == (400, "voice_not_found", "voice")
    fields = form(name="anna", consent="c", ref_text="Counted once.", prompt="")
    voice = server.http.post(VOICES, files=fields | {"audio_sample": ("a.bin", CLIP)}).json()
    assert (voice["type"], voice["duration"]) == ("audio_sample", 1.02)
    first = server.speak(voice="anna", seed=1, max_new_tokens=3, task_type="base")
    hits, misses = (server.metric("voice_cache_total", result=r) for r in ("hit", "miss"))
    assert server.speak(voice="anna", seed=1, max_new_tokens=3).content == first.content
    assert server.metric("voice_cache_total", result="hit") == hits + 1
    assert server.metric("voice_cache_total", result="miss") == misses
    broken = server.http.post(VOICES, files=form(name="anna") | {"audio_sample": b"not audio"})
    assert error_of(broken) == (400, "invalid_audio", "audio_sample")
    assert server.http.get(f"{VOICES}/anna").json() == voice
    assert server.http.delete(f"{VOICES}/anna").is_success


@pytest.mark.slow
def test_each_voice_of_format_1_speaks_as_its_source_does(tmp_path):
    folder = shutil.copytree(FIXTURES / "voices-format-1", tmp_path / "voices")
    with zipfile.ZipFile(folder / "anna.voice") as anna:
        clip = base64.b64encode(anna.read("clip")).decode()
    sources = {
        "alloy": {"voice": "dylan"},
        "anna": {"ref_audio": clip, "ref_text": "Good morning."},
        "narrator": {"instructions": "An old sailor, hoarse and slow."},
    }
    models = [FIXTURES / "qwen3-tts" / name for name in ("custom-1b7", "base-0b6", "design-1b7")]
    with start_server(*models, "--voices-dir", folder) as server:
        for name, source in sources.items():
            stored = server.speak(voice=name, **SHORT).raise_for_status()
            assert stored.headers["x-voice"] == name and any(stored.content)
            direct = server.speak(**source, **SHORT).content
            assert np.abs(samples(stored.content) - samples(direct)).max() <= 1
