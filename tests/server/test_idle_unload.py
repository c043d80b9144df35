"""`--idle-unload`: the engine exits while nobody needs it, and clients never notice but by time."""

import os
import shutil
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.wire import ENDLESS, Caller, engine_pid, error_of, worker_pids
from tests.servers import PATIENCE, eventually, start_server

SHORT = {"raw": True, "seed": 1, "max_new_tokens": 5}


def wait_unloaded(server):
    eventually(lambda: not server.metric("engine_loaded"), "the model is unloaded")
    assert engine_pid(server) is None


@pytest.mark.slow
def test_the_server_stays_ready_and_the_next_requests_speak(endless):
    with start_server(endless, "--idle-unload", 1, "--workers", 2) as server:
        before = server.speak(**SHORT).content
        wait_unloaded(server)
        steps = server.metric("steps_total")
        for path in ("/ready", "/live", "/v1/models", "/v1/audio/voices"):
            assert server.http.get(path).status_code == 200
        assert error_of(server.speak(voice="nobody"))[1] == "voice_not_found"

        for pid in worker_pids(server):  # their replacements must serve without the engine
            os.kill(pid, signal.SIGKILL)
        server.wait_for_log("(?s)Starting another.*Starting another")
        eventually(lambda: server.metric("workers") == 2, "both are replaced")
        assert engine_pid(server) is None

        with ThreadPoolExecutor() as threads:
            spoken = list(threads.map(lambda _: server.speak(stream=False, **SHORT), range(4)))
        assert [len(response.content) for response in spoken] == [len(before)] * 4
        eventually(lambda: server.metric("steps_total") >= steps + 5, "the count goes on")

        wait_unloaded(server)
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0
        assert "Traceback" not in server.log()


@pytest.mark.slow
def test_open_work_keeps_the_model_and_a_failed_reload_fails_only_those_who_wait(endless, tmp_path):
    folder = shutil.copytree(endless, tmp_path / "model")
    with start_server(folder, "--idle-unload", 1) as server:
        with Caller(server, ENDLESS) as caller:  # it reads nothing, so the engine soon pauses it
            assert caller.response.status == 200
            pid = engine_pid(server)
            time.sleep(2.5)
            assert engine_pid(server) == pid
        wait_unloaded(server)

        (folder / "model.safetensors").rename(tmp_path / "weights")
        assert error_of(server.speak(**SHORT)) == (503, "not_ready", None)
        server.wait_for_log("could not be loaded again.*safetensors")
        assert server.http.get("/live").status_code == 200

        (tmp_path / "weights").rename(folder / "model.safetensors")
        assert len(server.speak(**SHORT).content) == 5 * 3840
        assert "Traceback" not in server.log()
