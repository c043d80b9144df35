"""Real servers on one folder of voices."""

import socket

import httpx
import numpy as np
import pytest

from tests.servers import FIXTURES, start_server
from tests.speech.scripted import BASE, CODECS, HIGGS, MOSS, tone, wav

pytestmark = pytest.mark.slow

VOICES = "/v1/audio/voices"
RECORDING = (FIXTURES / "qwen3-tts/clips/a.wav").read_bytes()
NOISE = np.random.default_rng(0).normal(0, 0.1, 48_000)
CLIPS = wav(NOISE), wav(tone(2, hertz=300))  # of equal length


def upload(server, name, clip, **notes):
    form = {"name": name, **notes}
    server.http.post(VOICES, data=form, files={"audio_sample": clip}).raise_for_status()


def listed(server):
    return [voice["id"] for voice in server.http.get(VOICES).json()["voices"]]


def spoken(server, voice):
    response = server.speak(voice=voice, temperature=0, raw=True, max_new_tokens=16)
    return np.frombuffer(response.raise_for_status().content, np.int16).astype(int)


def alike(one, other):
    return len(one) == len(other) and np.abs(one - other).max() <= 1


def test_two_servers_see_each_other_s_changes_and_a_killed_upload_harms_nothing(tmp_path):
    flags = ("--voices-dir", tmp_path)
    with start_server(BASE, *flags) as first, start_server(BASE, *flags) as second:
        upload(first, "anna", CLIPS[0])
        assert listed(second) == ["anna"]
        old = spoken(second, "anna")
        upload(first, "anna", CLIPS[1], replace="true")
        new = spoken(second, "anna")
        assert alike(new, spoken(first, "anna")) and not alike(new, old)
        upload(second, "bob", RECORDING)
        first.http.delete(f"{VOICES}/bob").raise_for_status()
        assert second.speak(voice="bob").json()["error"]["code"] == "voice_not_found"

        request = httpx.Request(
            "POST", first.url, data={"name": "anna"}, files={"audio_sample": CLIPS[0]}
        )
        head = "".join(f"{name}: {value}\r\n" for name, value in request.headers.items())
        with socket.create_connection(first.address) as connection:
            connection.sendall(f"POST {VOICES} HTTP/1.1\r\n{head}\r\n".encode())
            connection.sendall(request.read()[:50_000])
            assert listed(first) == ["anna"]
            first.process.kill()
            first.process.wait()
        assert alike(spoken(second, "anna"), new)
    assert [path.name for path in tmp_path.iterdir()] == ["anna.voice"]
    with start_server(BASE, *flags) as restarted:
        assert alike(spoken(restarted, "anna"), new)


@pytest.mark.parametrize("model", [BASE, MOSS, HIGGS], ids=lambda model: model.name)
def test_clips_of_equal_length_share_no_voice_and_each_is_encoded_once(model):
    codec = ("--codec", CODECS[model]) if model in CODECS else ()
    with start_server(model, *codec) as server:
        for name, clip in zip("ab", CLIPS, strict=True):
            upload(server, name, clip, ref_text="The same words.")
        a, b, a_again, b_again = (spoken(server, name) for name in "abab")
        assert alike(a, a_again) and alike(b, b_again) and not alike(a, b)
        assert [server.metric("voice_cache_total", result=r) for r in ("miss", "hit")] == [2, 2]
