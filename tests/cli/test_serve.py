import os
import re
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import typer.main
from typer.testing import CliRunner

from motet.cli import app
from motet.engine.settings import Settings
from motet.server.processes import supervisor
from tests.servers import TINY, start_server

FLAGS = [p for p in typer.main.get_command(app).commands["serve"].params if p.name != "names"]


@pytest.fixture
def parsed(monkeypatch):
    """The options that the server would be run with."""
    calls = []
    monkeypatch.setattr(supervisor, "run", calls.append)
    for name in [name for name in os.environ if name.startswith("MOTET_")]:
        monkeypatch.delenv(name)

    def parse(*arguments, **env):
        assert CliRunner().invoke(app, ["serve", *arguments], env=env).exit_code == 0
        return calls.pop()

    return parse


def failure(*arguments, **env):
    """All that a server which cannot start says, but for the line that it is loading."""
    command = [sys.executable, "-m", "motet", "serve", "--port", "0", *map(str, arguments)]
    env = {**os.environ, "HF_HUB_OFFLINE": "1", **env}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 1
    (line,) = [line for line in result.stderr.splitlines() if "INFO Loading" not in line]
    return line


def hub_at(hub, home):
    endpoint = f"http://127.0.0.1:{hub.getsockname()[1]}"
    return {"HF_HUB_OFFLINE": "0", "HF_ENDPOINT": endpoint, "HF_HOME": str(home), "NO_PROXY": "*"}


def test_the_defaults_are_loopback_and_no_key(parsed):
    options = parsed()
    assert (options.engine, options.access.api_key) == (Settings(), None)
    assert (options.host, options.port) == ("127.0.0.1", 8000)


def test_a_flag_beats_its_variable(parsed):
    env = {"MOTET_MODEL": "a", "MOTET_MAX_QUEUE": "3", "MOTET_PORT": "1", "MOTET_API_KEY": "k"}
    options = parsed(**env)
    assert (options.engine, options.port, options.access.api_key) == (
        Settings("a", max_queue=3),
        1,
        b"k",
    )
    assert parsed("b", "--max-queue", "0", **env).engine == Settings("b", max_queue=0)


def test_every_flag_has_a_variable_and_a_row_in_the_docs():
    docs = (Path(__file__).parents[2] / "docs/operations.md").read_text()
    rows = re.findall(r"^\| `(--[a-z-]+)` \| `(MOTET_\w+)`", docs, re.MULTILINE)
    assert sorted(rows) == sorted((flag.opts[0], flag.envvar) for flag in FLAGS)
    assert all(flag.envvar == f"MOTET_{flag.name.upper()}" for flag in FLAGS)


def test_the_command_line_starts_without_the_heavy_imports():
    program = "import sys, motet.cli; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"torch", "fastapi", "av", "matplotlib", "transformers"} & {*modules}


def test_a_busy_port_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        line = failure(TINY, "--port", port)
    assert line == (
        f"motet: Cannot listen on 127.0.0.1 port {port}: address already in use."
        " Choose another --port."
    )


@pytest.mark.slow
def test_a_missing_gpu_is_one_line():
    assert "--device" in failure(TINY, "--device", "cuda", CUDA_VISIBLE_DEVICES="")


@pytest.mark.slow
def test_an_incomplete_checkpoint_is_one_line(tmp_path):
    for file in TINY.iterdir():
        if file.name != "model.safetensors":
            (tmp_path / file.name).symlink_to(file)
    assert "safetensors" in failure(tmp_path)


@pytest.mark.slow
def test_a_cache_larger_than_memory_is_one_line():
    assert "--kv-cache-tokens" in failure(TINY, "--kv-cache-tokens", 10**13)


@pytest.mark.slow
def test_a_model_that_is_not_cached_is_one_line(tmp_path):
    assert "some/model" in failure("some/model", HF_HOME=str(tmp_path))


@pytest.mark.slow
def test_a_filled_cache_needs_no_hub(tmp_path):
    repository, commit = tmp_path / "hub/models--some--model", "a" * 40
    shutil.copytree(TINY, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text(commit)
    with socket.socket() as hub:  # bound and not listening, so it refuses connections
        hub.bind(("127.0.0.1", 0))
        env = hub_at(hub, tmp_path)
        with start_server("some/model", env=env) as server:
            assert server.speak(max_new_tokens=2).headers["x-model"] == "some/model"


@pytest.mark.slow
def test_an_unwritable_cache_is_named(tmp_path):
    (tmp_path / "file").touch()  # not even root can make a folder in it
    with socket.socket() as hub:
        hub.bind(("127.0.0.1", 0))
        assert str(tmp_path / "file") in failure("some/model", **hub_at(hub, tmp_path / "file"))


@pytest.mark.parametrize(("flags", "env"), [(["--api-key", ""], {}), ([], {"MOTET_API_KEY": ""})])
def test_an_empty_key_stops_the_start(flags, env):
    assert "The API key is empty" in failure(TINY, *flags, **env)


def test_origins_come_from_repeated_flags_or_from_the_variable(parsed):
    origins = ["http://localhost:5173", "moz-extension://1234"]
    flagged = parsed("--allow-origin", origins[0], "--allow-origin", origins[1])
    assert flagged.access == parsed(MOTET_ALLOW_ORIGIN=" ".join(origins)).access
    assert flagged.access.allowed_origins == set(origins)
