"""Several workers behave as one server, and one of them can die alone."""

import contextlib
import http.client
import json
import os
import signal
import sys
from pathlib import Path

import pytest

from motet.engine.messages import Loading
from motet.server.processes.count import default_workers
from tests.server.wire import (
    ENDLESS,
    Caller,
    engine_frozen,
    engine_pid,
    impatient,
    is_running,
    worker_pids,
)
from tests.servers import PATIENCE, eventually, start_server

SHORT = {"raw": True, "seed": 1, "max_new_tokens": 5}
ADMIT_ALL = (  # however slow the test machine is
    "from motet.engine.core.listeners import Listeners",
    "Listeners.has_time_for = lambda *_: True",
)
H100 = Loading("NVIDIA H100 80GB HBM3", 132)


@pytest.fixture(scope="module")
def shared(endless):
    flags = ["--workers", 2, "--max-streams", 2, "--max-queue", 0]
    with start_server(endless, *flags, command=impatient(ADMIT_ALL)) as server:
        server.http.headers["connection"] = "close"  # so that only the tests' connections count
        assert server.metric("requests_total") == 0, "a worker has counted its warm-up"
        assert "id=" not in server.log()
        yield server


@pytest.fixture
def server(shared):
    yield shared
    shared.wait_idle()
    eventually(lambda: shared.metric("workers") == 2, "both workers serve")
    assert "Traceback" not in shared.log()


def answers(connection):
    try:
        connection.request("GET", "/live")
        return bool(connection.getresponse().read())
    except (OSError, http.client.HTTPException):
        return False


def connect(server, stack, count):
    """Open a burst of connections, and only then use them."""
    connections = [
        http.client.HTTPConnection(*server.address, timeout=PATIENCE) for _ in range(count)
    ]
    for connection in connections:
        stack.callback(connection.close)
        connection.connect()
    assert all(map(answers, connections))
    return connections


def one_caller_on_each_worker(server, stack, body):
    """Make two requests from a burst of connections, over two that different workers hold."""
    connections = connect(server, stack, 20)
    first = worker_pids(server)[0]
    ports = ports_served_by(first)
    mine = next(c for c in connections if c.sock.getsockname()[1] in ports)
    other = next(c for c in connections if c.sock.getsockname()[1] not in ports)
    for connection in (mine, other):
        connection.request("POST", "/v1/audio/speech", json.dumps(body))
    return first, mine, other, connections


def ports_served_by(pid):
    """The clients' ports of a process's TCP connections."""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    held = set()
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            held.add(str(link.readlink()))
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return {int(row[2].split(":")[1], 16) for row in rows if f"socket:[{row[9]}]" in held}


@pytest.mark.parametrize(
    ("cores", "device", "workers"),
    [
        (16, H100, 12),
        (200, H100, 12),
        (4, H100, 3),
        (3, H100, 2),
        (1, H100, 1),
        (16, Loading("NVIDIA GeForce RTX 3060", 28), 2),
        (32, Loading("NVIDIA GeForce RTX 4090 Laptop GPU", 76), 1),
        (64, Loading(), 1),
    ],
)
def test_the_default_follows_the_cores_and_the_device(cores, device, workers):
    assert default_workers(cores, device) == workers


def test_a_burst_of_connections_is_spread_evenly(server):
    with contextlib.ExitStack() as stack:
        ports = {c.sock.getsockname()[1] for c in connect(server, stack, 200)}
        shares = [len(ports & ports_served_by(pid)) for pid in worker_pids(server)]
    assert sum(shares) == 200
    assert min(shares) >= 95


def test_every_worker_speaks_alike_and_reports_the_whole_server(server):
    names = ["requests_total", "first_audio_seconds_count", "input_characters_total"]
    before = [server.metric(name) for name in names]
    with contextlib.ExitStack() as stack:
        _, *callers, _ = one_caller_on_each_worker(server, stack, ENDLESS | SHORT)
        audio = [caller.getresponse().read() for caller in callers]
        assert len(audio[0]) == len(audio[1]) == 5 * 3840
        for caller in callers:
            caller.request("GET", "/metrics")
            text = caller.getresponse().read().decode()
            assert "\nmotet_streams_max 2.0\n" in text
            assert "\nmotet_ready 1.0\n" in text
            assert f"\nmotet_input_characters_total {before[2] + 20}\n" in text
    assert [server.metric(n) - old for n, old in zip(names, before, strict=True)] == [2, 2, 20]
    server.wait_idle()
    assert server.metric("steps_total") == server.metric("step_seconds_count") > 0


