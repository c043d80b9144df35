"""Runs the real clients, in the environment that `.ci/clients` makes for them."""

import os
import subprocess
from pathlib import Path

import pytest
import soundfile

from tests import whisper
from tests.servers import FIXTURES, PATIENCE

HERE = Path(__file__).parent
PYTHON = HERE.parents[1] / ".venv-clients/bin/python"
KEY = "sk-test"
QUIET = {
    "DO_NOT_TRACK": "1",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",  # or it downloads a price list
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "OTEL_SDK_DISABLED": "true",
    "ORT_DISABLE_TELEMETRY": "1",
}


@pytest.fixture(scope="session")
def key():
    return KEY


@pytest.fixture(scope="session")
def speaking(servers):
    return servers("demo", "--api-key", KEY)


@pytest.fixture(scope="session")
def cloning(servers):
    """Random weights: it takes clips, and its audio is noise."""
    return servers(FIXTURES / "qwen3-tts/base-0b6", "--api-key", KEY)


@pytest.fixture
def run(tmp_path):
    """Run a program in `tmp_path`. It inherits no key, proxy or URL from the caller's shell."""
    assert PYTHON.exists(), "run these tests with .ci/clients"

    def run(program, *arguments, **variables):
        own = {"PATH": os.environ["PATH"], "HOME": tmp_path, "PYTHONPATH": HERE / "programs"}
        command = [PYTHON if program.suffix == ".py" else "sh", program, *arguments]
        env = own | QUIET | variables
        subprocess.run(command, cwd=tmp_path, env=env, timeout=PATIENCE, check=True)

    return run


@pytest.fixture(scope="session")
def check_says():
    """Clients send no seed, so this allows for a poor draw. A wrong rate scores far worse."""

    def check(file, text):
        samples, rate = soundfile.read(file)
        assert rate == 24000
        heard = whisper.transcribe(samples, rate)
        assert whisper.word_error_rate(text, heard) <= 0.25, heard

    return check
