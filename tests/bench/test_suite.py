import json
from dataclasses import replace

import numpy as np
import pytest
from typer.testing import CliRunner

from motet.bench.checkpoints.build import RECIPES, build
from motet.bench.levels import Level
from motet.bench.listener import Outcome
from motet.bench.suites import SUITES, Schedule
from motet.bench.summary import summarize
from motet.bench.texts import TimedText
from motet.cli import app
from motet.errors import MotetError
from tests.servers import TINY, start_server

BACKBONES = {"talker_config", "code_predictor_config", "text_config", "language_config"}
NARROW = {"hidden_size": 64, "intermediate_size": 64, "text_hidden_size": 64, "head_dim": 16}


def shrunk(value, key=None):
    """A config whose transformers are shallow, and whose backbone is narrow as well."""
    if isinstance(value, list):
        return [shrunk(item) for item in value]
    if isinstance(value, dict):
        return {k: shrunk(v, k) for k, v in value.items()} | (NARROW if key in BACKBONES else {})
    return {"num_hidden_layers": 1, "num_layers": 1, "out_dim": 64, "enc_dim": 64}.get(key, value)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen-1.7b-base", "higgs", "moss"])
def test_a_random_checkpoint_is_heard_unclipped_for_just_the_forced_length(name, tmp_path):
    recipe, folder = RECIPES[name](), tmp_path / name
    build(replace(recipe, configs=shrunk(recipe.configs)), folder)
    codec = ["--codec", folder / recipe.codec_folder] if recipe.codec_folder else []
    workload = SUITES[name].workload
    with start_server(folder, *codec, "--max-streams", 2) as server:
        for clone in ("cached",) if "base" in name else (None, "fresh"):
            body = workload.body(TimedText("The pilot found the keys.", 2.0), clone)
            response = server.speak(**json.loads(body))
            assert response.status_code == 200, response.text
            samples = np.frombuffer(response.content, "<i2") / 32768
            assert len(samples) == round((2.0 + workload.discard) * 24_000)
            assert samples.reshape(-1, 480).std(axis=1).min() > 0.01
            assert (abs(samples) > 0.99).mean() < 0.001


def test_a_checkpoint_never_replaces_a_folder(tmp_path):
    with pytest.raises(MotetError, match="exists already"):
        build(RECIPES["higgs"](), tmp_path)


def run_on_paper(schedule, most_a_second):
    """The names of the levels run against a server that refuses what is past its capacity."""
    done = []
    for chain in schedule.follow(done):
        for level in chain:
            audio = 4.5 * level.window * min(level.rate or level.clients, most_a_second)
            failure = "503" if level.rate > most_a_second else None
            outcome = Outcome(level.warmup, audio_in_window=audio, failure=failure)
            done.append(summarize(level, 0, [outcome]))
    return [summary.name for summary in done]


def test_rates_climb_until_one_is_too_much_and_then_comes_three_times_the_best():
    names = run_on_paper(Schedule.choose(SUITES["qwen-1.7b"], False, None, None), 150)
    assert names[-4:] == ["r100", "r200", "r450", "r10"]


def test_chosen_levels_are_all_run_and_nothing_else():
    schedule = Schedule.choose(SUITES["moss"], False, "r200,r300", None)
    assert run_on_paper(schedule, 150) == ["r200", "r300"]
    assert schedule.chains[0] == (Level(200, 0, 5, 30),)


@pytest.mark.parametrize("name", SUITES)
def test_a_suite_leaves_three_of_its_eight_minutes_for_starting_and_draining(name):
    def seconds(quick):
        schedule = Schedule.choose(SUITES[name], quick, None, None)
        levels = [level for chain in schedule.chains for level in chain]
        return sum(level.seconds for level in levels) + 2 * schedule.overload_seconds + 3

    assert name in RECIPES
    assert seconds(quick=False) <= 300
    assert seconds(quick=True) <= 90


@pytest.mark.slow
def test_the_command_serves_measures_and_writes_its_files(tmp_path):
    options = ["--model", TINY, "--levels", "c2:0:1", "--out", tmp_path, "--", "--max-streams", 3]
    result = CliRunner().invoke(app, ["bench-suite", "qwen-1.7b", *map(str, options)])
    assert result.exit_code == 0, result.exception

    figures = json.loads((tmp_path / "qwen-1.7b.json").read_text())
    (level,) = figures["levels"]
    assert level["completed"] == level["requests"] >= 2
    assert figures["setup"]["seconds_to_ready"] > 0
    assert "motet_streams_max 3" in (tmp_path / "qwen-1.7b.prom").read_text()
    assert (tmp_path / "qwen-1.7b.png").stat().st_size > 0


@pytest.mark.slow
def test_a_server_that_cannot_start_has_its_reason_shown(tmp_path):
    options = ["bench-suite", "moss", "--model", str(tmp_path), "--out", str(tmp_path)]
    result = CliRunner().invoke(app, options)
    assert isinstance(result.exception, MotetError)
    assert "config.json" in str(result.exception)
