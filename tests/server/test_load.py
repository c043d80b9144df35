"""Overload, callers who leave and readers who stall cost nobody else anything."""

import base64
import contextlib
import http.client
import socket

import pytest

from tests.server.wire import ENDLESS, Caller, engine_frozen, error_of, impatient
from tests.servers import FIXTURES, PATIENCE, eventually, start_server

SHORT = {"raw": True, "seed": 1, "max_new_tokens": 3}


def wait_for(server, **gauges):
    eventually(lambda: all(server.metric(k) == v for k, v in gauges.items()), gauges)


@contextlib.contextmanager
def both_slots_taken(server):
    """By a listener and a whole file. A slow machine would not admit a second listener."""
    with Caller(server, ENDLESS) as listener:
        assert listener.response.status == 200
        with Caller(server, ENDLESS | {"stream": False}) as file:
            wait_for(server, streams_running=2)
            yield listener, file


def test_past_capacity_newcomers_get_503_and_listeners_go_on(small_server):
    refused = small_server.metric("requests_total", outcome="overloaded")
    with (
        both_slots_taken(small_server) as (first, second),
        Caller(small_server, ENDLESS | SHORT | {"stream": False}) as waiting,
    ):
        wait_for(small_server, streams_running=2, queue_depth=1)
        with Caller(small_server, ENDLESS):  # the waiting file has not taken this listener's place
            wait_for(small_server, streams_running=2, queue_depth=2)
            for stream in (True, False) * 10:
                response = small_server.speak(stream=stream)
                assert error_of(response) == (503, "overloaded", None)
                assert response.headers["retry-after"] == "1"
        wait_for(small_server, queue_depth=1)
        assert small_server.http.get("/ready").status_code == 200
        assert len(first.response.read(10 * 3840)) == 10 * 3840
        second.close()
        assert len(waiting.response.read()) == 3 * 3840
    assert small_server.speak(**SHORT).status_code == 200
    assert small_server.metric("requests_total", outcome="overloaded") == refused + 20


@pytest.mark.parametrize(
    "delivery",
    [
        {},
        {"stream": False},
        {"stream": False, "large": "x" * 70_000},
        {"stream_format": "sse"},
        {"response_format": "mp3"},
    ],
)
def test_leaving_cancels_a_running_request(small_server, delivery):
    cancelled = small_server.metric("requests_total", outcome="cancelled")
    with Caller(small_server, ENDLESS | delivery):
        wait_for(small_server, streams_running=1)
    small_server.wait_idle()
    assert small_server.metric("requests_total", outcome="cancelled") == cancelled + 1


def test_leaving_cancels_a_queued_request(small_server):
    with both_slots_taken(small_server):
        with Caller(small_server, ENDLESS):
            wait_for(small_server, streams_running=2, queue_depth=1)
        wait_for(small_server, streams_running=2, queue_depth=0, requests_open=2)


def test_a_caller_that_expects_100_continue_gets_it(tiny_server):
    with socket.create_connection(tiny_server.address, PATIENCE) as caller:
        head = "POST /v1/audio/speech HTTP/1.1\r\ncontent-length: 2\r\nexpect: 100-continue"
        caller.sendall(f"{head}\r\n\r\n".encode())
        assert caller.recv(99) == b"HTTP/1.1 100 Continue\r\n\r\n"
        caller.sendall(b"{}")
        response = http.client.HTTPResponse(caller)
        response.begin()
        assert b"missing_parameter" in response.read()


def test_leaving_in_the_middle_of_the_body_ends_the_request(tiny_server):
    with socket.create_connection(tiny_server.address) as caller:
        caller.sendall(b"POST /v1/audio/speech HTTP/1.1\r\ncontent-length: 99\r\n\r\n{")
        wait_for(tiny_server, requests_open=1)
    wait_for(tiny_server, requests_open=0)


@pytest.mark.slow
def test_leaving_cancels_a_request_whose_clip_is_being_encoded(servers):
    server = servers(FIXTURES / "qwen3-tts/base-0b6")
    clip = (FIXTURES / "qwen3-tts/clips/b.wav").read_bytes()[:-2] + b"\1\0"  # not in the cache
    body = ENDLESS | {"ref_audio": "data:audio/wav;base64," + base64.b64encode(clip).decode()}
    server.wait_idle()
    steps = server.metric("steps_total")
    with engine_frozen(server):
        with Caller(server, body):
            wait_for(server, requests_open=1)
        wait_for(server, requests_open=0)
    server.wait_idle()
    assert server.metric("steps_total") == steps
    assert server.speak(**body | SHORT).status_code == 200


@pytest.mark.slow
def test_a_slow_reader_pauses_only_its_own_stream_and_loses_nothing(endless):
    def resting():
        steps.append(server.metric("steps_total"))
        return len(steps) > 80 and steps[-1] == steps[-80]

    command = impatient(client__BACKLOG_SECONDS=1, limits__STALL_SECONDS=10 * PATIENCE)
    frames, steps = 200, []  # well over that backlog and the sockets' buffers
    with (
        start_server(endless, command=command) as server,
        Caller(server, ENDLESS | {"max_new_tokens": frames}) as slow,
    ):
        assert slow.response.status == 200
        eventually(resting, "the engine rests")
        assert steps[-1] < frames
        assert len(server.speak(**SHORT, stream=False).content) == 3 * 3840
        assert len(slow.response.read()) == frames * 3840


@pytest.mark.slow
def test_a_stalled_reader_or_sender_is_dropped(endless):
    with start_server(endless, command=impatient(limits__STALL_SECONDS=1.5)) as server:
        server.speak(**SHORT)
        files = server.metric("process_open_fds")
        with contextlib.ExitStack() as stack:
            stream = stack.enter_context(Caller(server, ENDLESS))
            body = ENDLESS | {"stream": False, "max_new_tokens": 30, "sample_rate": 48000}
            file = stack.enter_context(Caller(server, body | {"speed": 0.25}))
            sender = stack.enter_context(socket.create_connection(server.address))
            sender.sendall(b"POST /v1/audio/speech HTTP/1.1\r\ncontent-length: 99\r\n\r\n{")
            eventually(lambda: server.metric("requests_total", outcome="cancelled") == 3, "all end")
            server.wait_idle()
            wait_for(server, process_open_fds=files)
            assert sender.recv(1) == b""
            for caller in (stream, file):
                with pytest.raises((http.client.IncompleteRead, ConnectionResetError)):
                    caller.response.read()


@pytest.mark.slow
def test_a_prompt_that_can_never_fit_the_cache_is_a_400(endless):
    with start_server(endless, "--kv-cache-tokens", 64) as server:
        assert error_of(server.speak("word " * 200, raw=True))[:2] == (400, "input_too_long")
        headers = server.speak(raw=True, stream=False).headers
        assert headers["x-finish-reason"] == "length"
        assert int(headers["x-completion-tokens"]) < server.metric("kv_tokens_max")
