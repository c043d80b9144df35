import json
import subprocess
import sys
import wave

import numpy as np
import pytest
from typer.testing import CliRunner

from motet.cli import app
from motet.errors import MotetError
from tests.decoding import decode
from tests.servers import FIXTURES, TINY

CLIP = FIXTURES / "qwen3-tts/clips/a.wav"
TEXT = "The café opens at nine. Come early, and bring a friend."


def run(*arguments, input=None):
    return CliRunner().invoke(app, list(map(str, arguments)), input, catch_exceptions=False)


def say(*arguments, input=None):
    command = [sys.executable, "-m", "motet", "say", "--model", "demo", "--seed", "1", *arguments]
    done = subprocess.run(command, input=input, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()
    return done


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["-f", "old.txt"], "old.txt is not valid UTF-8 at byte 7.*--encoding"),
        (["-f", "old.txt", "--encoding", "latin-99"], "no text encoding 'latin-99'"),
        (["-f", "book.epub"], "Only text files are read"),
        (["-f", "book.epub", "--encoding", "latin-1"], "Only text files are read"),
        (["Hi.", "--clip", "old.txt", "-o", "./old.txt", "--format", "wav"], "also an input"),
        (["-f", "old.txt", "-o", "old.txt", "--format", "wav"], "also an input"),
        (["Hi.", "--subtitles", "old.txt"], "Use .srt or .vtt"),
        (["Hi.", "--subtitles", "a.srt", "-o", "a.srt", "--format", "wav"], "the same file"),
        (["-f", "missing.txt"], "Cannot read missing.txt: No such file"),
        (["-f", "blank.txt"], "no text to speak"),
        (["Hi.", "-f", "blank.txt"], "not both"),
        (["Hi.", "-o", "out.txt"], r"Cannot tell the audio format.*\.wav"),
        (["Hi.", "-o", "missing/out.wav"], "Cannot write missing/out.wav"),
        (["Hi.", "--clip", "missing.wav"], "Cannot read missing.wav"),
        (["Hi.", "--speed", "9"], "'speed'"),
        (["Hi.", "--transcript", "Hello."], "--transcript needs --clip"),
    ],
)
def test_a_mistake_is_explained_before_any_model_is_loaded(
    arguments, message, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.txt").write_bytes(TEXT.encode("cp1252"))
    (tmp_path / "blank.txt").write_bytes(b"\xef\xbb\xbf\r\n\r\n")
    (tmp_path / "book.epub").write_bytes(b"PK\x03\x04\x14\x00\xff")
    with pytest.raises(MotetError, match=message):
        run("say", "--model", tmp_path, *arguments)
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.slow
def test_an_argument_a_windows_file_and_standard_input_are_spoken_alike(tmp_path):
    untidy = "\r\n" + TEXT.replace(" at ", " at\r\n").replace(". ", ". \r\n") + "\r\n"
    (tmp_path / "old.txt").write_bytes(untidy.encode("cp1252"))
    done = say(TEXT, "-o", tmp_path / "clean.wav")
    with wave.open(str(tmp_path / "clean.wav")) as file:
        clean = np.frombuffer(file.readframes(file.getnframes()), np.int16) / 32768
    assert f"Wrote {len(clean) / 24000:.1f} s".encode() in done.stderr and len(clean) > 48000
    say("-f", tmp_path / "old.txt", "--encoding", "cp1252", "-o", tmp_path / "old.flac")
    piped = say("-o", "-", input=untidy.encode("utf-8-sig")).stdout
    for data, format in [((tmp_path / "old.flac").read_bytes(), "flac"), (piped, "wav")]:
        assert np.abs(decode(data, format)[0] - clean).max() <= 1 / 32768


def test_a_dry_run_prints_the_segments_of_a_file(tmp_path):
    (tmp_path / "list.txt").write_bytes(b"Pack these things:\r\nTent\r\nGPS\r\n\r\n**Go.**")
    (tmp_path / "words.json").write_text('{"GPS": "G P S"}', "utf-8-sig")
    flags = ["--model", "demo", "--dry-run", "--pronunciations", tmp_path / "words.json"]
    assert json.loads(run("say", "-f", tmp_path / "list.txt", *flags).stdout)["segments"] == [
        {"text": "Pack these things: Tent\nG P S", "start": 0, "end": 27, "pause_after": 0.5},
        {"text": "Go.", "start": 29, "end": 36, "pause_after": 0},
    ]
    (tmp_path / "words.json").write_text('["GPS"]')
    with pytest.raises(MotetError, match=r"words\.json is not a JSON object of pronunciations"):
        run("say", "Hi.", *flags)


def test_voices_are_created_listed_got_and_deleted(tmp_path, monkeypatch):
    monkeypatch.setenv("MOTET_VOICES_DIR", str(tmp_path / "voices"))
    assert "no voices" in run("voices", "list").stdout
    run("voices", "create", "Anna", "--clip", CLIP, "--description", "[/b] \x1b[2J")
    run("voices", "create", "alloy", "--preset", "Ryan", "--model", TINY)
    table = run("voices", "list").stdout
    assert "anna" in table and "[/b]" in table and "\x1b" not in table
    assert json.loads(run("voices", "get", "ANNA").stdout)["duration"] == 1.02
    listed = json.loads(run("voices", "list", "--json", "--model", TINY).stdout)["voices"]
    assert {"alloy", "ryan"} == {"alloy", "anna", "ryan"} & {voice["id"] for voice in listed}
    run("voices", "delete", "anna")
    with pytest.raises(MotetError, match=r"Unknown voice 'anna'\. Available: alloy"):
        run("voices", "delete", "anna")
    with pytest.raises(MotetError, match="model's own voices"):
        run("voices", "create", "ryan", "--preset", "aiden", "--model", TINY)


def test_a_voice_is_overwritten_only_with_replace_and_a_misspelt_preset_is_caught(tmp_path):
    def create(*arguments):
        return run("voices", "create", "x", "--voices-dir", tmp_path, *arguments)

    for model in ([], ["--model", TINY]):
        with pytest.raises(MotetError, match="Did you mean 'vivian'"):
            create("--preset", "vivan", *model)
    assert list(tmp_path.iterdir()) == []
    assert "No known model has" in create("--preset", "my_own").stderr
    with pytest.raises(MotetError, match="--replace"):
        create("--preset", "vivian")
    assert "Stored 'x'" in create("--preset", "vivian", "--replace").stdout
    create("--preset", "vivian", "--speed", 1.2, "--language", "de", "--replace")
    stored = json.loads(run("voices", "get", "x", "--voices-dir", tmp_path).stdout)
    assert (stored["speed"], stored["language"]) == (1.2, "de")


@pytest.mark.slow
def test_subtitles_hold_the_text_and_end_with_the_audio(tmp_path):
    say(TEXT, "-o", tmp_path / "a.wav", "--subtitles", tmp_path / "a.vtt")
    header, *cues = (tmp_path / "a.vtt").read_text("utf-8").strip().split("\n\n")
    _, times, texts = zip(*(cue.split("\n") for cue in cues), strict=True)
    assert header == "WEBVTT" and " ".join(texts) == TEXT and len(texts) == 2
    with wave.open(str(tmp_path / "a.wav")) as file:
        assert float(times[-1][-6:]) == pytest.approx(file.getnframes() / 24000, abs=0.6)
