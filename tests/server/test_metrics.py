import asyncio
import re
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from motet.server import request_metrics as request_metrics
from tests.server.wire import KEY
from tests.servers import eventually

DOCS = Path(__file__).parents[2] / "docs/operations.md"


def test_a_request_moves_its_metrics(small_server):
    expected = {
        "input_characters_total": 12,
        "audio_seconds_total": pytest.approx(0.4),
        "first_audio_seconds_count": 1,
        "queue_seconds_count": 1,
        "real_time_factor_count": 1,
        "requests_total": 1,
    }
    steps = ["steps_total", "step_seconds_count", "batch_size_count"]
    before = {name: small_server.metric(name) for name in [*expected, *steps]}
    lengths = small_server.metric("requests_total", transport="http", outcome="length")
    small_server.speak("Hello there.", raw=True, max_new_tokens=5)
    assert {name: small_server.metric(name) - before[name] for name in expected} == expected
    assert small_server.metric("requests_total", transport="http", outcome="length") == lengths + 1
    eventually(lambda: all(small_server.metric(n) >= before[n] + 5 for n in steps), "it reports")
    assert small_server.metric("streams_max") == 2
    assert small_server.metric("info", model="endless") == small_server.metric("ready") == 1


@pytest.mark.slow
def test_a_guard_stop_is_counted_and_reported(small_server):
    stops = small_server.metric("guard_stops_total")
    response = small_server.speak("a", seed=1, stream=False)
    assert response.headers["x-finish-reason"] == "guard"
    assert small_server.metric("guard_stops_total") == stops + 2  # the retry is stopped too


def test_the_docs_list_every_metric_and_no_other(small_server):
    families = text_string_to_metric_families(small_server.http.get("/metrics").text)
    served = {f.name + "_total" * (f.type == "counter") for f in families}
    assert all(name.startswith("motet_") for name in served)
    documented = set(re.findall(r"^\| `(motet_[a-z_]+)[`{]", DOCS.read_text(), re.MULTILINE))
    assert documented == {name for name in served if not name.startswith("motet_process_")}


def test_a_request_writes_one_line_without_its_text_or_the_key(small_server):
    body = {"input": "Secret words.", "instructions": "Secret style.", "response_format": "pcm"}
    for id, fields in [("good", {"raw": True, "max_new_tokens": 5}), ("bad", {"voice": "Secret"})]:
        headers = {"x-request-id": f"log-{id}"}
        small_server.http.post("/v1/audio/speech", json=body | fields, headers=headers)
    small_server.wait_for_log("log-bad")
    good, bad = re.findall(r"id=log-\w+ (.*)", small_server.log())
    assert re.fullmatch(
        r"transport=http voice=ryan characters=13 first_audio_ms=\d+\.\d audio_seconds=0.40"
        r" outcome=length( underrun=true)?",
        good,
    )
    assert bad.endswith("first_audio_ms=- audio_seconds=0.00 outcome=invalid code=voice_not_found")
    for text in (small_server.log(), small_server.http.get("/metrics").text):
        assert "secret" not in text.lower()
        assert KEY not in text


@pytest.mark.parametrize(("stream", "underruns"), [(True, 1), (False, 0)])
async def test_a_listener_who_runs_dry_is_counted_once(puppet, stream, underruns):
    body = {"input": "Hello.", "response_format": "pcm", "stream": stream}
    reply = asyncio.create_task(puppet.http.post("/v1/audio/speech", json=body))
    id = await puppet.submitted()
    for _ in range(4):
        puppet.sound(id, 0.01)
        await asyncio.sleep(0.05)
    puppet.finish(id)
    await reply
    assert puppet.metric("underruns_total") == underruns
