"""After many mixed requests on every transport, the server is as it was.

`python -m tests.server.test_soak 10000` is the long form, and prints what it measured.
"""

import contextlib
import json
import platform
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from socket import SHUT_WR

import pytest
from prometheus_client import ProcessCollector
from websockets.sync.client import connect

from motet.audio.formats import FORMATS
from tests.server.wire import Caller, engine_pid
from tests.servers import PATIENCE, TINY, eventually, start_server

CALLERS = 18
FLAGS = ("--max-streams", 12, "--max-queue", 10, "--kv-cache-tokens", 768)
"""So tight that some callers wait, some are refused and some are preempted."""
HELD = ("streams_running", "queue_depth", "kv_tokens_used", "requests_open", "sockets_open")
MIB = 1 << 20


def options(rng):
    return {
        "voice": rng.choice(["ryan", "vivian", "alloy"]),
        "response_format": rng.choice(FORMATS),
        "speed": rng.choice([1, 1, 1.5]),
        "max_new_tokens": rng.randint(2, 6),
    }


def text(rng):
    return f"Taxi {rng.randrange(10**6)} is here. It waits for you. "


def http_finished(server, rng):
    delivery = rng.choice([{}, {"stream": False}, {"stream_format": "sse"}])
    with Caller(server, {"input": text(rng), **options(rng), **delivery}) as caller:
        assert caller.response.status in (200, 503), caller.response.read()
        assert caller.response.read()


def http_slow(server, rng):
    with Caller(server, {"input": text(rng), **options(rng), "max_new_tokens": 12}) as caller:
        while caller.response.read(16384):
            time.sleep(0.05)
        assert caller.response.status in (200, 503)


def http_abandoned(server, rng):
    stream = rng.random() < 0.7
    body = {"input": text(rng) * 30, **options(rng), "max_new_tokens": None, "stream": stream}
    with Caller(server, body) as caller:
        if stream and rng.random() < 0.5:
            assert caller.response.read(1)
        else:
            time.sleep(rng.random() / 20)


def http_malformed(server, rng):
    body = rng.choice(
        [[], {}, {"input": 3}, {"input": "Hi.", "voice": "bob"}, {"input": "a" * 30_000}]
    )
    with Caller(server, body) as caller:
        assert caller.response.status in (400, 503)


@contextlib.contextmanager
def talking(server, path, rng):
    """Yields `say(type, **fields)` and `until(*types)`. Half of the sockets just vanish."""
    with connect(server.ws_url + path, proxy=None, max_queue=None) as socket:

        def say(type, **fields):
            socket.send(json.dumps({"type": type, **fields}))

        def until(*types):
            while True:
                message = socket.recv(PATIENCE)
                if isinstance(message, str) and json.loads(message)["type"] in types:
                    return

        if rng.random() < 0.2:
            socket.send(rng.choice(["{", b"\0", '{"type": "nonsense"}']))
            if path == "/v1/audio/speech/stream":  # which a bad first message closes
                until("error")
                yield None
                return
        yield say, until
        if rng.random() < 0.5:
            socket.socket.shutdown(SHUT_WR)


def text_socket(server, rng):
    with talking(server, "/v1/audio/speech/stream", rng) as talk:
        if talk is None:
            return
        say, until = talk
        mode = rng.choice(["sentence", "token", "none"])
        say("session.config", split_granularity=mode, **options(rng))
        say("input.text", text=text(rng))
        ending = rng.choice(["finished", "cancelled", "abandoned"])
        if ending == "finished":
            say("input.done")
            until("session.done")
            return
        say("input.commit")
        if rng.random() < 0.5:
            until("audio.start", "input.committed")
        if ending == "cancelled":
            say("input.cancel")
            until("audio.cancelled")


