import asyncio
import io
import multiprocessing
import subprocess
import sys
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile

import motet
from tests.servers import FIXTURES, PATIENCE, eventually
from tests.speech.scripted import BASE


def samples(pcm):
    return np.frombuffer(pcm, np.int16).astype(int)


def test_importing_motet_loads_nothing_heavy_and_the_library_no_torch():
    script = """
import sys, motet
assert not {"numpy", "pydantic", "asyncio"} & set(sys.modules)
assert all(hasattr(motet, name) for name in motet.__all__) and not hasattr(motet, "Engine")
assert not {"torch", "av", "soundfile", "soxr"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_whole_streamed_and_saved_speech_are_the_same(demo, tmp_path):
    speech, done = demo.say("Good morning.", seed=3), []
    assert (speech.sample_rate, speech.seed, speech.finish_reason) == (24000, 3, "stop")
    assert 0.4 < speech.seconds == len(speech.audio) / 48000 < 2
    chunks = list(demo.stream("Good morning.", seed=3))
    assert len(chunks) > 1
    assert np.abs(samples(b"".join(chunks)) - samples(speech.audio)).max() <= 1
    report = demo.save("Good morning.", tmp_path / "a.WAV", seed=3, progress=done.append)
    with wave.open(str(tmp_path / "a.WAV")) as file:
        assert (file.getnframes() / 24000, done) == (report.seconds, [1])
        assert np.abs(samples(file.readframes(10**6)) - samples(speech.audio)).max() <= 1


def test_format_rate_and_speed_apply(demo):
    fields = {"raw": True, "max_new_tokens": 6, "speed": 2, "sample_rate": 16000}
    speech = demo.say("Good morning to you.", response_format="flac", **fields)
    found = soundfile.info(io.BytesIO(speech.audio))
    assert (found.format, found.samplerate, found.duration) == ("FLAC", 16000, speech.seconds)
    assert speech.seconds == pytest.approx(0.24, abs=0.02)


def test_threads_share_a_synthesizer(demo):
    with ThreadPoolExecutor() as threads:
        spoken = threads.map(
            lambda n: demo.say("Good morning.", raw=True, max_new_tokens=n), [1, 3]
        )
    assert [speech.seconds for speech in spoken] == [0.08, 0.24]


def test_leaving_a_stream_stops_the_work(demo):
    engine = demo._inner._engine
    for _ in demo.stream("This goes on for a good while. " * 100):
        (generation, *_) = engine._generations.values()
        break
    eventually(lambda: not engine._generations, "the work has stopped")
    assert generation.finished is None


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("Hi.", {"vocie": "ada"}, "no option 'vocie'"),
        ("Hi.", {"voice": "bob"}, "Available: ada"),
        ("Hi.", {"ref_audio": "missing.wav"}, "Cannot read missing.wav"),
        ("", {}, "not empty"),
        (None, {}, "should be a string"),
    ],
    ids=ascii,
)
def test_a_mistake_is_explained_and_leaves_no_file(demo, tmp_path, text, options, message):
    with pytest.raises(motet.MotetError, match=message):
        demo.save(text, tmp_path / "a.wav", **options)
    assert list(tmp_path.iterdir()) == []


SHORT = {"raw": True, "max_new_tokens": 2, "seed": 1}


def test_an_open_file_gets_its_extension_s_format_and_one_header(demo, tmp_path):
    for mode in ("wb", "ab"):
        with (path := tmp_path / f"{mode}.wav").open(mode) as file:
            demo.save("Hi.", file, **SHORT)
        assert path.read_bytes().count(b"RIFF") == 1
        assert len(soundfile.read(path)[0]) == 2 * 1920


def test_save_does_not_overwrite_its_own_clip(demo, tmp_path):
    (clip := tmp_path / "me.wav").write_bytes(b"a recording")
    (tmp_path / "link.wav").symlink_to(clip)
    with pytest.raises(motet.MotetError, match="also an input"):
        demo.save("Hi.", tmp_path / "link.wav", ref_audio=str(clip))


def test_progress_may_use_the_synthesizer_and_keeps_its_own_errors(demo, tmp_path):
    def progress(_):
        raise FileNotFoundError(2, f"{demo.voices()}")

    with pytest.raises(FileNotFoundError, match="ada"):
        demo.save("Hi.", tmp_path / "a.wav", progress=progress, **SHORT)


def test_a_forked_child_is_refused_and_harms_nothing(demo):
    def in_child():
        with pytest.raises(motet.MotetError, match="after a fork"), demo:
            demo.say("Hi.")

    child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
    child.start()
    child.join(PATIENCE)
    assert child.exitcode == 0 and demo.say("Hi.", **SHORT).audio


def test_another_event_loop_is_refused(demo):
    with pytest.raises(motet.MotetError, match="event loop that started it"):
        asyncio.run(demo._inner.say("Hi."))


def test_a_model_that_cannot_load_is_explained(tmp_path):
    with pytest.raises(motet.StartupError, match=r"config\.json"):
        motet.Synthesizer(tmp_path)


@pytest.mark.slow
async def test_any_number_of_calls_wait_their_turn():
    async with motet.AsyncSynthesizer(FIXTURES / "qwen3-tts/custom-0b6", max_streams=8) as tts:
        calls = (tts.say("Hello.", raw=True, max_new_tokens=1) for _ in range(400))
        assert all(speech.audio for speech in await asyncio.gather(*calls))


async def test_asyncio_programs_clone_from_a_path_bytes_or_the_store():
    clip, fields = FIXTURES / "qwen3-tts/clips/a.wav", {"seed": 1, "max_new_tokens": 4}
    async with motet.AsyncSynthesizer(BASE, voices_dir=FIXTURES / "voices-format-1") as tts:
        assert await tts.voices() == ["anna"]
        stored = await tts.say("Hello.", voice="anna", **fields)
        for source in (clip, str(clip), clip.read_bytes()):
            inline = await tts.say("Hello.", ref_audio=source, ref_text="Good morning.", **fields)
            assert np.abs(samples(inline.audio) - samples(stored.audio)).max() <= 1
    with pytest.raises(motet.MotetError, match="has stopped"):
        await tts.say("Hello.")
