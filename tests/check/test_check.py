"""The parts of `motet check`. `tests/test_install.py` runs the whole of it, with Whisper."""

import sys
from importlib import metadata

import pytest
from typer.testing import CliRunner

from motet import cli
from motet.check import kernels, speaking
from motet.engine.settings import Settings
from motet.kernels.cpu.formats import FloatFormat
from motet.models import catalog, registry
from tests.goldens import CHECKPOINTS

BY_NAME = {checkpoint.folder.name: checkpoint for checkpoint in CHECKPOINTS}
CPU = Settings(device="cpu")


@pytest.mark.parametrize("name", ["base-0b6", "tts-6", "tiny-tied"])
def test_right_kernels_are_close_to_the_reference(name):
    assert all(distance.passed for distance in kernels.compare(CPU, BY_NAME[name].source))


@pytest.mark.parametrize("factor", [1.02, float("nan")])
def test_a_wrong_kernel_is_caught(monkeypatch, factor):
    right = FloatFormat.pack
    monkeypatch.setattr(FloatFormat, "pack", lambda self, w, cpu: right(self, w * factor, cpu))
    logits, waveform = kernels.compare(CPU, BY_NAME["custom-0b6"].source)
    assert not logits.passed
    assert not waveform.passed


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("custom-0b6", ["presets"]),
        ("custom-1b7", ["presets", "description"]),
        ("design-1b7", ["description"]),
        ("base-0b6", ["clip", "clip and transcript"]),
        ("tts-6", ["invented voice", "description", "clip", "clip and transcript"]),
        ("tiny-tied", ["invented voice", "clip", "clip and transcript"]),
    ],
)
async def test_every_way_to_choose_a_voice_is_tried(monkeypatch, name, expected):
    async def clip():
        return b"clip"

    monkeypatch.setattr(speaking, "_clip", clip)
    capabilities = registry.prompter(BY_NAME[name].source).capabilities
    ways = await speaking.ways_of(capabilities)
    assert [way.name for way in ways] == expected
    tried = {options.get("voice") for way in ways for _, options in way.requests}
    assert tried >= set(capabilities.voices)


def test_a_failed_start_still_ends_with_the_report(tmp_path):
    result = CliRunner().invoke(cli.app, ["check", "./nowhere", "-o", str(tmp_path)])
    assert result.exit_code == 1
    assert result.stdout.startswith("```text\nSoftware:")
    assert "FAILED: There is no folder ./nowhere" in result.stdout
    assert result.stdout.endswith(" FAILED\n```\n")


def test_the_version_is_the_installed_one():
    assert CliRunner().invoke(cli.app, "--version").stdout == f"motet {metadata.version('motet')}\n"


def test_every_model_is_listed_on_a_line_with_its_licence():
    lines = CliRunner().invoke(cli.app, "models").stdout.splitlines()
    for entry in catalog.ENTRIES:
        (line,) = [line for line in lines if line.startswith(f"{entry.short_name} ")]
        assert line.endswith(entry.hub_name)
        assert ("non-commercial" in line) == (entry.short_name == "higgs")


def test_windows_is_pointed_to_wsl(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    with pytest.raises(SystemExit, match="WSL 2"):
        cli.main()
