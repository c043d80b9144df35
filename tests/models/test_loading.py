"""Finding and opening checkpoints, and what is said when that fails."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest
import torch
from safetensors.torch import load_file, save_file

from motet.errors import StartupError
from motet.models import registry
from motet.models.placement import Placement
from tests.goldens import FIXTURES

TINY = FIXTURES / "qwen3-tts/design-1b7"
FILES = {str(p.relative_to(TINY)): p.read_bytes() for p in TINY.rglob("*") if p.is_file()}
COMMIT = "a" * 40


def load(folder):
    source = registry.find(str(folder))
    registry.prompter(source)
    with registry.reading(source):
        return registry.module(source, "model").load(source, Placement(), Placement())


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(TINY, tmp_path / "copy")


@pytest.mark.parametrize(
    "name", [name for name in FILES if "preprocessor" not in name and "tokenizer_c" not in name]
)
@pytest.mark.parametrize("fault", ["missing", "cut"])
def test_an_incomplete_checkpoint_is_named(copy, name, fault):
    if fault == "missing":
        (copy / name).unlink()
    else:
        (copy / name).write_bytes(FILES[name][:100].rpartition(b" ")[0])
    with pytest.raises(StartupError, match=str(copy)):
        load(copy)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t.pop("talker.codec_head.weight"), "lacks the tensor talker.codec_head.weight"),
        (lambda t: t.update(extra=torch.ones(1)), "unexpected tensor extra"),
        (
            lambda t: t.update({"talker.model.norm.weight": torch.ones(3)}),
            r"talker.model.norm.weight as \[3\], not \[32\]",
        ),
    ],
)
def test_a_wrong_tensor_is_named(copy, change, message):
    tensors = load_file(TINY / "model.safetensors")
    change(tensors)
    save_file(tensors, copy / "model.safetensors")
    with pytest.raises(StartupError, match=message):
        load(copy)


def test_an_unsupported_architecture_is_refused_with_the_supported_ones(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    with pytest.raises(StartupError, match=r"'llama'.*qwen3_tts, moss_tts_delay, higgs"):
        registry.find(str(tmp_path))


def test_a_path_that_does_not_exist_is_not_sent_to_the_hub():
    with pytest.raises(StartupError, match=r"no folder \./nowhere"):
        registry.find("./nowhere")


class Hub(BaseHTTPRequestHandler):
    """As much of the Hugging Face Hub as a download needs, with one model: acme/voice."""

    def do_HEAD(self):
        path = self.path.partition("?")[0]
        name = path.split("/", 5)[-1]
        if path.startswith("/acme/voice/resolve/") and name in FILES:
            body = FILES[name]
        elif path.startswith("/api/models/acme/voice/tree/"):
            tree = [{"type": "file", "path": n, "size": len(FILES[n]), "oid": n} for n in FILES]
            body = json.dumps(tree).encode()
        elif path.startswith("/api/models/acme/voice"):
            siblings = [{"rfilename": name} for name in FILES]
            body = json.dumps({"id": "acme/voice", "sha": COMMIT, "siblings": siblings}).encode()
        else:
            body = b""
        self.send_response(200 if body else 404)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", COMMIT)
        if not body:
            self.send_header("X-Error-Code", "RepoNotFound")
        self.end_headers()
        return body

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def log_message(self, *_):
        pass


FIND = """
import sys
from motet.errors import StartupError
from motet.models import registry
for name in sys.argv[1:]:
    try:
        source = registry.find(name)
        print(source.name, registry.prompter(source).capabilities.task_type, source.folder)
    except StartupError as error:
        print(error)
"""


def test_a_hub_name_is_downloaded_and_then_found_without_the_hub(tmp_path):
    hub = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    Thread(target=hub.serve_forever, daemon=True).start()
    endpoint = f"http://127.0.0.1:{hub.server_port}"

    def find(*names, home=tmp_path):
        env = os.environ | {"HF_ENDPOINT": endpoint, "HF_HUB_CACHE": str(home / "hub")}
        run = [sys.executable, "-c", FIND, *names]
        return subprocess.run(run, env=env, capture_output=True, text=True, check=True).stdout

    found, unknown = find("acme/voice", "acme/typo").splitlines()
    assert found.startswith(f"acme/voice VoiceDesign {tmp_path}")
    assert load(found.split(" ", 2)[2]).model.codebooks == 5
    assert "acme/typo is neither a folder nor a model" in unknown
    (tmp_path / "file").touch()
    assert f"Cannot store acme/voice in {tmp_path}/file" in find(
        "acme/voice", home=tmp_path / "file"
    )

    hub.shutdown()
    hub.server_close()
    cached, absent = find("acme/voice", "acme/other").splitlines()
    assert cached == found
    assert "cannot be reached" in absent
