"""The loop's reports are the engine's heartbeat."""

from types import SimpleNamespace

import pytest

from motet.engine.core.loop import HUNG_CLIP_SECONDS, HUNG_SECONDS, EngineLoop
from motet.engine.messages import Stats
from tests.engine.simulation import GPU, World, job


def reports_within(world, seconds):
    sent = []
    world.send = sent.extend
    world.run(seconds)
    return [event for event in sent if isinstance(event, Stats)]


@pytest.mark.parametrize("part", ["step", "codec"])
def test_reports_stop_when_work_on_the_device_hangs(part):
    world = World(GPU, slots=2, pages=100, checked=False)
    assert reports_within(world, 0.01)  # an idle engine reports too
    world.submit(job([1], 50))
    batcher = world.batcher
    while not (batcher.steps if part == "step" else batcher.vocoder.chunks):
        world.run(world.tick)
    (batcher.steps[0].pending if part == "step" else batcher.vocoder).end = float("inf")
    world.tick = 0.05
    assert reports_within(world, HUNG_SECONDS + 0.5)
    assert not reports_within(world, 1)


def test_reports_count_waiting_clips_and_stop_when_one_hangs():
    world = World(GPU, slots=2, pages=100)
    runner = SimpleNamespace(wakes_when_done=True)
    clips = SimpleNamespace(
        advance=lambda _: [], busy=True, waiting=3, seconds_in_flight=0, runner=runner
    )
    world.loop = EngineLoop(world, world.batcher, clips)
    assert {stats.waiting for stats in reports_within(world, 0.2)} == {3}
    clips.seconds_in_flight = HUNG_CLIP_SECONDS + 1
    assert not reports_within(world, 0.2)