def realtime_socket(server, rng):
    with talking(server, "/v1/realtime", rng) as (say, until):
        ending = rng.choice(["finished", "cancelled", "abandoned"])
        content = [{"type": "input_text", "text": text(rng)}]
        response = {"input": [{"type": "message", "role": "user", "content": content}]}
        say("response.create", response=response | {"max_output_tokens": rng.randint(2, 6)})
        until("response.created")
        if ending == "cancelled":
            say("response.cancel")
        if ending != "abandoned":
            until("response.done")


KINDS = [http_finished, http_slow, http_abandoned, http_malformed, text_socket, realtime_socket]
WEIGHTS = [3, 1, 2, 1, 3, 3]


def soak(server, seeds):
    def call(seed):
        rng = random.Random(seed)
        rng.choices(KINDS, WEIGHTS)[0](server, rng)

    with ThreadPoolExecutor(CALLERS) as threads:
        list(threads.map(call, seeds))


def held(server):
    """What the two processes hold, and their memory."""
    counts = {name: server.metric(name) for name in (*HELD, "tasks", "process_open_fds")}
    families = ProcessCollector(pid=lambda: engine_pid(server), registry=None).collect()
    engine = {family.name: family.samples[0].value for family in families}
    memory = "process_resident_memory_bytes"
    counts["engine_open_fds"] = engine["process_open_fds"]
    return counts, (server.metric(memory) / MIB, engine[memory] / MIB)


def check(requests, rounds, growth):
    """The first round fills pools and caches. `growth` is the MiB that later ones may add."""
    with start_server(TINY, *FLAGS) as server:
        baseline, _ = held(server)
        assert not any(baseline[name] for name in HELD)
        memory = []
        for start in range(0, requests, requests // rounds):
            soak(server, range(start, start + requests // rounds))
            eventually(lambda: held(server)[0] == baseline, f"it is back at {baseline}")
            memory.append(held(server)[1])
            print(start + requests // rounds, "requests, MiB (front end, engine):", memory[-1])
        outcomes = Counter(
            line.partition("transport=")[2].split()[0]
            + " "
            + line.partition("outcome=")[2].split()[0]
            for line in server.log().splitlines()
            if "outcome=" in line
        )
        print(baseline, dict(sorted(outcomes.items())), sep="\n")
        print("preemptions:", server.metric("preemptions_total"))
        for transport in ("http", "ws", "realtime"):
            assert outcomes[f"{transport} length"] and outcomes[f"{transport} cancelled"]
        assert server.metric("requests_total", outcome="error") == 0
        assert [line for line in server.log().splitlines() if " INFO " not in line] == []
        assert all(last - first < growth for first, last in zip(memory[0], memory[-1], strict=True))
        with ThreadPoolExecutor(8) as threads:
            replies = threads.map(lambda _: server.speak(max_new_tokens=5, raw=True), range(8))
            assert all(reply.is_success for reply in replies)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_short_soak_leaves_nothing_behind():
    check(requests=600, rounds=2, growth=80)  # the allocator's pools are still filling


@pytest.mark.slow
@pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the limit is for x86 CPUs"
)
@pytest.mark.parametrize("kernels", ["auto", "torch"])
def test_the_engine_does_not_grow_with_each_new_shape_of_batch(kernels):
    """If oneDNN kept a convolution for each shape, this load would add about 130 MiB to torch's."""
    with start_server("demo", env={"MOTET_DEVICE": "cpu", "MOTET_KERNELS": kernels}) as server:

        def speak(seed):
            rng = random.Random(seed)
            fields = {"max_new_tokens": rng.randint(2, 40), "stream": rng.random() < 0.5}
            server.speak(text(rng), raw=True, seed=seed, **fields).raise_for_status()

        _, (_, before) = held(server)
        for callers in (4, 8, 12):
            with ThreadPoolExecutor(callers) as threads:
                list(threads.map(speak, range(100 * callers, 100 * callers + 40)))
        _, (_, after) = held(server)
        print(f"The engine grew by {after - before:.0f} MiB.")
        assert after - before < 80


if __name__ == "__main__":
    check(int(sys.argv[1]), rounds=10, growth=40)
