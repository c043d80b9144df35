import base64
import contextlib
import itertools
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from websockets.sync.client import connect

from tests.deploy.proxy import HOSTS, cluster_of
from tests.servers import FIXTURES, PATIENCE, eventually

pytestmark = pytest.mark.deploy

ENDLESS = (
    "The quick brown fox jumps over the lazy dog, and then it runs back home. " * 270
)  # 20 minutes
CLIP = FIXTURES / "qwen3-tts/clips/a.wav"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with cluster_of(tmp_path_factory.mktemp("voices"), "demo", "--max-streams", 4) as cluster:
        cluster.start(*HOSTS)
        yield cluster


@contextlib.contextmanager
def listening(client, text, **fields):
    """Yields the rest of a stream whose first audio has come."""
    body = {"input": text, "response_format": "pcm", **fields}
    with client.stream("POST", "/v1/audio/speech", json=body) as response:
        assert response.status_code == 200
        chunks = response.iter_bytes()
        assert next(chunks)
        yield chunks


def open_requests(cluster):
    return [cluster.replicas[host].metric("requests_open") for host in HOSTS]


def settle(cluster):
    for replica in cluster.replicas.values():
        replica.wait_idle()


def test_audio_arrives_while_it_is_made_and_a_caller_who_leaves_frees_the_replica(cluster):
    with listening(cluster.http, ENDLESS):
        assert sum(open_requests(cluster)) == 1
    settle(cluster)
    assert sum(r.metric("requests_total", outcome="cancelled") for r in cluster.replicas.values())


def test_work_goes_to_the_replica_with_the_fewest_connections(cluster):
    settle(cluster)
    with listening(cluster.http, ENDLESS):
        busy = cluster.replicas[HOSTS[open_requests(cluster).index(1)]]
        before = busy.metric("requests_total")
        assert [cluster.speak().status_code for _ in range(4)] == [200] * 4
        assert busy.metric("requests_total") == before


def heard_until(socket, last):
    messages = []
    while not messages or isinstance(messages[-1], bytes) or messages[-1]["type"] != last:
        message = socket.recv(PATIENCE)
        messages.append(message if isinstance(message, bytes) else json.loads(message))
    return messages


def test_both_sockets_work_and_from_a_page_of_the_proxy_s_own_origin(cluster):
    options = {"origin": cluster.url, "proxy": None}
    with connect(f"{cluster.ws_url}/v1/audio/speech/stream", **options) as socket:
        socket.send(json.dumps({"type": "session.config"}))
        socket.send(json.dumps({"type": "input.text", "text": "Hello there."}))
        socket.send(json.dumps({"type": "input.done"}))
        messages = heard_until(socket, "session.done")
        assert sum(len(message) for message in messages if isinstance(message, bytes)) > 24_000

    with connect(f"{cluster.ws_url}/v1/realtime", **options) as socket:
        item = {
            "type": "message",
            "role": "user",
            "content": [{"type": "input_text", "text": "Hi."}],
        }
        socket.send(json.dumps({"type": "response.create", "response": {"input": [item]}}))
        messages = heard_until(socket, "response.done")
        assert "response.output_audio.delta" in {message["type"] for message in messages}
        assert messages[-1]["response"]["status"] == "completed"


def test_a_rolling_restart_loses_no_request(cluster):
    stop, answered = threading.Event(), []

    def call_until_stopped():
        while not stop.wait(0.05):
            answered.append(cluster.speak(max_new_tokens=3, raw=True))

    with ThreadPoolExecutor() as pool:
        callers = [pool.submit(call_until_stopped) for _ in range(2)]
        try:
            for host in HOSTS:
                old, enough = cluster.replicas[host], len(answered) + 4
                eventually(lambda enough=enough: len(answered) > enough, "requests flow")
                old.process.terminate()
                assert old.process.wait(PATIENCE) == 0
                cluster.forget(host)
                cluster.start(host)
        finally:
            stop.set()
    for caller in callers:
        caller.result()
    assert {(each.status_code, len(each.content)) for each in answered} == {(200, 3 * 3840)}


