"""`motet serve A B C`, from the command line to the audio."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from motet.engine.host import _names
from motet.engine.settings import Settings
from motet.errors import StartupError
from motet.models.hub import DEMO
from motet.voices.store import VoiceStore
from tests.goldens import CASES
from tests.servers import PATIENCE
from tests.speech.scripted import BASE, CODECS, CUSTOM, MOSS

LOADED = (CUSTOM, BASE, MOSS)
NAMES = [folder.name for folder in LOADED]


@pytest.fixture
def server(servers):
    return servers(*LOADED, "--codec", CODECS[MOSS])


def test_each_checkpoint_gives_its_goldens_beside_the_others(server):
    cases = [
        case
        for folder in LOADED
        for case in [case for case in CASES if case.checkpoint.folder == folder][:2]
    ]

    def speak(case):
        body = case.body | {"model": case.checkpoint.folder.name}
        return server.http.post("/v1/audio/speech", json=body).raise_for_status()

    with ThreadPoolExecutor(len(cases)) as threads:
        for case, reply in zip(cases, threads.map(speak, cases), strict=True):
            assert reply.headers["x-model"] == case.checkpoint.folder.name
            np.testing.assert_allclose(np.frombuffer(reply.content, np.int16), case.pcm, atol=1)
    server.wait_idle()
    assert all(server.metric("model_audio_seconds_total", model=name) > 0 for name in NAMES)


def test_the_lists_and_the_metrics_cover_every_checkpoint(server):
    get = server.http.get
    assert [model["id"] for model in get("/v1/models").json()["data"]] == NAMES
    assert [model["id"] for model in get("/v1/audio/models").json()["models"]] == NAMES
    assert [m["model_id"] for m in get("/v1/models", headers={"xi-api-key": "-"}).json()] == NAMES
    assert get(f"/v1/models/{BASE.name}").json()["task_type"] == "Base"
    assert get("/v1/audio/voices").json()["voices"]
    assert not get("/v1/audio/voices", params={"model": BASE.name}).json()["voices"]
    assert [server.metric("info", model=name) for name in NAMES] == [1, 1, 1]


def test_a_vendors_model_id_chooses_a_checkpoint(server):
    short = {"motet": {"max_new_tokens": 4, "raw": True}}
    output = {"container": "raw", "sample_rate": 24000}
    for path, body in [
        ("/tts/bytes", {"transcript": "Hi.", "voice": "default", "output_format": output}),
        ("/v1/text-to-speech/default", {"text": "Hi."}),
    ]:
        assert server.http.post(path, json=body | short | {"model_id": "sonic-3"}).is_success
        refusal = server.http.post(path, json=body | short | {"model_id": BASE.name})
        assert "only in cloned voices" in refusal.text


def test_two_checkpoints_cannot_have_one_name():
    with pytest.raises(StartupError, match="Two checkpoints are called"):
        _names(Settings(str(CUSTOM), more_models=(str(CUSTOM),)))
    assert _names(Settings("demo", served_name="a", more_models=("demo",))) == ["a", "demo"]


@pytest.mark.slow
def test_the_command_line_keeps_a_described_speaker_as_a_clip(tmp_path):
    design = shutil.copytree(DEMO, tmp_path / "design")  # random weights stop within a second
    config = json.loads((design / "config.json").read_text())
    (design / "config.json").write_text(json.dumps(config | {"tts_model_type": "voice_design"}))
    sampling = json.loads((design / "generation_config.json").read_text())
    greedy = {"do_sample": False, "subtalker_dosample": False}  # the command takes no seed
    (design / "generation_config.json").write_text(json.dumps(sampling | greedy))
    text = "Good morning. It is a lovely day."
    flags = ["--prompt", "Low.", "--keep-speaker", "--model", design, "--transcript", text]
    command = [sys.executable, "-m", "motet", "voices", "create", "ben", "--voices-dir", tmp_path]
    subprocess.run([*command, *flags], check=True, timeout=PATIENCE)
    voice, clip = VoiceStore(tmp_path).read("ben")
    assert (voice.type, voice.designed_from, voice.ref_text) == ("audio_sample", "Low.", text)
    assert clip.startswith(b"RIFF")
