"""A user's `pip install`, into an empty environment and with no constraints file, speaks.

These tests take whatever releases pip finds today, so they fail when a new one breaks motet.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests import whisper

ROOT = Path(__file__).parents[1]
TEXT = "The quick brown fox jumps over the lazy dog."

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout"),
]


class Environment:
    """A new virtual environment, whose commands run outside the checkout."""

    def __init__(self, folder):
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        self.folder = folder
        self.packages = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))

    def run(self, program, *arguments, check=True):
        env = {k: v for k, v in os.environ.items() if not k.startswith(("PYTHON", "MOTET"))}
        command = [self.folder / "bin" / program, *map(str, arguments)]
        done = subprocess.run(command, cwd=self.folder, env=env, capture_output=True, text=True)
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def install(self, requirement):
        self.run("pip", "install", "--quiet", "--no-compile", requirement)


@pytest.fixture(scope="module")
def with_torch(tmp_path_factory):
    """Makes environments that hold only torch. They share one copy, since it is large."""
    torch = Environment(tmp_path_factory.mktemp("torch"))
    torch.install(re.search(r"^torch==.*", (ROOT / "constraints.txt").read_text(), re.M)[0])

    def make():
        environment = Environment(tmp_path_factory.mktemp("environment"))
        (environment.packages / "torch.pth").write_text(f"{torch.packages}\n")
        return environment

    return make


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    subprocess.run(["git", "clone", "--quiet", ROOT, folder / "clone"], check=True)
    subprocess.run([sys.executable, "-m", "build", "-o", folder, folder / "clone"], check=True)
    (built,) = folder.glob("*.whl")
    return built


@pytest.fixture(scope="module")
def from_wheel(with_torch, wheel):
    environment = with_torch()
    environment.install(wheel)
    return environment


@pytest.fixture(scope="module")
def from_git(with_torch):
    environment = with_torch()
    environment.install(f"git+{ROOT.as_uri()}")
    return environment


@pytest.mark.parametrize("origin", ["from_wheel", "from_git"])
def test_an_installed_copy_speaks(request, origin):
    environment = request.getfixturevalue(origin)
    environment.run("motet", "say", TEXT, "--model", "demo", "--seed", 1, "-o", "out.wav")
    heard = whisper.transcribe((environment.folder / "out.wav").read_bytes()[44:], 24000)
    assert whisper.word_error_rate([TEXT], [heard]) < 0.15
    assert (environment.packages / "motet/models/demo/MODEL_CARD.md").is_file()
    assert (environment.packages / "motet/server/playground/index.html").is_file()


def test_check_passes_the_demo_and_fails_it_with_two_layers_swapped(from_wheel, wheel, tmp_path):
    without_extra = from_wheel.run("motet", "check", "demo", "-o", tmp_path)
    assert re.search(r"Words: +not run, because .*\[check\] extra", without_extra.stdout)

    from_wheel.install(f"{wheel}[check]")
    passing = from_wheel.run("motet", "check", "demo", "-o", tmp_path)
    assert re.search(r"Words, presets: +[\d.]+% errors", passing.stdout)

    broken = shutil.copytree(from_wheel.packages / "motet/models/demo", tmp_path / "broken")
    swapped = {"0": "1", "1": "0"}
    tensors = {
        re.sub(r"(?<=^talker\.model\.layers\.)[01](?=\.)", lambda n: swapped[n[0]], name): tensor
        for name, tensor in load_file(ROOT / "motet/models/demo/model.safetensors").items()
    }
    save_file(tensors, broken / "model.safetensors")
    failing = from_wheel.run("motet", "check", broken, "-o", tmp_path, check=False)
    assert failing.returncode == 1
    assert re.search(r"Words, presets: +FAILED", failing.stdout)
