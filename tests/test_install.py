"""What is installed from a wheel or a git URL, away from this checkout, speaks."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests import whisper

ROOT = Path(__file__).parents[1]
TEXT = "The quick brown fox jumps over the lazy dog."


def run(*command, **options):
    subprocess.run([str(part) for part in command], check=True, **options)


@pytest.mark.slow
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="not a git checkout")
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_an_installed_copy_speaks(tmp_path, origin):
    requirement = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        run("git", "clone", "--quiet", ROOT, tmp_path / "clone")
        run(sys.executable, "-m", "build", "--outdir", tmp_path, tmp_path / "clone")
        (requirement,) = tmp_path.glob("*.whl")
    site = tmp_path / "site"
    run(sys.executable, "-m", "pip", "install", "--no-deps", "--target", site, requirement)

    there = {"cwd": tmp_path, "env": {"PYTHONPATH": str(site), "HOME": str(tmp_path)}}
    which = f"import motet; assert motet.__file__.startswith({str(site)!r})"
    run(sys.executable, "-c", which, **there)
    run(site / "bin/motet", "say", TEXT, "--model", "demo", "--seed", 1, "-o", "out.wav", **there)
    heard = whisper.transcribe((tmp_path / "out.wav").read_bytes()[44:], 24000)
    assert whisper.word_error_rate([TEXT], [heard]) < 0.15
    assert (site / "motet/models/demo/MODEL_CARD.md").is_file()
    assert (site / "motet/server/playground/index.html").is_file()
