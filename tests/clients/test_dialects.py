"""Cartesia's and ElevenLabs' real clients work with nothing changed but the base URL."""

import json
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import soundfile

from tests.clients.running import PROGRAMS, run_program
from tests.forced_alignment import word_starts

pytestmark = pytest.mark.clients

SENTENCES = [
    "I will call you back as soon as the meeting is over.",
    "Please remember to water the plants before you leave.",
]
TEXT = " ".join(SENTENCES)
WORDS = TEXT.split()
PIPECAT_WITH_TIMES = [
    "cartesia",
    "cartesia-tokens",
    "elevenlabs",
    "elevenlabs-tokens",
    "elevenlabs-http",
]


@pytest.fixture(scope="module")
def result(speaking, key, tmp_path_factory):
    """Return what one case of a program saved. Each program runs once."""

    @cache
    def folder_of(program):
        folder = tmp_path_factory.mktemp(program)
        run_program(folder, PROGRAMS / f"{program}.py", speaking.url, key, *SENTENCES)
        return folder

    def result(program, case):
        path = folder_of(program) / case
        facts = json.loads(path.with_suffix(".json").read_text())
        return facts | {"audio": path.with_suffix(".audio")}

    return result


def reference_starts(file: Path, **options):
    samples, rate = soundfile.read(file, dtype="int16")
    return word_starts(samples.tobytes(), WORDS, rate, **options)


@pytest.mark.parametrize(
    ("program", "case", "rate"),
    [
        ("cartesia_sdk", "bytes", 44_100),
        ("elevenlabs_sdk", "whole", 44_100),
        ("elevenlabs_sdk", "stream", 48_000),
        ("elevenlabs_sdk", "socket", 44_100),
        ("livekit_plugins", "cartesia-http", 24_000),
        ("livekit_plugins", "elevenlabs-http", 22_050),
    ],
)
def test_a_client_is_understood(result, check_says, program, case, rate):
    check_says(result(program, case)["audio"], TEXT, rate)


@pytest.mark.parametrize(
    ("program", "case"),
    [
        ("cartesia_sdk", "sse"),
        ("cartesia_sdk", "socket"),
        ("elevenlabs_sdk", "whole-timed"),
        ("elevenlabs_sdk", "stream-timed"),
        ("livekit_plugins", "cartesia-socket"),
        ("livekit_plugins", "elevenlabs-socket"),
    ],
)
def test_a_client_learns_when_each_word_is_spoken(result, program, case):
    """The socket cases follow a turn that was interrupted on the same socket."""
    received = result(program, case)
    words, starts = zip(*received["words"], strict=True)
    assert list(words) == WORDS
    assert np.abs(starts - reference_starts(received["audio"])).mean() <= 0.1


def test_a_cancel_from_cartesia_s_sdk_stops_the_speech(result, speaking):
    result("cartesia_sdk", "socket")
    assert speaking.metric("requests_total", transport="cartesia", outcome="cancelled") >= 1


@pytest.mark.parametrize("program", ["cartesia_sdk", "elevenlabs_sdk"])
def test_an_sdk_lists_the_voices_and_is_told_of_a_missing_one(result, speaking, program):
    listed = result(program, "voices")
    voices = speaking.http.get("/v1/audio/voices").json()["voices"]
    assert listed["ids"] == [voice["id"] for voice in voices]
    assert listed["missing"] == "voice_not_found"


@pytest.mark.parametrize("service", PIPECAT_WITH_TIMES)
def test_an_interrupted_pipecat_agent_records_the_words_that_were_played(result, service):
    turn = result("pipecat_services", f"{service}-interrupted")
    recorded, played = turn["recorded"].split(), reference_starts(turn["audio"], complete=False)
    print(f"{len(played)} words were played, and Pipecat recorded {turn['recorded']!r}")
    assert 3 < len(played) < len(SENTENCES[0].split()) - 1
    assert recorded == WORDS[: len(recorded)]
    assert abs(len(recorded) - len(played)) <= 1


@pytest.mark.parametrize("service", [*PIPECAT_WITH_TIMES, "cartesia-http"])
def test_a_pipecat_agent_speaks_its_next_turn_and_nothing_else(result, check_says, service):
    turn = result("pipecat_services", f"{service}-next")
    assert turn["recorded"] == SENTENCES[-1]
    check_says(turn["audio"], SENTENCES[-1])


@pytest.mark.parametrize(
    "event",
    [
        "'socket.getaddrinfo', 'vendor.invalid', 443",
        "'socket.connect', None, ('vendor.invalid', 443)",
    ],
)
def test_a_client_program_ends_before_it_could_reach_another_host(tmp_path, event):
    """The program only raises Python's audit event. It opens no socket."""
    program = tmp_path / "program.py"
    program.write_text(f"import sys; sys.audit({event})")
    with pytest.raises(subprocess.CalledProcessError, match="status 97"):
        run_program(tmp_path, program)
