import hashlib
import os
import shutil
import subprocess
import sys
import threading
import zipfile

import pytest

from motet.errors import RequestError
from motet.voices.catalog import OPENAI_VOICES, Voices
from motet.voices.store import VoiceStore
from tests.servers import FIXTURES
from tests.speech.scripted import (
    BASE,
    CUSTOM,
    DESIGN,
    MOSS,
    hush,
    prompter,
    resolve_for,
    scripted,
    tone,
    wav,
)

FORMAT_1 = FIXTURES / "voices-format-1"
LOW, HIGH = wav(tone(2, hertz=150)), wav(tone(3, hertz=300))
PRESET = prompter(CUSTOM).capabilities.voices[-1]


def voices_of(model, folder):
    return Voices(VoiceStore(folder), prompter(model).capabilities)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


async def ids(voices):
    return [voice.id for voice in await voices.list()]


async def test_a_folder_of_format_1_serves_each_model_what_it_can_use():
    anna = await resolve_for(scripted(model=BASE, folder=FORMAT_1), voice="ANNA")
    assert (anna.voice, anna.script.ref_text) == ("anna", "Good morning.")
    assert anna.script.clip is not None
    designer = scripted(model=DESIGN, folder=FORMAT_1)
    narrator = await resolve_for(designer, voice="narrator")
    assert narrator.script.instructions == "An old sailor, hoarse and slow."
    own_words = await resolve_for(designer, voice="narrator", instructions="A child.")
    assert own_words.script.instructions == "A child."
    alloy = await resolve_for(scripted(folder=FORMAT_1), voice="alloy")
    assert (alloy.voice, alloy.script.voice) == ("alloy", PRESET)
    assert await ids(voices_of(BASE, FORMAT_1)) == ["anna"]
    assert await ids(voices_of(CUSTOM, FORMAT_1)) == sorted(
        ["alloy", *prompter(CUSTOM).capabilities.voices]
    )
    with pytest.raises(RequestError, match="cannot use the stored voice 'anna'"):
        await resolve_for(designer, voice="anna")


async def test_what_is_written_today_is_format_1_with_the_original_clip(tmp_path):
    old, clip = VoiceStore(FORMAT_1).read("anna")
    notes = old.model_dump(include={"ref_text", "speaker_description", "consent"})
    new = await voices_of(BASE, tmp_path / "new/folder").add("Anna", audio_sample=clip, **notes)
    with zipfile.ZipFile(tmp_path / "new/folder/anna.voice") as archive:
        assert archive.read("clip") == clip
    assert new.model_copy(update={"created_at": old.created_at}) == old
    assert (old.clip_sha256, old.duration) == (hashlib.sha256(clip).hexdigest(), 1.02)


async def test_openai_s_names_mean_the_default_which_can_be_stored(tmp_path):
    presets, cloning = voices_of(CUSTOM, tmp_path), voices_of(MOSS, tmp_path)
    first = (
        "ryan"
        if "ryan" in prompter(CUSTOM).capabilities.voices
        else prompter(CUSTOM).capabilities.voices[0]
    )
    assert {(await presets.resolve(name.title())).id for name in OPENAI_VOICES} == {first}
    assert await cloning.resolve("alloy") is None
    await cloning.add("default", audio_sample=LOW)
    await cloning.add("nova", audio_sample=HIGH)
    assert [(await cloning.resolve(name)).id for name in ("alloy", "nova")] == ["default", "nova"]
    assert await presets.default() == first
    with pytest.raises(RequestError, match=r"Unknown voice 'nava'\. Available: default, nova\."):
        await cloning.resolve("nava")


