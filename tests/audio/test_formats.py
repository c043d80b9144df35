import asyncio
import gc
import io
import itertools
import random
import struct
import subprocess
import sys
import threading
import wave

import av
import numpy as np
import pytest

from motet.audio.encoder import Encoder
from motet.audio.formats import FORMATS, SAMPLE_RATES, check_rate, default_rate
from motet.audio.transcoder import Transcoder
from motet.errors import RequestError
from tests.decoding import PADDING, decode, pitch

RATE = 24000
FRAME = 3840  # bytes in 80 ms


def tone(seconds, hertz=440):
    time = np.arange(round(seconds * RATE)) / RATE
    return (9000 * np.sin(2 * np.pi * hertz * time)).astype("<i2").tobytes()


async def pieces(encoder, pcm, cuts=None):
    cuts = cuts or [*range(0, len(pcm), FRAME), len(pcm)]
    encoded = [await encoder.encode(pcm[a:b]) for a, b in itertools.pairwise(cuts)]
    return [*encoded, await encoder.finish()]


def offered(format, rate):
    try:
        check_rate(format, rate)
    except RequestError:
        return False
    return True


@pytest.mark.parametrize(
    ("format", "rate"),
    [pair for pair in itertools.product(FORMATS, SAMPLE_RATES) if offered(*pair)],
)
async def test_every_format_and_rate_keeps_length_and_pitch(format, rate):
    encoder = Encoder(format, RATE, rate)
    data = b"".join(await pieces(encoder, tone(0.51)))
    samples, decoded_rate = decode(data, format, rate)
    assert decoded_rate == (48000 if format == "opus" else rate)
    assert encoder.seconds == pytest.approx(0.51, abs=1 / rate)
    extra = len(samples) / decoded_rate - encoder.seconds
    assert -1e-9 <= extra <= PADDING.get(format, 0) / rate + 1e-9
    assert pitch(samples, decoded_rate) == pytest.approx(440, abs=4)


@pytest.mark.parametrize("speed", [0.25, 0.4, 0.5, 0.9, 1.25, 2, 3, 4])
async def test_speed_changes_the_length_and_not_the_pitch(speed):
    data = b"".join(await pieces(Encoder("pcm", RATE, RATE, speed), tone(2)))
    samples, _ = decode(data, "pcm", RATE)
    assert len(samples) / RATE == pytest.approx(2 / speed, abs=1 / RATE)
    assert pitch(samples, RATE) == pytest.approx(440, abs=4)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("seconds", "speed"), [(0.02, 1), (0.02, 4), (0.1, 4), (0.02, 0.25)])
async def test_the_shortest_audio_is_still_a_file_with_sound(format, seconds, speed):
    rate = default_rate(format)
    data = await Encoder(format, RATE, rate, speed).whole(tone(seconds))
    assert np.abs(decode(data, format, rate)[0]).max() > 0.05


@pytest.mark.parametrize("format", FORMATS)
async def test_the_bytes_do_not_depend_on_the_chunks(format):
    pcm = tone(0.7)
    rng = random.Random(format)
    for speed in (1, 1.3, 0.3):
        outputs = set()
        for count in (0, 3, 30):
            cuts = [0, *sorted(2 * rng.randrange(len(pcm) // 2) for _ in range(count)), len(pcm)]
            encoder = Encoder(format, RATE, 8000, speed)
            outputs.add(b"".join(await pieces(encoder, pcm, cuts)))
        assert len(outputs) == 1


@pytest.mark.parametrize("format", FORMATS)
async def test_sound_leaves_by_the_second_frame_and_no_header_before_it(format):
    rate = default_rate(format)
    first, second, *_ = await pieces(Encoder(format, RATE, rate), tone(1))
    assert np.abs(decode(first + second, format, rate)[0]).max() > 0.2
    assert await Encoder(format, RATE, rate).encode(b"") == b""
    if format not in ("pcm", "wav", "mulaw", "alaw"):
        assert await Encoder(format, RATE, rate).encode(bytes(20)) == b""


async def test_a_streamed_wav_is_one_open_ended_header_and_no_trailer():
    pcm = tone(0.3)
    data = b"".join(await pieces(Encoder("wav", RATE, RATE), pcm))
    assert data[4:8] == data[40:44] == b"\xff" * 4
    assert data[44:] == pcm


async def test_a_whole_wav_has_exact_sizes():
    data = await Encoder("wav", RATE, 16000).whole(tone(0.3))
    assert struct.unpack_from("<I", data, 4) == (len(data) - 8,)
    with wave.open(io.BytesIO(data)) as file:
        assert file.getparams()[:4] == (1, 2, 16000, 4800)
    assert len(data) == 44 + 2 * 4800


async def test_flac_is_lossless_and_states_its_length_only_when_whole():
    pcm = tone(0.3)
    whole = await Encoder("flac", RATE, RATE).whole(pcm)
    streamed = b"".join(await pieces(Encoder("flac", RATE, RATE), pcm))
    assert av.open(io.BytesIO(whole)).streams.audio[0].duration == 7200
    assert av.open(io.BytesIO(streamed)).streams.audio[0].duration is None
    assert np.array_equal(decode(whole, "flac", RATE)[0], decode(pcm, "pcm", RATE)[0])


@pytest.mark.parametrize(("rate", "bit_rate"), [(8000, 32000), (16000, 64000), (48000, 64000)])
async def test_mp3_is_bare_frames_at_a_constant_rate(rate, bit_rate):
    data = await Encoder("mp3", RATE, rate).whole(tone(0.5))
    assert data[0] == 0xFF
    assert not any(mark in data for mark in (b"ID3", b"Xing", b"Info"))
    assert av.open(io.BytesIO(data)).streams.audio[0].bit_rate == bit_rate


async def test_encoding_leaves_the_event_loop_free(monkeypatch):
    loop, encode = asyncio.get_running_loop(), Transcoder.encode

    def encode_once_the_loop_has_turned(self, pcm):
        turned = threading.Event()
        loop.call_soon_threadsafe(turned.set)
        assert turned.wait(10)
        return encode(self, pcm)

    monkeypatch.setattr(Transcoder, "encode", encode_once_the_loop_has_turned)
    assert await Encoder("mp3", RATE, RATE).whole(tone(0.2))


async def test_abandoned_encoders_do_not_wait_for_the_collector():
    def alive(kind):
        return sum(type(thing) is kind for thing in gc.get_objects())

    gc.collect()
    gc.disable()
    try:
        for _ in range(120):
            await Encoder("mp3", RATE, RATE).encode(tone(0.1))
        assert alive(av.AudioCodecContext) <= 1  # its thread may not have let go of the last
        assert alive(av.filter.Graph) <= 2 * 51
    finally:
        gc.enable()


async def test_plain_pcm_is_not_even_copied():
    pcm = tone(0.1)
    assert await Encoder("pcm", RATE, RATE).encode(pcm) is pcm


def test_plain_wav_needs_no_pyav():
    program = """
import asyncio, sys
sys.modules["av"] = None
from motet.audio.encoder import Encoder
print(len(asyncio.run(Encoder("wav", 24000, 24000).whole(bytes(100)))))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "144\n"
