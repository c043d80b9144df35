"""What a batch makes, and makes again, with workers that only echo the text."""

import asyncio
import contextlib
import itertools
import json
import random
from pathlib import Path
from unittest.mock import Mock

import pytest

from motet.engine.settings import Settings
from motet.errors import MotetError, RequestError
from motet.library.batch import job
from motet.library.batch.folder import open_folder
from motet.library.batch.reading import Record
from motet.library.batch.rows import BatchOptions, RowParser
from motet.voices.store import VoiceStore
from motet.voices.voice import Voice


class Echo:
    """Its audio is the text and a serial number, so a file shows which take it holds."""

    def __init__(self):
        self.calls, self.loads, self.running, self.most_running = [], 0, 0, 0
        self._takes = itertools.count()

    async def __aenter__(self):
        self.loads += 1
        return self

    async def __aexit__(self, *_):
        pass

    async def save(self, row, path):
        request = self.parser.request(row.fields)
        text, options = request.text, request.model_dump(exclude_unset=True, exclude={"input"})
        self.calls.append((text, options))
        self.running += 1
        self.most_running = max(self.most_running, self.running)
        await asyncio.sleep(0)
        self.running -= 1
        if options.get("voice") == "nobody":
            raise RequestError("voice_not_found", "There is no such voice.")
        take = next(self._takes)
        path.write_text(f"{text} {take}")
        return {"seconds": 1.5, "seed": take, "finish_reason": "stop"}


class Batch:
    def __init__(self, home):
        self.home, self.folder, self.echo = home, home / "out", Echo()

    async def run(self, *rows, model="demo", **defaults):
        """Return the texts that were spoken. A row may be just its text."""
        rows = [row if isinstance(row, dict) else {"input": row} for row in rows]
        records = (Record(line, row) for line, row in enumerate(rows, 1))
        defaults = {"response_format": "wav", **defaults}
        options = BatchOptions(defaults, self.home, Settings(model), self.home / "voices")
        parser = self.echo.parser = RowParser(options)
        self.echo.calls.clear()
        self.observer = Mock()
        self.tally = await job.run_batch(records, parser, self.folder, self.echo, self.observer)
        return [text for text, _ in self.echo.calls]

    @property
    def manifest(self):
        return list(map(json.loads, (self.folder / "manifest.jsonl").read_text().splitlines()))

    @property
    def files(self):
        return {path.name: path.read_text() for path in self.folder.glob("*.wav")}


@pytest.fixture
def batch(tmp_path):
    return Batch(tmp_path)


async def test_each_row_gets_a_file_and_a_line_of_the_manifest(batch):
    await batch.run("One.", {"id": "two.wav", "input": "Two.", "stream": False, "seed": None})
    assert batch.files == {"000001.wav": "One. 0", "two.wav": "Two. 1"}
    take = {"seconds": 1.5, "finish_reason": "stop"}
    assert batch.manifest == [
        {"id": "000001", "line": 1, "file": "000001.wav", "seed": 0, **take},
        {"id": "two.wav", "line": 2, "file": "two.wav", "seed": 1, **take},
    ]


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        *(
            ({"id": id}, "'id'")
            for id in ("../x", "/tmp/x", "a\\b", "..", "", "a\0", "\ud83c", 1.5)
        ),
        ({"id": "x" * 201}, "200 bytes"),
        *(({"id": id}, "taken by line 1") for id in ("café", "CAFÉ", "cafe\u0301", "café.wav")),
        ({"id": "café", "response_format": "mp3"}, "taken by line 1"),
        ({"input": None}, "'input' is required"),
        ({"input": "x" * 20_001}, "20,000"),
        ({"speed": 9}, "'speed'"),
        ({"vocie": "ryan"}, "Write 'voice'"),
        ({"ref_audio": "\ud83c"}, "'ref_audio'"),
        ({"ref_audio": "missing.wav"}, "missing.wav"),
        ({"voice": "nobody"}, "no such voice"),
    ],
)
async def test_a_bad_row_is_reported_with_its_line_and_the_others_go_on(batch, row, cause):
    await batch.run({"id": "café", "input": "One."}, {"input": "Two.", **row}, "Three.")
    ((line, error),) = (call.args for call in batch.observer.on_bad_row.call_args_list)
    assert (line, cause in error) == (2, True)
    assert ["error" in entry for entry in batch.manifest] == [False, True, False]
    assert (batch.tally.done, batch.tally.failed) == (2, 1)
    assert {path.name for path in batch.home.rglob("*.wav")} == {"café.wav", "000003.wav"}


async def test_a_second_run_makes_only_what_is_missing_or_has_changed(batch):
    await batch.run("One.", "Two.", "Three.", "Four.", "Five.")
    assert await batch.run("One.", "Two.", "Three.", "Four.", "Five.") == []
    assert batch.echo.loads == 1
    (batch.folder / "000002.wav").unlink()
    (batch.folder / "000005.wav").write_bytes(b"")
    spoken = await batch.run("One.", "Two.", "3.", {"input": "Four.", "speed": 2}, "Five.")
    assert spoken == ["Two.", "3.", "Four.", "Five."]
    assert len(batch.manifest) == 5


