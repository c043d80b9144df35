import asyncio
import base64
import io
import random
import threading
import tracemalloc

import av
import numpy as np
import pytest
import soxr

from motet.audio import clips
from motet.errors import RequestError
from tests.decoding import pitch
from tests.speech.scripted import RATE, hush, tone, wav


class Pipe(io.BytesIO):
    """As a recorder writes: it cannot go back to fill in the length."""

    def seekable(self):
        return False


def recorded(samples, rate, container, codec, layout="mono", file=None):
    file = file or io.BytesIO()
    with av.open(file, "w", format=container) as output:
        stream = output.add_stream(codec, rate=rate, layout=layout)
        channels = np.repeat(samples, stream.layout.nb_channels)[None]
        frame = av.AudioFrame.from_ndarray(channels, format="s16", layout=layout)
        frame.sample_rate, frame.pts = rate, 0
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def note(rate, seconds=2):
    return tone(seconds, hertz=440, rate=rate)


def right_only(samples):
    return np.stack([0 * samples, 2 * samples], axis=1)


def miswired(samples):
    return np.stack([samples, -samples], axis=1)


def mp3(seconds, rate=44100, layout="mono"):
    return recorded(note(rate, seconds), rate, "mp3", "libmp3lame", layout)


FORMS = {
    "wav, one channel inverted": lambda: wav(miswired(note(44100)), 44100),
    "mp3 padded with zeros": lambda: mp3(2) + bytes(2000),
    "wav 8-bit": lambda: wav(note(8000), 8000, subtype="PCM_U8"),
    "wav 24-bit, one channel of two": lambda: wav(right_only(note(96000)), 96000, subtype="PCM_24"),
    "wav float": lambda: wav(note(44100) / 32768, 44100, subtype="FLOAT"),
    "wav mu-law": lambda: wav(note(8000), 8000, subtype="ULAW"),
    "wav streamed": lambda: recorded(note(16000), 16000, "wav", "pcm_s16le", file=Pipe()),
    "flac": lambda: wav(note(48000), 48000, format="FLAC"),
    "flac streamed": lambda: recorded(note(16000), 16000, "flac", "flac", file=Pipe()),
    "mp3": lambda: recorded(note(44100), 44100, "mp3", "libmp3lame", "stereo"),
    "mp3 streamed": lambda: recorded(note(22050), 22050, "mp3", "libmp3lame", file=Pipe()),
    "ogg vorbis": lambda: wav(note(22050), 22050, format="OGG"),
    "ogg opus": lambda: recorded(note(48000), 48000, "ogg", "libopus"),
    "m4a": lambda: recorded(note(44100), 44100, "ipod", "aac", "stereo"),
    "webm": lambda: recorded(note(48000), 48000, "webm", "libopus", file=Pipe()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_same_sound(form):
    samples = clips.load(FORMS[form](), RATE, "clip")
    assert samples.dtype == np.float32
    assert len(samples) / RATE == pytest.approx(2, abs=0.1)
    assert pitch(samples, RATE) == pytest.approx(440, abs=1)
    assert 20 * np.log10(samples.std()) == pytest.approx(-12, abs=1)


def test_a_clip_at_the_model_s_rate_is_untouched():
    assert np.array_equal(clips.load(wav(note(RATE)), RATE, "clip"), note(RATE) / 32768)


@pytest.mark.parametrize(
    ("clip", "cause"),
    [
        (lambda: b"", "cannot be decoded"),
        (lambda: b"<html>Not found</html>" * 99, "cannot be decoded"),
        (lambda: b"ffconcat version 1.0\nfile a.wav\n", "cannot be decoded"),
        (lambda: wav(note(RATE))[:30], "cannot be decoded"),
        (lambda: wav(note(RATE, 0.9)), "shorter than 1 s"),
        (lambda: wav(note(8000, 30.5), 8000), "longer than 30 s"),
        (lambda: wav(hush(2)), "silent"),
        (lambda: wav(np.full(RATE, 0.5)), "silent"),
        (lambda: wav(np.full(RATE, np.nan), subtype="FLOAT"), "not numbers"),
        (lambda: bytes(clips.MAX_CLIP_BYTES + 1), "larger than 10 MiB"),
    ],
)
def test_a_bad_clip_is_refused_with_the_cause(clip, cause, tmp_path, monkeypatch):
    (tmp_path / "a.wav").write_bytes(wav(note(RATE)))  # what the playlist names
    monkeypatch.chdir(tmp_path)
    with pytest.raises(RequestError, match=cause) as refusal:
        clips.load(clip(), RATE, "audio_sample")
    assert (refusal.value.code, refusal.value.param) == ("invalid_audio", "audio_sample")


@pytest.mark.parametrize("container", ["flac", "mp4"])
def test_a_small_file_that_decodes_to_far_too_much_is_refused_while_decoding(container):
    clip = recorded(np.zeros(600 * 4000, np.int16), 4000, container, "flac")
    assert len(clip) < 1 << 20
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match="longer than 30 s"):
            clips.load(clip, 4000, "clip")
        assert tracemalloc.get_traced_memory()[1] < 2 << 20  # all of it would take 10 MB
    finally:
        tracemalloc.stop()


def test_a_damaged_file_is_read_or_refused_and_nothing_else():
    rng, refused = random.Random(0), 0
    for make in FORMS.values():
        clip = make()
        for _ in range(4):
            damaged = bytearray(clip[: rng.choice([len(clip), rng.randrange(1, len(clip))])])
            for _ in range(4):
                damaged[rng.randrange(min(len(damaged), 120))] = rng.randrange(256)
            try:
                assert np.isfinite(clips.load(bytes(damaged), RATE, "clip")).all()
            except RequestError as refusal:
                refused += refusal.code == "invalid_audio"
    assert refused > 5


@pytest.mark.parametrize(
    ("clip", "seconds"),
    [
        (lambda: mp3(3) + mp3(3), 6),
        (lambda: mp3(1) + mp3(2, 22050, "stereo"), 3),
        (lambda: mp3(3)[:10_000] + bytes(400) + mp3(3)[10_400:], 3),
    ],
    ids=["joined", "joined, of two rates", "a bad frame"],
)
def test_an_mp3_that_players_take_is_read_to_its_end(clip, seconds):
    samples = clips.load(clip(), RATE, "clip")
    assert len(samples) / RATE == pytest.approx(seconds, abs=0.15)
    assert pitch(samples[-RATE:], RATE) == pytest.approx(440, abs=1)


def test_resampling_in_blocks_equals_resampling_at_once():
    noise = np.random.default_rng(0).normal(0, 0.1, 200_000).astype(np.float32)
    samples = clips.load(wav(noise, 44100, subtype="FLOAT"), RATE, "clip")
    assert np.abs(samples - soxr.resample(noise, 44100, RATE, quality="HQ")).max() < 1e-6


def test_a_very_quiet_clip_is_raised_well_above_the_silence_gate():
    whisper = np.concatenate([tone(0.5, dbfs=-48), tone(3, dbfs=-65)])
    level = 20 * np.log10(clips.load(wav(whisper), RATE, "clip").std())
    assert level == pytest.approx(-40, abs=0.1)


def test_a_small_file_at_a_huge_rate_takes_only_the_memory_of_its_result():
    steps = np.repeat(np.resize(np.int16([8000, -8000]), 1200), 4096)  # 7.5 s, in constant blocks
    clip = wav(steps, 655_350, format="FLAC")
    tracemalloc.start()
    try:
        clips.load(clip, RATE, "clip")
        assert tracemalloc.get_traced_memory()[1] < 6 << 20  # one copy at its own rate is 20 MB
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("limit", [("MAX_WAITING_CLIPS", 4), ("MAX_WAITING_BYTES", 40)])
async def test_few_clips_are_decoded_at_once_and_few_wait(monkeypatch, limit):
    release, threads = threading.Event(), set()

    def held(*_):
        threads.add(threading.current_thread())
        release.wait()

    monkeypatch.setattr(clips, "load", held)
    monkeypatch.setattr(clips, *limit)
    admitted = [asyncio.create_task(clips.load_async(bytes(10), RATE, "clip")) for _ in range(4)]
    try:
        await asyncio.sleep(0)
        with pytest.raises(RequestError) as refusal:
            await clips.load_async(bytes(10), RATE, "clip")
        assert refusal.value.code == "overloaded"
    finally:
        release.set()
    await asyncio.gather(*admitted)
    await clips.load_async(bytes(10), RATE, "clip")
    assert len(threads) <= clips.DECODING_THREADS


@pytest.mark.parametrize("header", ["", "data:audio/mpeg;base64,"])
@pytest.mark.parametrize("encode", [base64.b64encode, base64.encodebytes])
def test_base64_is_read_with_or_without_a_header_and_line_breaks(header, encode):
    clip = FORMS["mp3 streamed"]()
    assert clips.from_base64(header + encode(clip).decode()) == clip


@pytest.mark.parametrize(
    "text", ["/home/me/anna123", "anna.wav", "file:///a.wav", "https://example.com/" + "a" * 400]
)
def test_a_url_or_a_path_is_not_taken_for_base64(text):
    with pytest.raises(RequestError, match="No URL is fetched"):
        clips.from_base64(text)
