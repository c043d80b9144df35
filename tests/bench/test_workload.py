import base64
import io
import itertools
import json
import statistics
import wave

import numpy as np
import pytest

from motet.bench.kinds import Kind, parse_kind
from motet.bench.levels import Level, parse_levels
from motet.bench.target import Target
from motet.bench.texts import TimedText, lines
from motet.bench.workload import Workload
from motet.errors import MotetError

LINE = TimedText("Hello there.", 4.0)


def body_of(workload, traits=""):
    request = workload.request(parse_kind(traits), itertools.repeat(LINE))
    return json.loads(request.encode(request.fields))


def test_the_texts_are_distinct_and_of_the_stated_lengths():
    seconds = [line.seconds for line in lines()]
    assert len({line.text for line in lines()}) == 1088
    assert statistics.mean(len(line.text) for line in lines()) == pytest.approx(63, abs=1)
    assert statistics.mean(seconds) == pytest.approx(4.5, abs=0.02)
    assert statistics.stdev(seconds) == pytest.approx(1.3, abs=0.05)
    assert 2 <= min(seconds) < max(seconds) <= 9


def test_a_forced_length_adds_the_discarded_frames_and_the_extra_steps():
    body = body_of(Workload(frame_rate=12.5, extra_steps=32, discard=0.08))
    assert (body["raw"], body["max_new_tokens"]) == (True, 50 + 1 + 32)
    assert not body_of(Workload()).keys() & {"raw", "max_new_tokens"}


def test_the_normal_path_gets_the_same_mean_length_as_raw():
    body = body_of(Workload(frame_rate=12.5, extra_steps=32, discard=0.08, raw=False))
    frames = [round(len(line.text) * body["frames_per_character"]) for line in lines()]
    assert statistics.mean(frames) / 12.5 - 0.08 == pytest.approx(4.5, abs=0.02)
    assert not body.keys() & {"raw", "max_new_tokens"}


def test_raw_is_used_for_one_sentence_only():
    assert body_of(Workload(frame_rate=25, raw=False), "@raw")["max_new_tokens"] == 100
    assert "raw" not in body_of(Workload(frame_rate=25), "@sentences=2")


def test_a_file_fills_its_characters_and_never_exceeds_them():
    script = itertools.cycle(lines())
    for _ in range(20):
        request = Workload().request(parse_kind("@file@characters=20000"), script)
        assert 19_850 < len(" ".join(request.sentences)) <= 20_000
        assert request.fields["stream"] is False


def test_traits_become_request_fields_and_outrank_the_workloads():
    body = body_of(Workload({"speed": 2}), "@opus@sse@speed=1.1@text_format=plain@model=null")
    assert body == {
        "voice": "default",
        "response_format": "opus",
        "stream": True,
        "stream_format": "sse",
        "speed": 1.1,
        "text_format": "plain",
    }


@pytest.mark.parametrize("traits", ["@speed=fast", "@sample_rate=0", "@response_format=wma"])
def test_a_field_that_the_client_cannot_measure_with_is_named(traits):
    with pytest.raises(MotetError, match=traits[1:].partition("=")[0]):
        body_of(Workload(), traits)


def test_fields_are_added_replaced_and_taken_out():
    workload = Workload({"voice": "ryan", "ignore_eos": True, "raw": None}, frame_rate=25)
    body = body_of(workload)
    assert (body["voice"], body["ignore_eos"], "raw" in body) == ("ryan", True, False)


def clip_of(clone):
    uri = body_of(Workload(), f"@{clone}")["ref_audio"]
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
    text = "r0.5, c64@fresh/r2:1:2.5,r900:0:8+r10"
    assert parse_levels(text, warmup=3, window=4) == [
        ((Level(0.5, 0, 3, 4),),),
        ((Level(0, 64, 1, 2.5, Kind("@fresh", clone="fresh")), Level(2, 0, 1, 2.5)),),
        ((Level(900, 0, 0, 8),), (Level(10, 0, 3, 4),)),
    ]


@pytest.mark.parametrize(
    "text",
    [
        *("", "10", "r", "c1.5", "r0", "c0", "c1:1:0", "r1:5", "r1@x", "r1,", "r1@", "r1/"),
        *("r1:1:2/c2", "r1@sentences=0", "r1@sentences", "r1@by_sentence", "r1@=2"),
    ],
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
        ("localhost:8000", 8000, ""),
        ("http://localhost/v1/", 80, ""),
        ("https://localhost/tts/v1/audio/speech", 443, "/tts"),
    ],
)
def test_a_url_may_name_the_server_or_the_route(url, port, path):
    target = Target.parse(url)
    assert (target.host, target.port, target.root) == ("localhost", port, path)


@pytest.mark.parametrize("url", ["", "ws://localhost", "http://localhost:port"])
def test_a_bad_url_is_explained(url):
    with pytest.raises(MotetError, match="not a URL"):
        Target.parse(url)
