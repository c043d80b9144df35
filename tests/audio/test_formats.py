import gc
import io
import itertools
import random
import struct
import subprocess
import sys
import wave

import av
import numpy as np
import pytest
import soundfile

from motet.audio.encoder import Encoder
from motet.audio.formats import (
    FORMATS,
    SAMPLE_RATES,
    AudioSpec,
    check_bit_rate,
    check_rate,
    default_rate,
)
from motet.errors import RequestError
from tests.decoding import PADDING, decode, pitch

RATE = 24000
FRAME = 3840  # bytes in 80 ms


def tone(seconds, hertz=440):
    time = np.arange(round(seconds * RATE)) / RATE
    return (9000 * np.sin(2 * np.pi * hertz * time)).astype("<i2").tobytes()


def pieces(encoder, pcm, cuts=None):
    cuts = cuts or [*range(0, len(pcm), FRAME), len(pcm)]
    encoded = [encoder.encode(pcm[a:b]) for a, b in itertools.pairwise(cuts)]
    return [*encoded, encoder.finish()]


def encoder_for(*spec, **more):
    return Encoder(AudioSpec(*spec, **more), RATE)


def whole_file(encoder, pcm):
    data = b"".join(pieces(encoder, pcm))
    return encoder.exact_header() + data[len(encoder.exact_header()) :]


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
def test_every_format_and_rate_keeps_length_and_pitch(format, rate):
    encoder = encoder_for(format, rate)
    data = b"".join(pieces(encoder, tone(0.51)))
    samples, decoded_rate = decode(data, format, rate)
    assert decoded_rate == (48000 if format == "opus" else rate)
    assert encoder.seconds == pytest.approx(0.51, abs=1 / rate)
    extra = len(samples) / decoded_rate - encoder.seconds
    assert -1e-9 <= extra <= PADDING.get(format, 0) / rate + 1e-9
    assert pitch(samples, decoded_rate) == pytest.approx(440, abs=4)


@pytest.mark.parametrize("speed", [0.25, 0.4, 0.5, 0.9, 1.25, 2, 3, 4])
def test_speed_changes_the_length_and_not_the_pitch(speed):
    data = b"".join(pieces(encoder_for("pcm", RATE, speed), tone(2)))
    samples, _ = decode(data, "pcm", RATE)
    assert len(samples) / RATE == pytest.approx(2 / speed, abs=1 / RATE)
    assert pitch(samples, RATE) == pytest.approx(440, abs=4)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(("seconds", "speed"), [(0.02, 1), (0.02, 4), (0.1, 4), (0.02, 0.25)])
def test_the_shortest_audio_is_still_a_file_with_sound(format, seconds, speed):
    rate = default_rate(format)
    data = whole_file(encoder_for(format, rate, speed), tone(seconds))
    assert np.abs(decode(data, format, rate)[0]).max() > 0.05


