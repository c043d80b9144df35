import asyncio
import errno
import hashlib
import os
import shutil
import subprocess
import sys
import threading
import unicodedata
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
    styled = await resolve_for(designer, voice="narrator", instructions="Warm.")
    assert styled.script.instructions == "An old sailor, hoarse and slow. Warm."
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
    for name in ("default", "alloy"):  # a preset would be somebody else
        with pytest.raises(RequestError, match="cannot use the stored voice 'default'"):
            await presets.resolve(name)
    assert await presets.default() is None
    assert (await presets.resolve(first)).id == first
    with pytest.raises(RequestError, match=r"Unknown voice 'nava'\. Available: default, nova\."):
        await cloning.resolve("nava")


@pytest.mark.parametrize(
    ("name", "fields", "code"),
    [
        *[
            (name, {"audio_sample": HIGH}, "invalid_value")
            for name in [
                "",
                "../anna",
                "a/b",
                "a\uff0fb",
                "a\\b",
                ".anna",
                "a\0",
                "a" * 65,
                "𠮷" * 64,
            ]
        ],
        ("anna", {"audio_sample": HIGH}, "voice_exists"),
        ("ANNA ", {"audio_sample": LOW, "ref_text": "Other words."}, "voice_exists"),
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
            await voices_of(BASE, folder).add("anna", audio_sample=HIGH, replace=True)
        assert (refusal.value.code, contents(tmp_path)) == ("voices_read_only", before)
        assert str(tmp_path) not in refusal.value.message


async def test_the_number_of_voices_is_bounded_but_one_can_still_be_replaced(tmp_path, monkeypatch):
    monkeypatch.setattr("motet.voices.store.MAX_VOICES", 2)
    voices = voices_of(DESIGN, tmp_path)
    await voices.add("a", prompt="Low.")
    adding = (voices.add(name, prompt="Low.") for name in "bcdefg")
    results = await asyncio.gather(*adding, return_exceptions=True)
    assert [r.code for r in results if isinstance(r, RequestError)] == ["too_many_voices"] * 5
    await voices.add("a", prompt="High.", replace=True)
    assert len(contents(tmp_path)) == 2


async def test_a_damaged_or_newer_file_harms_no_other_voice(tmp_path, caplog):
    folder = shutil.copytree(FORMAT_1, tmp_path / "voices")
    (folder / "torn.voice").write_bytes((folder / "anna.voice").read_bytes()[:500])
    (folder / "notes.txt").write_text("Not a voice.")
    with zipfile.ZipFile(folder / "newer.voice", "w") as archive:
        archive.writestr("voice.json", '{"format": 2, "id": "a", "type": "prompt", "prompt": "A"}')
    shutil.copy(folder / "anna.voice", folder / "copy.voice")
    voices = Voices(VoiceStore(folder))
    assert await ids(voices) == await ids(voices) == ["alloy", "anna", "copy", "narrator"]
    assert caplog.text.count("torn.voice") == caplog.text.count("newer.voice") == 1
    assert await voices.delete("torn") == "torn"


async def test_a_reader_sees_only_whole_voices_while_two_writers_replace_one(tmp_path):
    versions = {}
    for clip in (LOW, HIGH):
        versions[clip] = await voices_of(BASE, tmp_path).add(
            "anna", audio_sample=clip, replace=True
        )

    def rewrite(clip):
        for _ in range(15):
            VoiceStore(tmp_path).write(versions[clip], clip, replace=True)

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
import os, signal, sys
from pathlib import Path
from motet.voices.store import VoiceStore

def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)

store = VoiceStore(Path(sys.argv[1]))
voice, clip = store.read("anna")
{moment} = die
store.write(voice.model_copy(update={{"ref_text": "New."}}), clip, replace=True)
"""


@pytest.mark.parametrize("moment", ["os.fsync", "Path.replace"])
async def test_a_writer_that_is_killed_loses_no_voice_and_leaves_no_half_one(tmp_path, moment):
    folder = shutil.copytree(FORMAT_1, tmp_path / "voices")
    before = VoiceStore(folder).all()
    command = [sys.executable, "-c", KILLED_WRITER.format(moment=moment), folder]
    assert subprocess.run(command).returncode == -9  # noqa: ASYNC221
    assert VoiceStore(folder).all() == before
    (leftover,) = set(contents(folder)) - set(contents(FORMAT_1))
    os.utime(folder / leftover, (0, 0))
    await voices_of(BASE, folder).add("anna", audio_sample=LOW, replace=True)
    assert set(contents(folder)) == set(contents(FORMAT_1))


async def test_a_voice_that_the_model_does_not_list_is_still_kept_from_being_overwritten(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "voices")
    (folder / "torn.voice").write_bytes(b"PK")
    before = contents(folder)
    for name in ("anna", "torn"):
        with pytest.raises(RequestError, match="replace=true") as refusal:
            await voices_of(DESIGN, folder).add(name, prompt="Low.")
        assert (refusal.value.code, contents(folder)) == ("voice_exists", before)


async def test_storing_the_very_same_voice_again_changes_nothing(tmp_path):
    folder = shutil.copytree(FORMAT_1, tmp_path / "voices")
    old, clip = VoiceStore(folder).read("anna")
    notes = old.model_dump(include={"ref_text", "speaker_description", "consent"})
    assert await voices_of(BASE, folder).add("Anna", audio_sample=clip, **notes) == old
    assert contents(folder) == contents(FORMAT_1)


@pytest.mark.parametrize("hard_links", [True, False])
async def test_of_replicas_that_want_one_name_at_once_one_gets_it(
    tmp_path, monkeypatch, hard_links
):
    def unsupported(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if not hard_links:
        monkeypatch.setattr(os, "link", unsupported)
    all_have_written, fsync = threading.Barrier(3, timeout=60), os.fsync

    def wait_for_the_others(descriptor):
        if os.path.isfile(descriptor):  # noqa: PTH113
            all_have_written.wait()
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", wait_for_the_others)
    adding = (voices_of(DESIGN, tmp_path).add("anna", prompt=f"Take {n}.") for n in range(3))
    results = await asyncio.gather(*adding, return_exceptions=True)
    assert [r.code for r in results if isinstance(r, RequestError)] == ["voice_exists"] * 2
    assert VoiceStore(tmp_path).find("anna") in results
    assert list(contents(tmp_path)) == ["anna.voice"]


@pytest.mark.parametrize("name", ["小雨", "Anna Lee", "Zoë", "민준", "प्रिया", "Weiß", "Νίκος (2)"])
async def test_a_name_in_any_script_is_found_in_any_case_and_unicode_form(tmp_path, name):
    await voices_of(DESIGN, tmp_path).add(name, prompt="Low.")
    voices = voices_of(DESIGN, tmp_path)
    assert await ids(voices) == [name.lower()]
    for spelling in (name.upper(), unicodedata.normalize("NFD", name), f" {name}\u00a0"):
        assert (await voices.resolve(spelling)).id == name.lower()
    await voices.delete(unicodedata.normalize("NFD", name.upper()))
    assert contents(tmp_path) == {}


async def test_a_file_that_was_copied_under_a_name_with_capitals_is_that_voice(tmp_path, caplog):
    voices = voices_of(DESIGN, tmp_path)
    assert await ids(voices) == []
    for file in ("Guide.voice", "Zoe\u0308.VOICE", "a#b.voice"):
        shutil.copy(FORMAT_1 / "narrator.voice", tmp_path / file)
    assert [(await voices.resolve(name)).id for name in ("guide", "ZOË")] == ["guide", "zoë"]
    assert await ids(voices) == ["guide", "zoë"] and caplog.text.count("a#b.voice") == 1
    with pytest.raises(RequestError, match="Another voice is stored"):
        await voices.add("guide", prompt="High.")
    await voices.add("guide", prompt="High.", replace=True)
    assert (await voices.resolve("Guide")).prompt == "High." and len(contents(tmp_path)) == 3


@pytest.mark.parametrize("stored", ["alloy", "default"])
async def test_a_stored_voice_that_cannot_be_read_never_speaks_as_somebody_else(tmp_path, stored):
    (tmp_path / f"{stored}.voice").write_bytes((FORMAT_1 / "alloy.voice").read_bytes()[:100])
    with pytest.raises(RequestError, match=f"'{stored}' cannot be read"):
        await voices_of(CUSTOM, tmp_path).resolve("alloy")


async def test_a_folder_that_cannot_be_read_is_an_error_that_spares_the_presets(tmp_path, caplog):
    (folder := tmp_path / "voices").symlink_to(folder)  # unlike a mode, a loop stops root too
    voices = voices_of(CUSTOM, folder)
    for attempt in (voices.list, lambda: voices.resolve("alloy")):
        with pytest.raises(RequestError) as refusal:
            await attempt()
        assert refusal.value.code == "voices_unreadable"
    assert caplog.text.count("cannot be read") == 1
    assert (await voices.resolve(PRESET)).id == PRESET


@pytest.mark.parametrize("order", [("amy", "carl"), ("carl", "amy")])
async def test_a_file_whose_clip_was_swapped_speaks_with_its_own_clip_only(tmp_path, order):
    await voices_of(BASE, tmp_path).add("amy", audio_sample=LOW)
    with zipfile.ZipFile(tmp_path / "amy.voice") as amy:
        claims = amy.read("voice.json")
    with zipfile.ZipFile(tmp_path / "carl.voice", "w") as carl:
        carl.writestr("voice.json", claims)
        carl.writestr("clip", HIGH)
    service = scripted(model=BASE, folder=tmp_path)
    await service.voices.list()
    frames = {v: len((await resolve_for(service, voice=v)).script.clip.codes) for v in order}
    assert frames["carl"] / frames["amy"] == pytest.approx(3 / 2, abs=0.05)  # the clips' lengths


async def test_a_wrong_name_reads_only_a_few_of_many_voices(tmp_path, monkeypatch):
    for number in range(600):
        shutil.copy(FORMAT_1 / "narrator.voice", tmp_path / f"v{number:03}.voice")
    opened, open_zip = [], zipfile.ZipFile
    monkeypatch.setattr(zipfile, "ZipFile", lambda path: opened.append(path) or open_zip(path))
    with pytest.raises(RequestError, match=r"Available: v000, .*v029 and more\."):
        await voices_of(DESIGN, tmp_path).resolve("nobody")
    assert len(opened) <= 200


def modes(folder):
    return [path.stat().st_mode & 0o777 for path in (folder, *folder.iterdir())]


async def test_the_default_folder_is_private_and_a_shared_one_stays_shared(tmp_path, monkeypatch):
    default, shared = tmp_path / "default", tmp_path / "shared"
    monkeypatch.setattr("motet.voices.folder.DEFAULT_PATH", default)
    umask = os.umask(0o022)
    try:
        for folder in (default, shared):
            await voices_of(DESIGN, folder).add("anna", prompt="Low.")
    finally:
        os.umask(umask)
    assert (modes(default), modes(shared)) == ([0o700, 0o600], [0o755, 0o644])
    default.chmod(0o755)  # as an earlier version made it
    VoiceStore(default)
    (shared / "anna.voice").chmod(0o600)
    await voices_of(DESIGN, shared).add("anna", prompt="High.", replace=True)
    assert (modes(default), modes(shared)) == ([0o700, 0o600], [0o755, 0o600])


async def test_a_stored_voice_that_the_model_cannot_use_never_speaks_as_somebody_else(tmp_path):
    await voices_of(BASE, tmp_path).add("nova", audio_sample=LOW)
    with pytest.raises(RequestError, match="cannot use the stored voice 'nova'"):
        await voices_of(CUSTOM, tmp_path).resolve("nova")
