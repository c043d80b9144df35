"""The lengths that are read from frame headers, against a real decoder."""

import itertools
import random

import numpy as np
import pytest

from motet.bench.meters import METERS, WrongFormatError
from tests.bench.streams import decoded, encoded

STREAMS = [
    *(("mp3", rate) for rate in (8000, 22_050, 24_000, 44_100)),
    *(("aac", rate) for rate in (16_000, 24_000)),
    *(("opus", rate) for rate in (16_000, 48_000)),
    *(("flac", rate) for rate in (22_050, 24_000)),
]


def meter_of(format, *pieces, discard=0.0):
    meter = METERS[format](discard, 12_345)
    for piece in pieces:
        meter.feed(piece)
    return meter


@pytest.mark.parametrize(("format", "rate"), STREAMS)
def test_the_length_is_the_decoded_length_without_the_priming(format, rate):
    data = encoded(format, rate, 1.0, silence=0.25)
    samples, decoded_rate = decoded(data)
    sound = np.argmax(abs(samples) > 0.25 * abs(samples).max())
    after_sound = (len(samples) - sound) / decoded_rate
    assert meter_of(format, data).seconds == pytest.approx(0.25 + after_sound, abs=0.002)


@pytest.mark.parametrize(("format", "rate"), [*STREAMS, ("mp3 file", 44_100)])
def test_the_length_does_not_depend_on_how_the_bytes_are_cut(format, rate):
    data, name = encoded(format, rate, 1.0), format.split()[0]
    rng = random.Random(rate)
    for cuts in (range(len(data)), sorted(rng.sample(range(1, len(data)), 40))):
        pieces = [data[a:b] for a, b in itertools.pairwise([0, *cuts, len(data)])]
        assert meter_of(name, *pieces).seconds == meter_of(name, data).seconds


@pytest.mark.parametrize("format", ["mp3", "aac", "opus"])
def test_a_frame_counts_only_when_its_last_byte_has_come(format):
    data = encoded(format, 24_000, 1.0)
    assert meter_of(format, data[:-1]).seconds < meter_of(format, data).seconds


def test_an_mp3_files_tag_and_xing_frame_are_not_audio():
    file, stream = encoded("mp3 file", 44_100, 1.0), encoded("mp3", 44_100, 1.0)
    assert file.startswith(b"ID3") and b"Info" in file
    assert meter_of("mp3", file).seconds == meter_of("mp3", stream).seconds


def test_flac_frames_are_counted_past_the_one_byte_numbers():
    assert meter_of("flac", encoded("flac", 8000, 20.0)).seconds == 20


@pytest.mark.parametrize("format", ["mp3", "aac", "opus", "flac"])
def test_the_discarded_start_comes_after_the_priming(format):
    data = encoded(format, 24_000, 1.0)
    kept = meter_of(format, data, discard=0.08).seconds
    assert kept == pytest.approx(meter_of(format, data).seconds - 0.08)


@pytest.mark.parametrize(
    ("asked", "sent"), list(itertools.permutations(["mp3", "aac", "opus", "flac"], 2))
)
def test_another_format_is_noticed(asked, sent):
    with pytest.raises(WrongFormatError):
        meter_of(asked, encoded(sent, 24_000, 1.0))