@pytest.mark.parametrize("format", FORMATS)
def test_the_bytes_do_not_depend_on_the_chunks(format):
    pcm = tone(0.7)
    rng = random.Random(format)
    for speed in (1, 1.3, 0.3):
        outputs = set()
        for count in (0, 3, 30):
            cuts = [0, *sorted(2 * rng.randrange(len(pcm) // 2) for _ in range(count)), len(pcm)]
            encoder = encoder_for(format, 8000, speed)
            outputs.add(b"".join(pieces(encoder, pcm, cuts)))
        assert len(outputs) == 1


@pytest.mark.parametrize("format", FORMATS)
def test_sound_leaves_by_the_second_frame_and_no_header_before_it(format):
    rate = default_rate(format)
    first, second, *_ = pieces(encoder_for(format, rate), tone(1))
    assert np.abs(decode(first + second, format, rate)[0]).max() > 0.2
    assert encoder_for(format, rate).encode(b"") == b""
    if format not in ("pcm", "wav", "mulaw", "alaw"):
        assert encoder_for(format, rate).encode(bytes(20)) == b""


def test_a_streamed_wav_is_one_open_ended_header_and_no_trailer():
    pcm = tone(0.3)
    data = b"".join(pieces(encoder_for("wav", RATE), pcm))
    assert data[4:8] == data[40:44] == b"\xff" * 4
    assert data[44:] == pcm


def test_a_whole_wav_has_exact_sizes():
    data = whole_file(encoder_for("wav", 16000), tone(0.3))
    assert struct.unpack_from("<I", data, 4) == (len(data) - 8,)
    with wave.open(io.BytesIO(data)) as file:
        assert file.getparams()[:4] == (1, 2, 16000, 4800)
    assert len(data) == 44 + 2 * 4800


def test_flac_is_lossless_and_states_its_length_only_when_whole():
    pcm = tone(0.3)
    whole = whole_file(encoder_for("flac", RATE), pcm)
    streamed = b"".join(pieces(encoder_for("flac", RATE), pcm))
    assert av.open(io.BytesIO(whole)).streams.audio[0].duration == 7200
    assert av.open(io.BytesIO(streamed)).streams.audio[0].duration is None
    assert np.array_equal(decode(whole, "flac", RATE)[0], decode(pcm, "pcm", RATE)[0])


@pytest.mark.parametrize(("rate", "bit_rate"), [(8000, 32000), (16000, 64000), (48000, 64000)])
def test_mp3_is_bare_frames_at_a_constant_rate(rate, bit_rate):
    data = whole_file(encoder_for("mp3", rate), tone(0.5))
    assert data[0] == 0xFF
    assert not any(mark in data for mark in (b"ID3", b"Xing", b"Info"))
    assert av.open(io.BytesIO(data)).streams.audio[0].bit_rate == bit_rate


@pytest.mark.parametrize("format", ["mp3", "opus", "aac", "flac"])
def test_seconds_is_what_a_player_can_decode_from_the_bytes_so_far(format):
    encoder, data, pcm = encoder_for(format), b"", tone(0.96)
    for start in range(0, len(pcm), 3 * FRAME):
        data += encoder.encode(pcm[start : start + 3 * FRAME])
        samples, rate = decode(data, format)
        priming = {"mp3": 1105, "aac": 1024}.get(format, 0)
        assert encoder.seconds == pytest.approx((len(samples) - priming) / rate, abs=1e-4)


@pytest.mark.parametrize("format", ["mp3", "opus", "aac"])
@pytest.mark.parametrize("rate", [8000, 24000, 48000])
def test_every_accepted_bit_rate_is_the_one_in_the_file(format, rate):
    noise = np.random.default_rng(0).normal(0, 5000, RATE).astype(np.int16).tobytes()
    sizes = []
    for bit_rate in (8000, 32000, 48000, 64000, 144000, 256000, 320000, 1_000_000):
        try:
            check_bit_rate(format, rate, bit_rate)
        except RequestError as error:
            assert error.param == "bit_rate"
            continue
        data = whole_file(encoder_for(format, rate, bit_rate=bit_rate), noise)
        sizes.append(len(data))
        if format == "mp3":
            assert av.open(io.BytesIO(data)).streams.audio[0].bit_rate == bit_rate
    assert len(sizes) > 2 and sizes[0] < sizes[1] < sizes[-1]


@pytest.mark.parametrize(
    ("encoding", "subtype"), [("f32", "FLOAT"), ("mulaw", "ULAW"), ("alaw", "ALAW")]
)
def test_wav_can_hold_floats_and_g711(encoding, subtype):
    data = whole_file(encoder_for("wav", encoding=encoding), tone(0.1))
    assert soundfile.info(io.BytesIO(data)).subtype == subtype
    heard, said = soundfile.read(io.BytesIO(data))[0], decode(tone(0.1), "pcm")[0]
    assert np.abs(heard - said).max() <= (0 if encoding == "f32" else 0.01)


@pytest.mark.parametrize("volume", [0.1, 0.5, 2])
def test_volume_scales_the_samples(volume):
    louder = decode(whole_file(encoder_for("pcm", volume=volume), tone(0.5)), "pcm")[0]
    assert np.abs(louder - volume * decode(tone(0.5), "pcm")[0]).max() < 1e-3


def test_a_volume_that_would_clip_leaves_a_tone_pure():
    full = (np.frombuffer(tone(1), np.int16) * 3).tobytes()
    samples = decode(whole_file(encoder_for("pcm", volume=4), full), "pcm")[0]
    power = np.abs(np.fft.rfft(samples * np.hanning(RATE))) ** 2
    assert 0.9 < np.abs(samples).max() < 1
    assert power[400:480].sum() > 0.999 * power.sum()  # plain clipping would leave 0.88


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("finished", [True, False])
def test_an_encoder_leaves_nothing_for_the_garbage_collector(format, finished):
    def use():
        encoder = encoder_for(format, 8000, 1.1)
        encoder.encode(tone(0.3))
        if finished:
            encoder.finish()

    def graphs():
        return sum(type(thing) is av.filter.Graph for thing in gc.get_objects(0))

    gc.disable()
    try:
        before = graphs()
        use()
        assert graphs() == before
    finally:
        gc.enable()


def test_plain_pcm_is_not_even_copied():
    pcm = tone(0.1)
    assert encoder_for("pcm", RATE).encode(pcm) is pcm


def test_plain_wav_needs_no_pyav():
    program = """
import sys
sys.modules["av"] = None
from motet.audio.encoder import Encoder
from motet.audio.formats import AudioSpec
print(len(Encoder(AudioSpec("wav"), 24000).encode(bytes(100))))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "144\n"
