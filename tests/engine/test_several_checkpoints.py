"""Checkpoints that share an engine share its time and memory, and never each other's results."""

import random
import shutil
from dataclasses import replace

import pytest

from motet.engine import messages as m
from motet.engine.core.costs import LinearCost
from motet.models import registry
from motet.models.source import have_same_codec
from tests.engine.clients import File, Listener, add_anyone, sentence
from tests.engine.rig import Rig
from tests.engine.simulation import GPU, HIGGS, MOSS, QWEN, SLOW, World, job
from tests.engine.test_goldens import check
from tests.engine.test_mixed_load import crowd_on
from tests.goldens import CASES, FIXTURES, Checkpoint


def slowed(machine, rng):
    """The same model on a device that has room for some twenty listeners in all."""
    scale = machine.spec.frame_seconds / 0.08
    step = LinearCost(0.006 * scale, rng.uniform(0.001, 0.002) * scale)
    return replace(machine, step=step, codec=LinearCost(0.002 * scale, 0.001 * scale))


@pytest.mark.parametrize(
    "seed", [*range(4), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(4, 24))]
)
def test_a_busy_checkpoint_never_makes_the_listener_of_another_run_dry(seed):
    rng = random.Random(seed)
    machines = [slowed(rng.choice([QWEN, HIGGS, MOSS]), rng) for _ in range(rng.choice([2, 3]))]
    crowd = crowd_on(machines, slots=rng.choice([4, 16, 64]), max_queue=8)
    indices = range(len(machines))
    weights = [rng.choice([1, 10]), *(1 for _ in indices[1:])]
    asked = {crowd.add(Listener, [4] * 4, checkpoints=(indices[-1],)): 16}

    def come_or_go():
        if crowd.active and rng.random() < 0.1:
            leaver = rng.choice(crowd.active)
            leaver.cancel()
            asked.pop(leaver, None)
            return
        if rng.random() < 0.1:  # a dialogue
            turns = [sentence(rng) for _ in range(3)]
            client = crowd.add(Listener, turns, checkpoints=rng.sample(indices, 2))
        else:
            client = add_anyone(crowd, rng, rng.choices(indices, weights)[0])
        asked[client] = client.asked

    crowd.arrive(rng.choice([3, 8]), 15, come_or_go, rng)
    crowd.finish(within=400)

    assert len({listener.checkpoints[0] for listener in crowd.listeners}) > 1
    assert crowd.gaps == []
    for client, seconds in asked.items():
        assert client.seconds == pytest.approx(0 if client.refused else seconds, abs=0.25)
    crowd.world.check_empty()


@pytest.mark.slow
@pytest.mark.parametrize(("slots", "positions"), [(84, 27_000), (512, 400_000)])
def test_a_flood_over_three_qwen_checkpoints_on_an_h100_gives_no_gap(slots, positions):
    crowd, rng = crowd_on([QWEN] * 3, slots, positions // 8), random.Random(0)
    crowd.arrive(700, 5, lambda: add_anyone(crowd, rng, rng.randrange(3)), rng)
    crowd.run(2)
    assert sum(client.refused for client in crowd.everyone) > len(crowd.everyone) / 3
    assert len(crowd.listeners) > slots
    assert crowd.gaps == []


def test_listeners_of_all_checkpoints_are_admitted_against_the_time_of_one_device():
    crowd = crowd_on([SLOW] * 3, slots=64)
    for number in range(45):  # the 15 of one checkpoint would fit, if it had the device to itself
        crowd.add(Listener, [4, 4], checkpoints=(number % 3,))
    crowd.finish(within=100)
    assert len(crowd.listeners) > 15
    assert crowd.gaps == []


def test_a_checkpoint_that_is_used_alone_takes_the_steps_of_an_engine_of_its_own():
    def history(machines, checkpoint):
        crowd, rng = crowd_on(machines, slots=8), random.Random(0)
        crowd.arrive(20, 1, lambda: add_anyone(crowd, rng, checkpoint), rng)
        return crowd.world.step_rows, crowd.world.first_audio

    assert history([MOSS, QWEN, QWEN], 2) == history([QWEN], 0)


def test_files_on_one_checkpoint_do_not_delay_a_newcomer_on_another():
    crowd = crowd_on([GPU, GPU], slots=32)
    for _ in range(20):
        crowd.add(File, [20] * 30)
    crowd.run(1)
    listener = crowd.add(Listener, [4], checkpoints=(1,))
    crowd.run(4)
    assert listener.first_audio < 0.06
    assert listener.done
    assert crowd.gaps == []


@pytest.mark.parametrize("seed", range(4))
def test_a_small_pool_is_shared_and_equal_prompts_do_not_share_pages_across_checkpoints(seed):
    rng, world = random.Random(seed), World([GPU, GPU, HIGGS], slots=9, pages=14)
    ids = []
    for _ in range(24):  # the world checks who wrote each position that a step reads
        options = {"checkpoint": rng.randrange(3), "paced": rng.random() < 0.7}
        ids.append(world.submit(job([1] * 13, rng.randint(10, 30), **options)))
        world.run(rng.uniform(0, 0.02))
    world.finish(within=20)
    assert all(isinstance(world.ends[id], m.Finished) for id in ids)
    assert world.scheduler.preemptions
    assert world.scheduler.cached_positions
    world.check_empty()


def test_codecs_count_as_the_same_only_if_their_config_and_weights_are(tmp_path):
    original = FIXTURES / "qwen3-tts/custom-1b7"
    copy = shutil.copytree(original, tmp_path / "copy")
    sources = [registry.find(str(folder)) for folder in (original, copy)]
    assert have_same_codec(*sources)
    for name in ("config.json", "model.safetensors"):
        path = copy / "speech_tokenizer" / name
        whole = path.read_bytes()
        path.write_bytes(whole[:-1] + bytes([whole[-1] ^ 1]))
        assert not have_same_codec(*sources)
        path.write_bytes(whole)


@pytest.mark.parametrize("padded", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_three_families_in_one_engine_give_their_goldens(padded, tmp_path):
    names = ("custom-1b7", "design-1b7", "base-0b6", "tiny-tied", "tts-6")
    by_name = {case.checkpoint.folder.name: case.checkpoint for case in CASES}
    checkpoints = [by_name[name] for name in names]
    twin = Checkpoint("qwen3-tts", shutil.copytree(checkpoints[0].folder, tmp_path / "twin"))
    rig = Rig(*checkpoints, twin)
    custom, design, *_, last = rig.batcher.checkpoints
    assert custom.runner.pages.layers is last.runner.pages.layers is not design.runner.pages.layers
    assert rig.scheduler.pools[0] is rig.scheduler.pools[-1]
    assert custom.vocoder is last.vocoder is not design.vocoder
    if padded:
        rig.pad(max_rows=32)
    cases = [each.cases[number] for number in range(2) for each in checkpoints]
    jobs = [rig.job(case) for case in cases]
    cases.insert(1, checkpoints[0].cases[1])
    jobs.insert(1, replace(rig.job(cases[1]), checkpoint=len(checkpoints)))
    check(cases, jobs, rig.run(jobs, stagger=1))
