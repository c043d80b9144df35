import json
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from typer.testing import CliRunner

import motet
from motet.cli import app
from tests.servers import TINY, eventually


def manifest(folder):
    return list(map(json.loads, (folder / "manifest.jsonl").read_text().splitlines()))


def identities(folder):
    """A file that is made again has another inode or time."""
    return {
        path.name: (path.stat().st_ino, path.stat().st_mtime_ns) for path in folder.glob("*.wav")
    }


@pytest.mark.slow
def test_a_batch_that_is_killed_is_finished_by_the_next_run(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    rows, folder = tmp_path / "rows.csv", tmp_path / "out"
    rows.write_text("input;max_new_tokens\n" + "".join(f"Row {n}, again.;6\n" for n in range(80)))
    options = ["batch", rows, "-o", folder, "--model", TINY, "--max-streams", 4, "--seed", 1]
    options = [*map(str, options), "--voices-dir", str(tmp_path / "voices")]
    with subprocess.Popen([sys.executable, "-m", "motet", *options]) as process:
        try:
            eventually(lambda: len(identities(folder)) >= 40 or process.poll() is not None, "files")
        finally:
            process.kill()
    before = identities(folder)
    assert 40 <= len(before) < 80

    result = CliRunner().invoke(app, options)
    assert result.exit_code == 0, result.output
    assert identities(folder).items() >= before.items()
    assert [entry["id"] for entry in manifest(folder)] == [f"{n:06}" for n in range(1, 81)]
    for entry in manifest(folder):
        samples, rate = soundfile.read(folder / entry["file"])
        assert len(samples) / rate == pytest.approx(entry["seconds"], abs=0.001)
        assert (entry["seconds"] > 0, entry["seed"]) == (True, 1)
    assert len(list(folder.iterdir())) == 82  # with the manifest and the batch's own record


@pytest.mark.slow
def test_rows_are_spoken_as_the_library_speaks_them(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    rows = [
        {"id": "plain", "input": "Your kettle is ready.", "word_timestamps": True},
        {"id": "fast", "input": "Hello.", "response_format": "flac", "speed": 1.5},
        {"id": "talk", "turns": [{"input": "Hello.", "pause_after": 5}, {"input": "Goodbye."}]},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "words.json").write_text('{"kettle": "table"}')
    monkeypatch.chdir(tmp_path)
    options = "batch rows.jsonl -o out --model demo --seed 1 --pronunciations words.json"
    result = CliRunner().invoke(app, [*options.split(), "--voices-dir", "voices"])
    assert result.exit_code == 0, result.output

    plain, _, talk = manifest(tmp_path / "out")
    assert [each["word"] for each in plain["words"]] == ["Your", "kettle", "is", "ready."]
    assert talk["seconds"] > 5.5
    with motet.Synthesizer("demo") as demo:
        for file, speech in [
            ("plain.wav", demo.say("Your table is ready.", seed=1)),
            ("fast.flac", demo.say("Hello.", seed=1, speed=1.5)),
        ]:
            samples, _ = soundfile.read(tmp_path / "out" / file)
            expected = np.frombuffer(speech.audio, "<i2") / 32768
            assert len(samples) == len(expected)
            assert np.corrcoef(samples, expected)[0, 1] > 0.99


def test_a_bad_row_is_named_and_the_exit_status_says_so(tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text('\n{"input": "Hi.", "id": "[bold]/"}\n')
    result = CliRunner().invoke(app, ["batch", str(rows), "-o", str(tmp_path / "out")])
    assert result.exit_code == 1
    assert "Line 2: Invalid 'id': '[bold]/'" in result.output
    assert [entry.keys() for entry in manifest(tmp_path / "out")] == [{"id", "line", "error"}]


def test_rows_that_cannot_be_read_leave_no_folder(tmp_path):
    result = CliRunner().invoke(app, ["batch", "no.csv", "-o", str(tmp_path / "out")])
    assert "Cannot read no.csv" in str(result.exception)
    assert not (tmp_path / "out").exists()
