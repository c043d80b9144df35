"""The code in the README and the guides runs as it is written, and makes what it says."""

import json
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from motet.models.hub import DEMO
from tests.docs.pages import GUIDES, ROOT, code_blocks, name_of
from tests.servers import FIXTURES, PATIENCE, start_server

pytestmark = pytest.mark.slow

ADDRESS = "127.0.0.1:8000"
RESULTS = {
    "README.md": ["hello.mp3", "anna.mp3"],
    "books.md": ["harbour.srt", "audiobook/01.mp3", "audiobook/02.mp3", "phrases/lights-fast.wav"],
    "cloning.md": ["cloned.mp3", "dialogue.mp3"],
    "fine-tune.md": ["tuned.mp3"],
    "home-gpu.md": ["answer.mp3"],
    "production.md": [],
    "voice-agent.md": ["call.mulaw"],
}
"""The files that each page's code writes."""


@contextmanager
def editing(path):
    document = json.loads(path.read_text())
    yield document
    path.write_text(json.dumps(document))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Small checkpoints stand in for Qwen's three kinds: presets, cloning and voice design."""
    folder = tmp_path_factory.mktemp("checkpoints")
    presets, design = (shutil.copytree(DEMO, folder / name) for name in ("presets", "design"))
    with editing(presets / "config.json") as config:
        speakers = config["talker_config"]["spk_id"]
        speakers["vivian"] = speakers["ada"]
    with editing(design / "config.json") as config:
        config["tts_model_type"] = "voice_design"
    with editing(design / "generation_config.json") as sampling:  # the request has no seed
        sampling.update(do_sample=False, subtalker_dosample=False)
    with start_server(presets, FIXTURES / "qwen3-tts/base-0b6", design) as server:
        yield server


@pytest.fixture(scope="module")
def recording(server):
    text = "Good morning, and thank you for calling."
    return server.speak(text, response_format="wav", stream=False).raise_for_status().content


def as_shell(block):
    if block.language == "python":
        return shlex.join([sys.executable, "-c", block.code])
    return block.code


@pytest.mark.parametrize("page", [ROOT / "README.md", *GUIDES], ids=name_of)
def test_a_pages_code_runs(page, server, recording, tmp_path):
    (tmp_path / "motet").symlink_to(ROOT / "motet")
    (tmp_path / "anna.wav").write_bytes(recording)
    script = "\n".join(as_shell(block) for block in code_blocks(page) if block.is_tested)
    assert script
    script = script.replace(ADDRESS, server.url.removeprefix("http://"))
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "MOTET_VOICES_DIR": str(server.voices_dir),
        "HF_HUB_OFFLINE": "1",
        "no_proxy": "127.0.0.1",
    }

    command = ["bash", "-e", "-o", "pipefail", "-c", script]
    subprocess.run(command, cwd=tmp_path, env=environment, timeout=PATIENCE, check=True)

    for name in RESULTS[page.name]:
        content = (tmp_path / name).read_bytes()
        assert content, name
        assert not content.startswith(b'{"error"'), content
