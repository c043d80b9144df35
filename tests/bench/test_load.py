"""The load generator against a stub with planted faults. Times are only bounded from below."""

import contextlib
import json
import socket
import time
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from motet.bench.client import Client, Target
from motet.bench.levels import parse_levels
from motet.bench.load import Load, LoadGenerator
from motet.bench.workload import Workload
from motet.cli import app
from motet.errors import MotetError
from tests.bench.stub import FRAME, Stub
from tests.bench.test_listener import wav_header

SECOND = 48_000  # bytes


@pytest.fixture
def stub():
    with contextlib.closing(Stub()) as stub:
        yield stub


async def post(stub, *plans, timeout=30):  # noqa: ASYNC109
    with contextlib.closing(Client(Target.parse(stub.url), timeout)) as client:
        load = Load(Target.parse(stub.url), Workload())
        listeners = (load.listener(time.monotonic(), (0, 0)) for _ in plans)
        return [
            await client.post(json.dumps({"plan": plan}).encode(), next(listeners))
            for plan in plans
        ]


async def test_a_planted_gap_is_found_and_a_pause_with_audio_in_hand_is_not(stub):
    gap, covered = await post(
        stub,
        {"steps": [("tone", FRAME // 2), ("wait", 0.6), ("tone", FRAME)]},
        {"steps": [("tone", 15 * SECOND), ("wait", 0.1), ("tone", FRAME)]},
    )
    assert gap.longest_gap > 0
    assert (covered.longest_gap, covered.audio_seconds) == (0, pytest.approx(15.08))
    assert stub.connections == 1


async def test_neither_a_header_nor_silence_counts_as_first_audio(stub):
    steps = [("hex", wav_header(8000).hex()), ("wait", 0.1), ("silence", 16_000), ("tone", 16_000)]
    (heard,) = await post(stub, {"headers": {"Content-Type": "audio/wav"}, "steps": steps})
    assert heard.first_byte > 0.09
    assert heard.first_audio - heard.first_byte > 0.98
    assert heard.audio_seconds == pytest.approx(2)


async def test_each_kind_of_failure_is_named_and_the_next_request_is_unharmed(stub):
    outcomes = await post(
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


async def test_a_stuck_stream_times_out(stub):
    (stuck,) = await post(stub, {"steps": [("tone", FRAME), ("wait", 60)]}, timeout=0.1)
    assert stuck.failure == "timeout"


def test_processes_share_the_arrivals_and_chained_levels_are_told_apart(stub):
    plans = [{}, {"status": 503}, {}, {"status": 500}]
    load = Load(Target.parse(stub.url), Workload({"plans": plans}), processes=2)
    (chain,) = parse_levels("r200:0:0.3+r40:0.25:0.25")
    with LoadGenerator(load) as generator:
        first, second = generator.run(chain, lambda seconds: None)
    assert (first.requests, second.requests, len(stub.requests)) == (60, 10, 80)
    assert len({body["input"] for _, body in stub.requests}) == 60
    assert first.completed + first.refused + first.failures["500"] == 60
    assert first.refused > 0
    assert not first.passed


def test_a_light_load_is_left_to_few_processes_so_that_they_keep_their_connections(stub):
    load = Load(Target.parse(stub.url), Workload(), processes=3)
    chains = parse_levels("r4:0:0.5,r0.2,r10,r100,c2,c64")
    assert [load.shares(level) for (level,) in chains] == [1, 1, 2, 3, 2, 3]
    with LoadGenerator(load) as generator:
        (summary,) = generator.run(chains[0], lambda seconds: None)
    assert summary.completed == len(stub.requests) == 2


def test_the_command_writes_figures_and_a_plot(stub, tmp_path):
    figures, plot = tmp_path / "run.json", tmp_path / "run.png"
    options = ["--levels", "c3:0:0.5,r20:0:0.5", "--frame-rate", "12.5", "--discard-ms", "80"]
    options += ["--json", figures, "--plot", plot, "--limit-ms", "60000", "--api-key", "sesame"]
    result = CliRunner().invoke(app, ["bench", stub.url, *map(str, options)])
    assert result.exit_code == 0, result.output

    closed, poisson = json.loads(figures.read_text())["levels"]
    asked = [body["max_new_tokens"] for _, body in stub.requests[-10:]]
    assert (poisson["completed"], poisson["underruns"]) == (10, 0)
    assert poisson["mean_audio_seconds"] == pytest.approx(0.08 * (sum(asked) / 10 - 1))
    assert len(stub.requests) == 1 + closed["completed"] + 10
    assert all("Authorization: Bearer sesame" in head for head, _ in stub.requests)
    assert "sesame" not in figures.read_text()
    assert plot.read_bytes().startswith(b"\x89PNG")
    assert "Capacity" in result.output


def test_a_server_that_refuses_the_body_or_is_not_there_is_said_at_once(stub):
    ((level,),) = parse_levels("c1")
    load = Load(Target.parse(stub.url), Workload({"plan": {"status": 400}}))
    with pytest.raises(MotetError, match=r"\(400\): planted"):
        LoadGenerator(load).check(level)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        target = Target.parse(f"127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(MotetError, match=r"\(connect\)"):
            LoadGenerator(replace(load, target=target)).check(level)


@pytest.mark.parametrize(
    "option",
    [("--plot", "run.xyz"), ("--json", "no/such/run.json"), ("--body", "[1]"), ("--body", "{")],
)
def test_a_bad_option_is_refused_before_any_load(stub, option):
    result = CliRunner().invoke(app, ["bench", stub.url, *option])
    assert (result.exit_code, stub.requests) == (2, [])
    assert "Invalid value" in result.output
