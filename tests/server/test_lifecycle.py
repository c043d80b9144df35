"""Loading, faults and shutdown. Most of these need a server of their own to break."""

import base64
import contextlib
import http.client
import json
import os
import signal
import sys
import time
from pathlib import Path

import httpx
import pytest

from tests.server.wire import (
    ENDLESS,
    Caller,
    engine_frozen,
    engine_pid,
    error_of,
    events_of,
    impatient,
    is_running,
    worker_pids,
)
from tests.servers import FIXTURES, PATIENCE, eventually, start_server
from tests.speech.scripted import tone, wav

SHORT = {"raw": True, "seed": 1, "max_new_tokens": 12}


def probe(server, path):
    response = server.http.get(path)
    return response.status_code, response.json()["status"]


def broken_body(caller):
    with pytest.raises(http.client.IncompleteRead) as caught:
        caller.response.read()
    return caught.value.partial


def test_a_request_that_turns_to_nan_fails_alone(small_server):
    alone = small_server.speak(**SHORT).content
    with Caller(small_server, ENDLESS) as listener:
        assert listener.response.status == 200
        failed = small_server.speak(voice="serena", stream=False, **SHORT)
        assert error_of(failed) == (500, "generation_failed", None)
        assert len(listener.response.read(20 * 3840)) == 20 * 3840
    small_server.wait_idle()
    assert small_server.speak(**SHORT).content == alone


def test_health_waits_for_warm_up_and_a_dead_engine_ends_everything_visibly(endless):
    with start_server(endless, ready=False) as server:
        eventually(lambda: probe(server, "/live") and engine_pid(server), "the engine exists")
        with engine_frozen(server):
            assert probe(server, "/health") == probe(server, "/ready") == (503, "loading")
            assert probe(server, "/live") == (200, "loading")
            assert error_of(server.speak()) == (503, "not_ready", None)
            assert server.metric("ready") == 0
        eventually(lambda: probe(server, "/health") == (200, "ready"), "it is ready")
        with (
            Caller(server, ENDLESS | {"speed": 0.25}) as plain,  # so that both are admitted
            Caller(server, ENDLESS | {"speed": 0.25, "stream_format": "sse"}) as events,
            Caller(server, ENDLESS | {"stream": False}) as file,
        ):
            assert (plain.response.status, events.response.status) == (200, 200)
            eventually(lambda: server.metric("streams_running") == 3, "all three run")
            os.kill(engine_pid(server), signal.SIGKILL)
            assert file.response.status == 500
            assert probe(server, "/live") == probe(server, "/health") == (503, "failed")
            assert json.load(file.response)["error"]["code"] == "generation_failed"
            assert broken_body(plain)
            last = events_of(broken_body(events))[-1]
            assert (last["type"], last["error"]["code"]) == (
                "speech.audio.error",
                "generation_failed",
            )
        assert server.process.wait(PATIENCE) == 1
        assert server.log().splitlines()[-1].startswith("motet: The engine's process ended")
        assert "Traceback" not in server.log()


@pytest.mark.slow
def test_a_stuck_engine_is_taken_for_dead(endless):
    with start_server(endless, command=impatient(host__STUCK_SECONDS=4)) as server:
        pid = engine_pid(server)
        with engine_frozen(server):
            assert error_of(server.speak()) == (500, "generation_failed", None)
            assert probe(server, "/live") == (503, "failed")
            assert server.process.wait(PATIENCE) == 1
            assert not is_running(pid)
        assert "made no progress" in server.log()


@pytest.mark.slow
def test_a_frozen_engine_is_noticed_though_no_client_waits(endless):
    with start_server(endless, command=impatient(host__STUCK_SECONDS=4)) as server:
        time.sleep(5)  # an idle engine is not a stuck one
        assert probe(server, "/live") == (200, "ready")
        with engine_frozen(server):
            assert server.process.wait(PATIENCE) == 1
        assert "made no progress" in server.log()


@pytest.mark.slow
@pytest.mark.parametrize("part", ["vocoder.Vocoder", "clip_runner.ClipRunner"])
def test_a_hung_codec_or_clip_encoder_fails_the_server(part):
    hang = [
        "from motet.engine.core import clip_runner, loop, vocoder",
        "loop.HUNG_SECONDS = loop.HUNG_CLIP_SECONDS = 2",
        f"{part}.done = lambda _: False",
    ]
    command = impatient(hang, host__STUCK_SECONDS=3)
    with start_server(FIXTURES / "qwen3-tts/base-0b6", command=command) as server:
        clip = base64.b64encode(wav(tone(2))).decode()
        assert error_of(server.speak(ref_audio=clip, **SHORT)) == (500, "generation_failed", None)
        assert server.process.wait(PATIENCE) == 1
        assert "made no progress" in server.log()


@pytest.mark.slow
@pytest.mark.parametrize("ready", [True, False])
def test_a_killed_front_end_leaves_no_engine(endless, ready):
    with start_server(endless, ready=ready) as server:
        pid = eventually(lambda: engine_pid(server), "the engine exists")
        server.process.kill()
        eventually(lambda: not is_running(pid), "the engine has gone")


@pytest.mark.slow
def test_sigterm_finishes_accepted_work_and_refuses_new(endless):
    command = impatient(limits__DRAIN_SECONDS=PATIENCE)
    with start_server(endless, "--max-streams", 1, command=command) as server:
        pid = engine_pid(server)
        with contextlib.ExitStack() as stack:
            with engine_frozen(server):
                callers = [stack.enter_context(Caller(server, ENDLESS | SHORT)) for _ in range(2)]
                eventually(lambda: server.metric("requests_open") == 2, "both are accepted")
                server.process.terminate()
                server.wait_for_log("Draining")
                assert probe(server, "/ready") == (503, "draining")
                assert probe(server, "/live") == (200, "draining")
                assert error_of(server.speak()) == (503, "shutting_down", None)
            assert [len(caller.response.read()) for caller in callers] == [12 * 3840] * 2
        assert server.process.wait(PATIENCE) == 0
        assert not is_running(pid)
        with pytest.raises(httpx.TransportError):
            server.http.get("/live")


@pytest.mark.slow
@pytest.mark.parametrize(("seconds", "signals"), [(1, 1), (10 * PATIENCE, 2)])
def test_work_that_outlasts_the_drain_is_broken_off(endless, seconds, signals):
    command = impatient(limits__DRAIN_SECONDS=seconds)
    with start_server(endless, command=command) as server, Caller(server, ENDLESS) as caller:
        assert caller.response.status == 200
        for _ in range(signals):
            server.process.send_signal(signal.SIGINT)
            server.wait_for_log("Draining")
        assert broken_body(caller)
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log()


@pytest.mark.slow
def test_sigterm_while_loading_stops_at_once(endless):
    with start_server(endless, ready=False) as server:
        pid = eventually(lambda: engine_pid(server), "the engine exists")
        with engine_frozen(server):
            server.process.terminate()
            assert server.process.wait(PATIENCE) == 0
            assert not is_running(pid)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_front_end_never_loads_torch(small_server):
    assert small_server.speak(**SHORT).is_success
    engine = engine_pid(small_server)
    for pid in (small_server.process.pid, *worker_pids(small_server), engine):
        assert ("libtorch" in Path(f"/proc/{pid}/maps").read_text()) == (pid == engine)