@pytest.mark.parametrize(
    ("name", "fields", "code"),
    [
        *[
            (name, {"audio_sample": HIGH}, "invalid_value")
            for name in ["", "../anna", ".anna", "an na", "anna\n", "a" * 65, "\u212aate"]
        ],
        ("anna", {"audio_sample": b"not audio"}, "invalid_audio"),
        ("anna", {"audio_sample": wav(hush(2))}, "invalid_audio"),
        ("anna", {"audio_sample": wav(tone(31, rate=4000), 4000)}, "invalid_audio"),
        ("anna", {}, "missing_parameter"),
        ("anna", {"audio_sample": HIGH, "prompt": "Low."}, "invalid_value"),
        ("anna", {"audio_sample": HIGH, "type": "prompt"}, "invalid_value"),
        ("anna", {"audio_sample": HIGH, "ref_text": "a" * 2001}, "invalid_value"),
        ("anna", {"prompt": "Low."}, "unsupported_parameter"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
async def test_a_refused_voice_leaves_the_folder_as_it_was(tmp_path, name, fields, code):
    voices = voices_of(BASE, tmp_path)
    await voices.add("anna", audio_sample=LOW)
    before = contents(tmp_path)
    with pytest.raises(RequestError) as refusal:
        await voices.add(name, **fields)
    assert (refusal.value.code, contents(tmp_path)) == (code, before)


async def test_a_full_disk_or_a_folder_that_cannot_be_made_is_explained(tmp_path, monkeypatch):
    await voices_of(BASE, tmp_path).add("anna", audio_sample=LOW)
    before = contents(tmp_path)

    def full(_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    causes = {tmp_path: "No space", tmp_path / "anna.voice/x": "Not a directory", None: "no folder"}
    for folder, cause in causes.items():
        with pytest.raises(RequestError, match=cause) as refusal:
            await voices_of(BASE, folder).add("anna", audio_sample=HIGH)
        assert (refusal.value.code, contents(tmp_path)) == ("voices_read_only", before)
        assert str(tmp_path) not in refusal.value.message


async def test_the_number_of_voices_is_bounded_but_one_can_still_be_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr("motet.voices.store.MAX_VOICES", 2)
    voices = voices_of(DESIGN, tmp_path)
    for name in "aba":
        await voices.add(name, prompt="Low.")
    with pytest.raises(RequestError) as refusal:
        await voices.add("c", prompt="Low.")
    assert refusal.value.code == "too_many_voices"


async def test_a_damaged_or_newer_file_harms_no_other_voice(tmp_path, caplog):
    folder = shutil.copytree(FORMAT_1, tmp_path / "voices")
    (folder / "torn.voice").write_bytes((folder / "anna.voice").read_bytes()[:500])
    (folder / "notes.txt").write_text("Not a voice.")
    with zipfile.ZipFile(folder / "newer.voice", "w") as archive:
        archive.writestr("voice.json", '{"format": 2, "id": "a", "type": "prompt", "prompt": "A"}')
    shutil.copy(folder / "anna.voice", folder / "copy.voice")
    voices = Voices(VoiceStore(folder), None)
    assert await ids(voices) == await ids(voices) == ["alloy", "anna", "copy", "narrator"]
    assert caplog.text.count("torn.voice") == caplog.text.count("newer.voice") == 1
    assert await voices.delete("torn") == "torn"


async def test_a_reader_sees_only_whole_voices_while_two_writers_replace_one(tmp_path):
    versions = {}
    for clip in (LOW, HIGH):
        versions[clip] = await voices_of(BASE, tmp_path).add("anna", audio_sample=clip)

    def rewrite(clip):
        for _ in range(15):
            VoiceStore(tmp_path).write(versions[clip], clip)

    writers = [threading.Thread(target=rewrite, args=[clip]) for clip in versions]
    for writer in writers:
        writer.start()
    while True:
        voice, clip = VoiceStore(tmp_path).read("anna")
        assert voice == versions[clip]
        if not any(writer.is_alive() for writer in writers):
            break
    assert list(contents(tmp_path)) == ["anna.voice"]


KILLED_WRITER = """
import os, signal, sys, zipfile
from pathlib import Path
from motet.voices.store import VoiceStore

def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)

store = VoiceStore(Path(sys.argv[1]))
voice, clip = store.read("anna")
{moment} = die
store.write(voice.model_copy(update={{"ref_text": "New."}}), clip)
"""


@pytest.mark.parametrize("moment", ["zipfile.ZipFile._write_end_record", "Path.replace"])
async def test_a_writer_that_is_killed_loses_no_voice_and_leaves_no_half_one(tmp_path, moment):
    folder = shutil.copytree(FORMAT_1, tmp_path / "voices")
    before = VoiceStore(folder).all()
    command = [sys.executable, "-c", KILLED_WRITER.format(moment=moment), folder]
    assert subprocess.run(command).returncode == -9  # noqa: ASYNC221
    assert VoiceStore(folder).all() == before
    (leftover,) = set(contents(folder)) - set(contents(FORMAT_1))
    os.utime(folder / leftover, (0, 0))
    await voices_of(BASE, folder).add("anna", audio_sample=LOW)
    assert set(contents(folder)) == set(contents(FORMAT_1))