async def test_a_new_default_model_clip_or_stored_voice_is_a_change(batch):
    def store(preset):
        voice = Voice(id="anna", type="alias", preset=preset, created_at=0)
        VoiceStore(batch.home / "voices").write(voice, None, replace=True)

    rows = [
        "Plain.",
        {"input": "Clip.", "ref_audio": "a.clip"},
        {"input": "Anna.", "voice": "anna"},
        {"turns": [{"input": "Turn.", "voice": "anna"}], "voice": "ryan"},
    ]
    (batch.home / "a.clip").write_bytes(b"one")
    store("ryan")
    await batch.run(*rows)
    (batch.home / "a.clip").write_bytes(b"two")
    assert await batch.run(*rows) == ["Clip."]
    store("serena")
    assert await batch.run(*rows) == ["Anna.", "Turn."]
    assert await batch.run(*rows, voice="eric") == ["Plain."]
    assert len(await batch.run(*rows, voice="eric", model="other")) == 4
    assert len(await batch.run(*rows, voice="eric", model="other", pronunciations={"a": "b"})) == 4


async def test_the_users_own_columns_are_named_and_are_no_change(batch):
    await batch.run({"input": "One.", "remarks": "new", "speaker": "ryan"})
    assert batch.observer.on_planned.call_args.args[1] == {"remarks"}
    assert await batch.run({"input": "One.", "remarks": "checked", "voice": "ryan"}) == []


async def test_a_rows_own_voice_outranks_the_default_clip(batch):
    await batch.run("One.", {"input": "Two.", "voice": "ryan"}, ref_audio=b"clip", ref_text="Hi.")
    (_, default), (_, own) = batch.echo.calls
    assert default.keys() >= {"ref_audio", "ref_text"}
    assert own == {"voice": "ryan", "response_format": "wav"}


async def test_rows_that_only_moved_keep_their_takes_and_equal_rows_get_their_own(batch):
    await batch.run("One.", "Two.")
    assert await batch.run("New.", "One.", "Two.", "Two.") == ["New.", "Two."]
    takes = [batch.files[entry["file"]] for entry in batch.manifest]
    assert takes == ["New. 2", "One. 0", "Two. 1", "Two. 3"]
    assert [entry["seed"] for entry in batch.manifest] == [2, 0, 1, 3]


async def test_files_that_no_batch_made_are_never_replaced(batch):
    batch.folder.mkdir()
    (batch.folder / "manifest.jsonl").write_text("mine")
    with pytest.raises(MotetError, match="no batch made it"):
        await batch.run("One.")
    (batch.folder / "manifest.jsonl").rename(batch.folder / "000001.wav")
    (batch.folder / "000002.wav").symlink_to(batch.home / "outside.wav")
    assert await batch.run("One.", "Two.", "Three.") == ["Three."]
    assert (batch.folder / "000001.wav").read_text() == "mine"
    assert not (batch.home / "outside.wav").exists()


async def test_two_batches_cannot_share_a_folder(batch):
    await batch.run("One.")
    with open_folder(batch.folder), pytest.raises(MotetError, match="Another batch"):
        await batch.run("Two.")


async def test_only_so_many_rows_characters_and_clips_are_in_progress(batch, monkeypatch):
    for name, limit in {"MOST_ROWS": 5, "MOST_CHARACTERS": 300, "MOST_CLIPS": 2}.items():
        monkeypatch.setattr(job, name, limit)
    clips = [{"input": "Hi.", "ref_audio": f"data:;base64,{n}AAA"} for n in range(9)]
    for rows, most in ((9 * ["Hi."], 5), (9 * [100 * "a"], 3), (clips, 2)):
        batch.echo.most_running = 0
        assert len(await batch.run(*rows)) == 9
        assert batch.echo.most_running == most


@pytest.mark.parametrize("seed", range(12))
async def test_after_any_edits_and_failed_renames_each_file_holds_its_rows_take(
    batch, monkeypatch, seed
):
    """A rename that fails leaves the folder as a kill at that moment would."""
    rng, rename = random.Random(seed), Path.replace

    def unreliable_rename(path, target):
        if rng.random() < 0.15:
            raise OSError(5, "planted")
        return rename(path, target)

    for _ in range(4):
        texts = rng.choices("ABCDE", k=rng.randint(1, 6))
        with monkeypatch.context() as patch, contextlib.suppress(MotetError):
            patch.setattr(Path, "replace", unreliable_rename)
            await batch.run(*texts)
        await asyncio.sleep(0.01)  # Threads that were writing end, as a kill would end them.
    await batch.run(*texts)
    takes = [f"{text} {entry['seed']}" for text, entry in zip(texts, batch.manifest, strict=True)]
    assert [batch.files[entry["file"]] for entry in batch.manifest] == takes
    assert await batch.run(*texts) == []


async def test_a_file_that_was_recorded_but_not_renamed_is_not_made_again(batch, monkeypatch):
    rename = Path.replace

    def failing_rename(path, target):
        if target.suffix == ".wav":
            raise OSError(28, "No space left on device")
        return rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(MotetError, match="No space left"):
        patch.setattr(Path, "replace", failing_rename)
        await batch.run("One.")
    assert (batch.files, batch.manifest) == ({}, [])
    assert await batch.run("One.") == []
    assert batch.files == {"000001.wav": "One. 0"}