def test_an_open_utterance_outlives_the_drain_of_its_replica(cluster):
    with connect(f"{cluster.ws_url}/v1/audio/speech/stream", proxy=None) as socket:
        socket.send(json.dumps({"type": "session.config"}))
        socket.send(json.dumps({"type": "input.text", "text": "Hi. Bye"}))
        heard_until(socket, "audio.done")
        (host,) = (host for host in HOSTS if cluster.replicas[host].metric("sockets_open"))
        draining = cluster.replicas[host]
        draining.process.terminate()
        eventually(lambda: not draining.metric("ready"), "it drains")

        socket.send(json.dumps({"type": "input.done"}))
        assert heard_until(socket, "session.done")[-1]["total_sentences"] == 2
    assert draining.process.wait(PATIENCE) == 0
    cluster.start(host)


def test_killing_a_replica_breaks_its_own_streams_visibly_and_no_others(cluster):
    settle(cluster)
    with listening(cluster.http, ENDLESS) as doomed:
        host, other = HOSTS if open_requests(cluster) == [1, 0] else HOSTS[::-1]
        made = -cluster.replicas[other].metric("audio_seconds_total")
        with listening(cluster.http, ENDLESS) as spared:
            assert open_requests(cluster) == [1, 1]
            cluster.replicas[host].process.kill()
            with pytest.raises((httpx.RemoteProtocolError, httpx.ReadError)):
                b"".join(doomed)
            made += cluster.replicas[other].metric("audio_seconds_total")

            assert [cluster.speak().status_code for _ in range(3)] == [200] * 3
            heard = itertools.accumulate(len(chunk) / 48_000 for chunk in spared)
            assert any(seconds > made + 1 for seconds in heard)
    cluster.start(host)


def test_a_full_replica_s_503_is_retried_on_the_other(tmp_path):
    with cluster_of(tmp_path, "demo", "--max-streams", 1, "--max-queue", 0) as cluster:
        cluster.start(*HOSTS)
        full, free = (cluster.replicas[host] for host in HOSTS)
        with listening(full.http, ENDLESS):  # Past the proxy, which so thinks it idle.
            for padding in (0, 0, 900_000, 900_000):
                assert cluster.speak(padding=" " * padding).status_code == 200
                free.wait_idle()
            assert full.metric("requests_total", outcome="overloaded") >= 2

            with listening(free.http, ENDLESS):
                refusal = cluster.speak()
    assert (refusal.status_code, refusal.headers["retry-after"]) == (503, "1")
    assert refusal.json()["error"]["code"] == "overloaded"


def test_a_voice_stored_on_one_replica_speaks_on_the_other(tmp_path):
    with cluster_of(tmp_path, FIXTURES / "qwen3-tts/base-0b6") as cluster:
        cluster.start(*HOSTS)
        clip = {"audio_sample": CLIP.read_bytes()}
        assert cluster.http.post("/v1/audio/voices", data={"name": "anna"}, files=clip).is_success

        fields = {"temperature": 0, "raw": True, "max_new_tokens": 8}
        inline = "data:audio/wav;base64," + base64.b64encode(CLIP.read_bytes()).decode()
        expected = cluster.speak(ref_audio=inline, **fields)
        assert expected.is_success
        for _ in HOSTS:
            assert cluster.speak(voice="anna", **fields).content == expected.content
        for replica in cluster.replicas.values():
            assert replica.speak("Hi.", voice="anna", **fields).content == expected.content


def test_with_no_replica_the_proxy_answers_in_the_api_s_own_words(tmp_path):
    with cluster_of(tmp_path, "demo") as cluster:

        def refusal():
            with contextlib.suppress(httpx.ConnectError):
                return cluster.speak()

        response = eventually(refusal, "the proxy listens")
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert response.json()["error"]["code"] == "not_ready"
