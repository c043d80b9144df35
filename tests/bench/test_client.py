"""Each transport's client, against a stub with planted faults and against motet itself.

Times are only bounded from below.
"""

import asyncio
import contextlib
import itertools
import json
import time
from unittest.mock import Mock

import pytest

from motet.bench.client.connection import parse_event
from motet.bench.client.pool import Client
from motet.bench.client.sockets import RealtimeConnection
from motet.bench.kinds import parse_kind
from motet.bench.load import Load
from motet.bench.target import Target
from motet.bench.texts import TimedText
from motet.bench.usage import ServerReading
from motet.bench.workload import Workload
from motet.errors import MotetError
from tests.bench.stub import FRAME, TONE, b64
from tests.bench.test_listener import wav_header
from tests.servers import eventually

SECOND = 48_000  # bytes
SENTENCE = TimedText("The pilot found the keys.", 0.8)
SOCKETS = ["@socket", "@realtime", "@cartesia"]


def prepare(url, traits, workload, sentence=SENTENCE):
    load = Load(Target.parse(url), workload)
    request = workload.request(parse_kind(traits), itertools.repeat(sentence))
    return request, load.listener(request, time.monotonic(), (0, 0))


async def speak(server, *workloads, traits="", timeout=120, api_key=None):  # noqa: ASYNC109
    with contextlib.closing(Client(Target.parse(server.url, api_key), timeout)) as client:
        return [await client.speak(*prepare(server.url, traits, each)) for each in workloads]


async def follow(stub, *plans, **options):
    return await speak(stub, *(Workload({"plan": plan}) for plan in plans), **options)