def test_every_worker_knows_when_the_server_is_full(server):
    with contextlib.ExitStack() as stack:
        _, *callers, connections = one_caller_on_each_worker(server, stack, ENDLESS)
        assert [caller.getresponse().status for caller in callers] == [200, 200]
        with engine_frozen(server):  # so that only a worker can refuse
            for connection in set(connections) - set(callers):
                connection.request("POST", "/v1/audio/speech", json.dumps(ENDLESS))
                assert connection.getresponse().status == 503
    server.wait_idle()
    assert server.speak(**SHORT).is_success


def test_a_dead_worker_breaks_only_its_own_streams_and_is_replaced(server):
    with contextlib.ExitStack() as stack:
        pid, *callers, _ = one_caller_on_each_worker(server, stack, ENDLESS)
        doomed, spared = (caller.getresponse() for caller in callers)
        counted = server.metric("first_audio_seconds_count")
        restarts = server.metric("worker_restarts_total")
        os.kill(pid, signal.SIGKILL)
        with pytest.raises((http.client.IncompleteRead, ConnectionError)):
            doomed.read()
        eventually(lambda: server.metric("streams_running") == 1, "the engine frees its stream")
        assert len(spared.read(1 << 18)) == 1 << 18
        assert server.metric("first_audio_seconds_count") == counted
        assert server.metric("worker_restarts_total") == restarts + 1
    eventually(lambda: server.metric("workers") == 2, "it is replaced")
    server.wait_idle()
    with contextlib.ExitStack() as stack:
        _, *callers, _ = one_caller_on_each_worker(server, stack, ENDLESS | SHORT)
        assert [caller.getresponse().status for caller in callers] == [200, 200]


@pytest.mark.slow
def test_a_stuck_worker_is_replaced_and_its_unread_connections_are_served(endless):
    with start_server(endless, command=impatient(handle__STUCK_SECONDS=5)) as server:
        (pid,) = worker_pids(server)
        os.kill(pid, signal.SIGSTOP)
        assert server.speak(**SHORT).is_success
        assert not is_running(pid)
        assert "has not answered" in server.log()


@pytest.mark.slow
def test_a_drain_waits_for_every_worker(endless):
    command = impatient(limits__DRAIN_SECONDS=PATIENCE)
    with (
        start_server(endless, "--workers", 2, command=command) as server,
        contextlib.ExitStack() as stack,
    ):
        children = [engine_pid(server), *worker_pids(server)]
        connections = connect(server, stack, 10)
        with engine_frozen(server):
            caller = stack.enter_context(Caller(server, ENDLESS | SHORT))
            eventually(lambda: server.metric("requests_open") == 1, "it is accepted")
            for pid in (server.process.pid, *children):  # as Ctrl-C and systemd do
                os.kill(pid, signal.SIGTERM)
            server.wait_for_log("Draining")
            assert server.metric("ready") == 0
            for connection in connections:  # the idle worker, too, is still there to refuse
                connection.request("GET", "/ready")
                assert json.load(connection.getresponse()) == {"status": "draining"}
        assert len(caller.response.read()) == 5 * 3840
        assert server.process.wait(PATIENCE) == 0
        assert not any(map(is_running, children))


@pytest.mark.slow
@pytest.mark.parametrize("victim", ["supervisor", "engine"])
def test_no_process_is_orphaned(endless, victim):
    with start_server(endless, "--workers", 2) as server, Caller(server, ENDLESS) as caller:
        assert caller.response.status == 200
        pids = [server.process.pid, engine_pid(server), *worker_pids(server)]
        os.kill(pids[victim == "engine"], signal.SIGKILL)
        eventually(lambda: not any(map(is_running, pids)), "all four have gone")
