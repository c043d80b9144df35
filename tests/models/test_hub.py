"""Downloads, against a stand-in for the Hugging Face Hub on loopback.

The hub's client reads its address when it is imported, so each start is a process of its own.
"""

import hashlib
import json
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread

import pytest

from tests.goldens import FIXTURES

OLD, NEW = "a" * 40, "b" * 40
WEIGHTS = "model.safetensors"


def files_of(checkpoint):
    folder = FIXTURES / checkpoint
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


class Hub(ThreadingHTTPServer):
    def __init__(self, cache):
        super().__init__(("127.0.0.1", 0), Handler)
        design, custom = files_of("qwen3-tts/design-1b7"), files_of("qwen3-tts/custom-0b6")
        moss = files_of("moss-tts/tts-6")
        sound_effect = json.dumps(json.loads(moss["config.json"]) | {"n_vq": 16}).encode()
        self.models = {  # the files of each commit
            "acme/voice": {OLD: design, NEW: custom},
            "acme/gated": {OLD: design},
            "acme/lora": {OLD: {"adapter_config.json": b"{}", "adapter_model.safetensors": b"0"}},
            "Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice": {OLD: custom},
            "OpenMOSS-Team/MOSS-TTS-v1.5": {OLD: moss},
            "OpenMOSS-Team/MOSS-SoundEffect": {OLD: moss | {"config.json": sound_effect}},
            "OpenMOSS-Team/MOSS-Audio-Tokenizer": {OLD: files_of("moss-tts/codec")},
        }
        self.branches = {"main": OLD, "v2": NEW}
        self.cache = cache
        self.requests, self.downloads = [], []
        self.cuts = None
        """The name of a file whose every transfer breaks."""
        self.answering = Event()
        self.answering.set()

    def run(self, *arguments):
        env = {name: value for name, value in os.environ.items() if not name.startswith("HF_")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{self.server_port}", "NO_PROXY": "*"}
        env |= {"HF_HOME": str(self.cache), "HF_HUB_DISABLE_PROGRESS_BARS": "1"}
        return subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)

    def find(self, *names):
        """For each name, what was found or why nothing was."""
        done = self.run("-c", FIND, *names)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()


class Handler(BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.server.requests.append(self.path)
        self.server.answering.wait()
        path = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/", 4)
        owner, model, action, revision, self.file = [*path, "", "", "", ""][:5]
        name, commit = f"{owner}/{model}", self.server.branches.get(revision or "main", revision)
        if name not in self.server.models:
            return self.refuse(404, "RepoNotFound")
        if not (files := self.server.models[name].get(commit)):
            return self.refuse(404, "RevisionNotFound")
        if action == "resolve" and model == "gated":
            return self.refuse(403, "GatedRepo")
        if action == "resolve":
            body = files[self.file]
        elif action == "tree":
            tree = [{"type": "file", "path": n, "size": len(files[n]), "oid": n} for n in files]
            body = json.dumps(tree).encode()
        else:
            siblings = [{"rfilename": file} for file in files]
            body = json.dumps({"id": name, "sha": commit, "siblings": siblings}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.send_header("X-Repo-Commit", commit)
        self.end_headers()
        return body

    def do_GET(self):
        body = self.do_HEAD()
        self.server.downloads.append(self.file)
        self.wfile.write(body[:100] if self.file == self.server.cuts else body)

    def refuse(self, status, code):
        self.send_response(status)
        self.send_header("X-Error-Code", code)
        self.send_header("Content-Length", "0")
        self.end_headers()
        return b""

    def log_message(self, *_):
        pass


FIND = """
import sys, time
from motet.errors import StartupError
from motet.models import hub, registry
time.sleep = lambda _: None  # between the client's own retries
for name in sys.argv[1:]:
    hub.ANSWER_SECONDS = 0.2 if name == "acme/hurried" else 60
    try:
        registry.check(name)
        source = registry.find(name)
        print(source.name, registry.prompter(source).capabilities.task_type, source.folder.name)
    except StartupError as error:
        print(error)
"""


@pytest.fixture
def hub(tmp_path):
    with Hub(tmp_path / "cache") as server:
        Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.answering.set()
        server.shutdown()


def test_a_complete_cache_starts_with_no_network_call_even_after_a_push(hub):
    names = ["acme/voice", "acme/voice@v2", f"acme/voice@{NEW}", "qwen-0.6b", "moss"]
    expected = [
        f"acme/voice VoiceDesign {OLD}",
        f"acme/voice CustomVoice {NEW}",
        f"acme/voice CustomVoice {NEW}",
        f"Qwen/Qwen3-TTS-12Hz-0.6B-CustomVoice CustomVoice {OLD}",
        f"OpenMOSS-Team/MOSS-TTS-v1.5 None {OLD}",
    ]
    assert hub.find(*names) == expected
    hub.branches["main"] = NEW
    hub.requests.clear()
    assert hub.find(*names) == expected
    assert not hub.requests


def test_each_refusal_is_one_line_and_comes_before_any_weights(hub):
    refusals = {
        "acme/typo": "acme/typo is neither a folder nor a model",
        "acme/gated": "set HF_TOKEN",
        "acme/voice@v3": "acme/voice has no revision 'v3'",
        "acme/lora": "is a LoRA adapter",
        "OpenMOSS-Team/MOSS-SoundEffect": "is a MOSS-SoundEffect",
    }
    for line, expected in zip(hub.find(*refusals), refusals.values(), strict=True):
        assert expected in line
    assert not any(name.endswith(".safetensors") for name in hub.downloads)


def test_a_broken_download_says_so_and_resumes(hub):
    hub.cuts = WEIGHTS
    (line,) = hub.find("acme/voice")
    assert line.startswith("The download of acme/voice broke off")
    hub.cuts = None
    hub.downloads.clear()
    assert hub.find("acme/voice") == [f"acme/voice VoiceDesign {OLD}"]
    assert WEIGHTS in hub.downloads
    assert "config.json" not in hub.downloads


def test_a_hub_that_never_answers_is_given_up_on(hub):
    hub.answering.clear()
    (line,) = hub.find("acme/hurried")
    assert "cannot be reached (ReadTimeout)" in line


def test_a_cache_that_cannot_be_written_is_named(hub):
    hub.cache.mkdir()
    (hub.cache / "hub").touch()
    (line,) = hub.find("acme/voice")
    assert line.startswith(f"Cannot store acme/voice in {hub.cache}")


@pytest.mark.slow
def test_a_wrong_device_setting_is_refused_before_the_weights_are_downloaded(hub):
    flags = "--port", "0", "--device", "cpu", "--quantize", "fp8"
    done = hub.run("-m", "motet", "serve", "acme/voice", *flags)
    assert done.returncode == 1
    assert done.stderr.endswith("motet: --quantize fp8 needs --device cuda.\n")
    assert "config.json" in hub.downloads
    assert WEIGHTS not in hub.downloads