@pytest.mark.parametrize("traits", ["", "@sse", *SOCKETS])
async def test_a_planted_gap_is_found_and_a_pause_with_audio_in_hand_is_not(stub, traits):
    gap, covered = await follow(
        stub,
        {"steps": [("tone", FRAME // 2), ("wait", 0.3), ("tone", FRAME)]},
        {"steps": [("tone", 15 * SECOND), ("wait", 0.05), ("tone", FRAME + 2), ("tone", 4798)]},
        traits=traits,
    )
    assert (gap.longest_gap > 0, gap.first_gap_at) == (True, pytest.approx(0.04))
    assert (covered.longest_gap, covered.audio_seconds) == (0, pytest.approx(15.18))
    assert (gap.failure, covered.failure, stub.connections) == (None, None, 1)


async def test_neither_a_header_nor_silence_counts_as_first_audio(stub):
    steps = [("hex", wav_header(8000).hex()), ("wait", 0.1), ("silence", 16_000), ("tone", 16_000)]
    (heard,) = await follow(stub, {"headers": {"Content-Type": "audio/wav"}, "steps": steps})
    assert heard.first_byte > 0.09
    assert heard.first_audio - heard.first_byte > 0.98
    assert heard.audio_seconds == pytest.approx(2)


async def test_each_kind_of_failure_is_named_and_the_next_request_is_unharmed(stub):
    outcomes = await follow(
        stub,
        {"status": 503},
        {"status": 500},
        {"steps": [("tone", FRAME), ("drop", None)]},
        {"steps": [("silence", SECOND)]},
        {"steps": []},
        {"headers": {"Content-Type": "audio/mpeg"}},
        {"headers": {"Not a header": "x"}},
        {"until_close": True},
        {"headers": {"X-Sample-Rate": 48_000}},
    )
    failures = ["503", "500", "broken", "silent", "silent", "not_pcm", "broken", None, None]
    assert [outcome.failure for outcome in outcomes] == failures
    assert [outcome.audio_seconds for outcome in outcomes[-2:]] == pytest.approx([0.8, 0.4])


@pytest.mark.parametrize("traits", SOCKETS)
async def test_on_a_socket_only_an_overload_before_any_audio_is_a_refusal(stub, traits):
    refused, dropped, invalid, served = await follow(
        stub,
        {"error": "overloaded", "steps": []},
        {"error": "overloaded"},
        {"error": "invalid_value", "steps": []},
        {},
        traits=traits,
    )
    assert (refused.failure, invalid.failure, served.failure) == ("503", "invalid_value", None)
    assert dropped.failure not in (None, "503")
    assert invalid.detail == "planted"


async def test_a_refused_handshake_gives_its_status(stub):
    (outcome,) = await follow(stub, {}, traits="@socket", api_key="wrong")
    assert (outcome.failure, outcome.detail) == ("401", "No.")


async def test_a_cartesia_context_without_word_times_fails(stub):
    (outcome,) = await follow(stub, {"no_times": True}, traits="@cartesia")
    assert outcome.failure == "no_word_times"


async def test_a_socket_gets_one_message_for_each_word_and_its_settings_once(stub):
    await follow(stub, {}, {}, traits="@socket")
    turn = ["The ", "pilot ", "found ", "the ", "keys.", "input.done"]
    assert [each.get("text", each["type"]) for each in stub.messages] == [
        "session.config",
        *turn,
        *turn,
    ]


async def test_a_socket_can_get_whole_sentences(stub):
    await follow(stub, {}, traits="@cartesia@sentences=2@by_sentence")
    assert [each["transcript"] for each in stub.messages] == [
        SENTENCE.text + " ",
        SENTENCE.text,
        "",
    ]
    assert all(each["max_buffer_delay_ms"] == 0 for each in stub.messages)


async def test_the_wait_for_a_slowly_written_first_sentence_is_not_the_servers(stub):
    began = time.monotonic()
    (outcome,) = await follow(stub, {}, traits="@socket@words_per_second=25")
    assert outcome.due - began > 0.19
    assert outcome.first_audio > 0


async def test_a_format_that_the_protocol_lacks_is_explained(stub):
    with pytest.raises(MotetError, match="@realtime has no mp3"):
        await follow(stub, {}, traits="@realtime@mp3")


def test_a_later_realtime_response_cannot_fill_a_gap_in_the_one_that_is_heard():
    request, listener = prepare("localhost", "@realtime@sentences=2", Workload())
    connection = RealtimeConnection(Target.parse("localhost"), listener)
    connection.connection_made(Mock())
    connection._begin_turn(request)

    def delta(id, size):
        return {"type": "response.output_audio.delta", "response_id": id, "delta": b64(TONE[:size])}

    for now, message in [
        *((10, {"type": "response.created", "response": {"id": id}}) for id in "ab"),
        (10, delta("a", SECOND)),
        (10, delta("b", 5 * SECOND)),
        (12, delta("a", SECOND)),
        (12, {"type": "response.done", "response": {"id": "a", "status": "completed"}}),
    ]:
        connection._read_at = now
        connection._on_message(message)
    assert (listener.outcome.longest_gap, listener.outcome.audio_seconds) == (1, 7)


@pytest.mark.parametrize("size", [0, 3, 4800])
@pytest.mark.parametrize("slash", ["/", "\\/"])
def test_an_event_with_audio_is_parsed_as_plain_json_would_be(size, slash):
    event = {"type": "chunk", "data": b64(TONE[:size]), "done": False}
    assert parse_event(json.dumps(event).replace("/", slash).encode()) == event


async def test_a_stuck_stream_times_out(stub):
    (stuck,) = await follow(stub, {"steps": [("tone", FRAME), ("wait", 60)]}, timeout=0.1)
    assert stuck.failure == "timeout"


async def test_a_stream_that_is_cut_while_its_player_waits_has_an_underrun(stub):
    workload = Workload({"plan": {"steps": [("tone", FRAME), ("wait", 60)]}})
    request, listener = prepare(stub.url, "", workload)
    with contextlib.closing(Client(Target.parse(stub.url), 120)) as client:
        speaking = asyncio.create_task(client.speak(request, listener))
        while not listener.outcome.audio_seconds:  # noqa: ASYNC110
            await asyncio.sleep(0.01)
        await asyncio.sleep(0.1)
        speaking.cancel()
        await asyncio.wait([speaking])
    await asyncio.sleep(0.01)  # The connection is closed in a later callback.
    outcome = listener.outcome
    assert (outcome.cut, outcome.failure, outcome.longest_gap > 0) == (True, None, True)


@pytest.mark.parametrize(
    "traits",
    [
        *("", "@mp3", "@mp3@sse", "@opus", "@aac", "@flac", "@wav@file", "@mulaw"),
        *("@sample_rate=16000", "@speed=1.1", "@socket", "@socket@mp3", "@realtime"),
        *("@realtime@alaw", "@cartesia", "@cartesia@mulaw"),
    ],
)
async def test_motet_is_heard_for_as_long_as_its_pcm_lasts(tiny_server, traits):
    """The tiny model stops when it likes, so the text has one word, which no transport divides."""
    fields = {"seed": 1, "raw": True, "max_new_tokens": 12}
    seconds = len(tiny_server.speak("Hello.", **fields).content) / SECOND - 0.01
    seconds /= 1.1 if "speed" in traits else 1
    workload = Workload(fields, discard=0.01)
    with contextlib.closing(Client(Target.parse(tiny_server.url), 120)) as client:
        for _ in range(2):  # The second turn uses the same connection.
            request = prepare(tiny_server.url, traits, workload, TimedText("Hello.", 1))
            outcome = await client.speak(*request)
            assert (outcome.failure, outcome.detail) == (None, "")
            padding = outcome.audio_seconds - seconds  # A codec fills up its last frame.
            assert -0.001 < padding < (0.045 if "mp3" in traits or "aac" in traits else 0.001)


def test_motets_metrics_give_the_frames_that_it_generated(tiny_server):
    def frames():
        tiny_server.wait_idle()
        return ServerReading.take(None, Target.parse(tiny_server.url)).frames

    steps = tiny_server.metric("steps_total")
    tiny_server.speak(raw=True, max_new_tokens=1)  # Its report brings every earlier count with it.
    eventually(lambda: tiny_server.metric("steps_total") > steps, "the engine has reported")
    before = frames()
    made = len(tiny_server.speak(raw=True, max_new_tokens=5).content) // FRAME
    eventually(lambda: frames() >= before + made, "the frames are counted")
    assert 0 < made <= frames() - before <= made + 1  # The first request's frame may come late.
