"""The load generator against a stub with planted faults. Times are only bounded from below."""

import json
import os
import socket
import sys
from dataclasses import replace

import pytest
from typer.testing import CliRunner

from motet.bench.levels import parse_levels
from motet.bench.load import Load, LoadGenerator
from motet.bench.target import Target
from motet.bench.workload import Workload
from motet.cli import app
from motet.errors import MotetError
from tests.bench.stub import FRAME


def test_processes_share_the_arrivals_and_chained_levels_are_told_apart(stub):
    plans = [{}, {"status": 503}, {}, {"status": 500}]
    load = Load(Target.parse(stub.url), Workload({"plans": plans}), processes=2)
    (chain,) = parse_levels("r200:0:0.3+r40:0.25:0.25")
    with LoadGenerator(load) as generator:
        ((first, second),) = generator.run(chain, lambda seconds: None)
    assert (first.requests, second.requests, len(stub.requests)) == (60, 10, 80)
    assert len({body["input"] for _, body in stub.requests}) == 60
    assert first.completed + first.refused + first.failures["500"] == 60
    assert first.refused > 0
    assert not first.passed


def test_a_light_load_is_left_to_few_processes_so_that_they_keep_their_connections(stub):
    load = Load(Target.parse(stub.url), Workload(), processes=3)
    chains = parse_levels("r4:0:0.5,r0.2,r10,r100,c2,c64")
    assert [load.shares(level) for ((level,),) in chains] == [1, 1, 2, 3, 2, 3]
    with LoadGenerator(load) as generator:
        ((summary,),) = generator.run(chains[0], lambda seconds: None)
    assert summary.completed == len(stub.requests) == 2


def test_each_repeat_of_a_load_has_another_seed(stub):
    (chain,) = parse_levels("r10:0:0.2")
    with LoadGenerator(Load(Target.parse(stub.url), Workload(), repeats=3)) as generator:
        assert len(generator.run(chain, lambda seconds: None)) == 3
    assert len({body["input"] for _, body in stub.requests}) == 6


def test_only_listeners_to_long_texts_start_one_by_one():
    chains = parse_levels("c4@characters=450,c4,c4@file@characters=450", warmup=2)
    starts = [level.client_starts().tolist() for ((level,),) in chains]
    assert starts == [[0, 0.5, 1, 1.5], [0] * 4, [0] * 4]


def test_a_mix_is_reported_for_each_kind_and_slow_streams_are_cut(stub):
    endless = {"steps": [("tone", 200 * FRAME), ("wait", 600)]}
    unanswered = {"steps": [("wait", 600)]}
    (chain,) = parse_levels("r10@mp3@sse/r10@socket/c2@file@characters=500/c1/c1:0:0.5")
    plans = [None, None, unanswered, endless, unanswered]
    mix = tuple(
        replace(level, kind=replace(level.kind, fields=(*level.kind.fields, ("plan", plan))))
        for level, plan in zip(chain[0], plans, strict=True)
    )
    load = Load(Target.parse(stub.url), Workload(frame_rate=12.5, raw=False), drain=1.5)
    with LoadGenerator(load) as generator:
        (summaries,) = generator.run((mix,), lambda seconds: None, os.getpid())
    mp3, words, files, slow, waiting = summaries
    assert [(each.completed, each.cut) for each in summaries] == [
        *((5, 0), (5, 0), (0, 2), (0, 1), (0, 1))
    ]
    assert [each.passed for each in (files, slow, waiting)] == [None, True, False]
    assert (mp3.forced_length_ratio, words.forced_length_ratio) == pytest.approx((1, 1), abs=0.02)
    assert (waiting.unanswered, waiting.first_audio_ms.p50 > 1000) == (1, True)
    assert files.usage.generated_audio_seconds_per_second > 0
    assert len(files.usage.client_cores) == 1
    assert len(files.usage.server_cores) >= 2 or sys.platform != "linux"  # with the children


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
    (chain,) = parse_levels("c1")
    load = Load(Target.parse(stub.url), Workload({"plan": {"status": 400}}))
    with pytest.raises(MotetError, match=r"\(400\): planted"):
        LoadGenerator(load).check(chain)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        target = Target.parse(f"127.0.0.1:{deaf.getsockname()[1]}")
        with pytest.raises(MotetError, match=r"\(connect\)"):
            LoadGenerator(replace(load, target=target)).check(chain)


@pytest.mark.parametrize(
    "option",
    [("--plot", "run.xyz"), ("--json", "no/such/run.json"), ("--body", "[1]"), ("--body", "{")],
)
def test_a_bad_option_is_refused_before_any_load(stub, option):
    result = CliRunner().invoke(app, ["bench", stub.url, *option])
    assert (result.exit_code, stub.requests) == (2, [])
    assert "Invalid value" in result.output
