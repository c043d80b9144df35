"""Each real client gets intelligible speech, given nothing but the base URL and the key."""

import shutil
from pathlib import Path

import pytest
import soundfile

from tests.servers import FIXTURES

pytestmark = pytest.mark.clients

SPEAK = Path(__file__).parent / "programs/speak.py"
SENTENCES = [
    "I will call you back as soon as the meeting is over.",
    "Please remember to water the plants before you leave.",
]


@pytest.mark.parametrize(
    ("client", "transport"),
    [
        ("openai-speech", "http"),
        ("openai-alias", "http"),
        ("openai-realtime", "realtime"),
        ("livekit", "http"),
        ("livekit-tts-1", "http"),
        ("pipecat-http", "http"),
        ("pipecat-realtime", "realtime"),
        ("agents-http", "http"),
        ("agents-realtime", "realtime"),
        ("litellm-sse", "http"),
        ("litellm-tts-1", "http"),
    ],
)
def test_a_stock_client_is_understood(speaking, key, run, check_says, tmp_path, client, transport):
    before = speaking.metric("requests_total", transport=transport)
    run(SPEAK, client, f"{speaking.url}/v1", key, "speech", *SENTENCES)
    check_says(tmp_path / "speech", " ".join(SENTENCES))
    assert speaking.metric("requests_total", transport=transport) > before


def test_the_openai_sdk_stores_a_clip_speaks_in_it_and_deletes_it(cloning, key, run, tmp_path):
    shutil.copy(FIXTURES / "qwen3-tts/clips/a.wav", tmp_path / "clip")
    run(SPEAK, "openai-clone", f"{cloning.url}/v1", key, "clip", "Hi.")
    assert soundfile.info(tmp_path / "clip").format == "MP3"  # the speech has replaced the clip
    cloning.wait_for_log("voice=from-sdk")
    assert cloning.http.get("/v1/audio/voices/from-sdk").status_code == 404
