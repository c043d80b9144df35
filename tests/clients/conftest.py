"""The servers that the real clients talk to, and the judge of what they receive."""

import functools

import pytest
import soundfile

from tests import whisper
from tests.clients.running import run_program
from tests.servers import FIXTURES

KEY = "sk-test"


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
    """Run a program in `tmp_path`."""
    return functools.partial(run_program, tmp_path)


@pytest.fixture(scope="session")
def check_says():
    """Clients send no seed, so this allows for a poor sample. A wrong rate scores far worse."""

    def check(file, text, expected_rate=24000):
        samples, rate = soundfile.read(file)
        assert rate == expected_rate
        heard = whisper.transcribe(samples, rate)
        assert whisper.word_error_rate(text, heard) <= 0.25, heard

    return check
