import base64
import io
import random
import wave

import numpy as np
import pytest

from motet.bench.client.http import Reply
from motet.bench.listener import Listener
from tests.bench.streams import encoded


def tone(ms, rate=24_000, dbfs=-20):
    return np.full(rate * ms // 1000, round(32768 * 10 ** (dbfs / 20)), "<i2").tobytes()


def silence(ms, rate=24_000):
    return bytes(2 * rate * ms // 1000)


def wav_header(rate, channels=1, width=2):
    file = io.BytesIO()
    with wave.open(file, "wb") as out:
        out.setparams((channels, width, rate, 0, "NONE", ""))
    return file.getvalue()


def hear(chunks, headers=None, discard=0.0, window=(0, 99), status=200, format="pcm"):
    """`chunks` are (time, bytes); the request was due at 1 s."""
    listener = Listener(1.0, window, discard, format, 24_000)
    reply = Reply(listener, status, headers or {}, expects_events=False)
    for now, data in chunks:
        reply.feed(data, now)
    return listener.on_end(chunks[-1][0])


def test_times_count_from_the_scheduled_arrival():
    heard = hear([(1.25, tone(80)), (1.30, tone(160))])
    assert (heard.first_byte, heard.first_audio, heard.ended) == pytest.approx((0.25, 0.25, 0.30))
    assert heard.audio_seconds == pytest.approx(0.24)
    assert (heard.failure, heard.longest_gap) == (None, 0)


def test_leading_silence_is_waited_through_even_when_it_comes_in_one_burst():
    heard = hear([(1.1, silence(500) + tone(100))])
    assert heard.first_byte == pytest.approx(0.1)
    assert heard.first_audio == pytest.approx(0.59)  # the first window that holds sound


@pytest.mark.parametrize(("dbfs", "failure"), [(-44.5, None), (-45.5, "silent")])
def test_sound_begins_at_minus_45_dbfs(dbfs, failure):
    assert hear([(1.1, tone(100, dbfs=dbfs))]).failure == failure


def test_one_loud_window_is_not_yet_sound():
    assert hear([(1.1, tone(10) + silence(100))]).failure == "silent"


@pytest.mark.parametrize(("second_at", "gap"), [(1.179, 0), (1.181, 0.001), (2.18, 1.0)])
def test_a_gap_however_short_is_an_underrun(second_at, gap):
    assert hear([(1.1, tone(80)), (second_at, tone(80))]).longest_gap == pytest.approx(gap)


def test_audio_in_hand_covers_a_later_pause_and_playback_resumes_after_a_gap():
    assert hear([(1.1, tone(80)), (1.11, tone(2000)), (3.1, tone(80))]).longest_gap == 0
    late = hear([(1.1, tone(80)), (1.28, tone(80)), (1.35, tone(80))])
    assert late.longest_gap == pytest.approx(0.1)


def test_discarded_audio_is_neither_timed_nor_counted_nor_buffer():
    heard = hear([(1.01, tone(80)), (1.02, tone(80)), (1.11, tone(80))], discard=0.08)
    assert (heard.first_byte, heard.first_audio) == pytest.approx((0.01, 0.02))
    assert heard.audio_seconds == pytest.approx(0.16)
    assert heard.longest_gap == pytest.approx(0.01)


def test_a_codecs_priming_is_neither_first_audio_nor_buffer():
    mp3, frame = encoded("mp3", 24_000, 1.0), 192  # bytes in 24 ms
    chunks = [(1.1, mp3[:frame]), (1.2, mp3[frame : 3 * frame]), (1.25, mp3[3 * frame :])]
    heard = hear(chunks, format="mp3")
    assert (heard.first_byte, heard.first_audio) == pytest.approx((0.1, 0.2))
    assert heard.longest_gap == pytest.approx(0.05 - (3 * 576 - 1105) / 24_000)


def test_events_are_read_however_their_bytes_are_cut():
    audio = [base64.b64encode(tone(ms)) for ms in (100, 50)]
    body = b"".join(b'data: {"type":"speech.audio.delta","audio":"%b"}\r\n\r\n' % a for a in audio)
    body += b'data: {"type":"speech.audio.error","error":{"code":"generation_failed"}}\n\n'
    listener = Listener(1.0, (0, 99), 0, "pcm", 24_000)
    reply = Reply(listener, 200, {"content-type": "text/event-stream"}, expects_events=True)
    for start in range(0, len(body), 7):
        reply.feed(body[start : start + 7], 1.1)
    assert listener.outcome.audio_seconds == pytest.approx(0.15)
    assert listener.outcome.failure == "generation_failed"


def test_a_wav_header_is_not_audio_and_gives_the_rate():
    heard = hear([(1.01, wav_header(8000, channels=2)), (1.5, tone(2000, 8000))])
    assert (heard.first_byte, heard.first_audio) == pytest.approx((0.5, 0.5))
    assert heard.audio_seconds == pytest.approx(1.0)


@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({}, 1.0),
        ({"x-sample-rate": "48000"}, 0.5),
        ({"x-sample-rate": "8000", "x-channels": "2"}, 1.5),
        ({"content-type": "audio/pcm;rate=16000;channels=1"}, 1.5),
        ({"x-sample-rate": "0", "x-channels": "many"}, 1.0),
    ],
)
def test_the_rate_is_taken_from_the_response(headers, seconds):
    assert hear([(1.1, tone(1000))], headers).audio_seconds == pytest.approx(seconds)


@pytest.mark.parametrize("kind", ["audio/mpeg", "audio/pcmu;rate=8000", "text/event-stream"])
def test_other_formats_are_not_mistaken_for_loud_pcm(kind):
    assert hear([(1.1, tone(100))], {"content-type": kind}).failure == "not_pcm"


def test_a_wav_of_another_depth_is_refused():
    assert hear([(1.1, wav_header(24_000, width=3) + tone(100))]).failure == "not_pcm"


def test_an_error_body_is_kept_and_is_not_audio():
    heard = hear([(1.1, b"no such voice" * 200)], status=400)
    assert (heard.failure, heard.audio_seconds, heard.first_byte) == ("400", 0, None)
    assert heard.detail.startswith("no such voice")


def test_only_audio_received_inside_the_window_is_throughput():
    chunks = [(1.9, tone(1000)), (2.0, tone(300)), (2.9, tone(200)), (3.0, tone(1000))]
    assert hear(chunks, window=(2, 3)).audio_in_window == pytest.approx(0.5)


@pytest.mark.parametrize("seed", range(20))
def test_the_figures_do_not_depend_on_how_the_bytes_are_cut(seed):
    rng = random.Random(seed)
    quiet = rng.randrange(100, 400, 10)
    body = wav_header(16_000) + silence(quiet, 16_000) + tone(200, 16_000)
    cuts = sorted({*rng.sample(range(60), 8), *rng.sample(range(len(body)), 30), 0, len(body)})
    pieces = [(1.5, body[cuts[n] : cuts[n + 1]]) for n in range(len(cuts) - 1)]
    heard = hear(pieces, discard=0.08)
    assert heard.first_audio == pytest.approx(0.5 + (quiet - 80 - 10) / 1000)
    assert heard.audio_seconds == pytest.approx((quiet + 120) / 1000)
