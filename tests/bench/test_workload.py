import base64
import io
import json
import statistics
import wave

import numpy as np
import pytest

from motet.bench.client import Target
from motet.bench.levels import Level, parse_levels
from motet.bench.texts import TimedText, lines
from motet.bench.workload import Workload
from motet.errors import MotetError

LINE = TimedText("Hello there.", 4.0)


def test_the_texts_are_distinct_and_of_the_stated_lengths():
    seconds = [line.seconds for line in lines()]
    assert len({line.text for line in lines()}) == 1088
    assert statistics.mean(len(line.text) for line in lines()) == pytest.approx(63, abs=1)
    assert statistics.mean(seconds) == pytest.approx(4.5, abs=0.02)
    assert statistics.stdev(seconds) == pytest.approx(1.3, abs=0.05)
    assert 2 <= min(seconds) < max(seconds) <= 9


def test_a_forced_length_adds_the_discarded_frames_and_the_extra_steps():
    body = json.loads(Workload(frame_rate=12.5, extra_steps=32, discard=0.08).body(LINE, None))
    assert (body["raw"], body["max_new_tokens"]) == (True, 50 + 1 + 32)
    assert not json.loads(Workload().body(LINE, None)).keys() & {"raw", "max_new_tokens"}


def test_fields_are_added_replaced_and_taken_out():
    workload = Workload({"voice": "ryan", "ignore_eos": True, "raw": None}, frame_rate=25)
    body = json.loads(workload.body(LINE, None))
    assert (body["voice"], body["ignore_eos"], "raw" in body) == ("ryan", True, False)


def clip_of(clone):
    uri = json.loads(Workload().body(LINE, clone))["ref_audio"]
    data = base64.b64decode(uri.removeprefix("data:audio/wav;base64,"), validate=True)
    with wave.open(io.BytesIO(data)) as clip:
        samples = np.frombuffer(clip.readframes(10**6), "<i2")
        assert len(samples) == clip.getnframes() == pytest.approx(4.5 * clip.getframerate(), abs=2)
    return samples


def test_a_cached_clip_never_changes_and_a_fresh_one_differs_from_its_first_frame():
    assert np.array_equal(clip_of("cached"), clip_of("cached"))
    assert clip_of("cached").std() > 1000
    assert len({clip_of("fresh")[:480].tobytes() for _ in range(10)}) >= 9


def test_levels_are_read_with_their_own_times_or_the_defaults():
    assert parse_levels("r0.5, c64@fresh:1:2.5,r900:0:8+r10", warmup=3, window=4) == [
        (Level(0.5, 0, 3, 4),),
        (Level(0, 64, 1, 2.5, "fresh"),),
        (Level(900, 0, 0, 8), Level(10, 0, 3, 4)),
    ]


@pytest.mark.parametrize(
    "text", ["", "10", "r", "c1.5", "r0", "c0", "c1:1:0", "r1:5", "r1@x", "r1,"]
)
def test_a_bad_level_is_explained(text):
    with pytest.raises(MotetError, match="level"):
        parse_levels(text)


def test_arrivals_are_poisson_at_exactly_the_named_rate():
    arrivals = Level(200, 0, 5, 50).arrivals(np.random.default_rng(0))
    gaps = np.diff(arrivals)
    assert ((arrivals < 5).sum(), (arrivals >= 5).sum()) == (1000, 10_000)
    assert gaps.std() == pytest.approx(1 / 200, rel=0.05)
    assert (gaps > 3 / 200).mean() == pytest.approx(np.exp(-3), rel=0.15)


@pytest.mark.parametrize(
    ("url", "port", "path"),
    [
        ("localhost:8000", 8000, "/v1/audio/speech"),
        ("http://localhost/v1/", 80, "/v1/audio/speech"),
        ("https://localhost/tts/v1/audio/speech", 443, "/tts/v1/audio/speech"),
    ],
)
def test_a_url_may_name_the_server_or_the_route(url, port, path):
    target = Target.parse(url)
    assert (target.host, target.port, target.head.split()[1].decode()) == ("localhost", port, path)


@pytest.mark.parametrize("url", ["", "ws://localhost", "http://localhost:port"])
def test_a_bad_url_is_explained(url):
    with pytest.raises(MotetError, match="not a URL"):
        Target.parse(url)
