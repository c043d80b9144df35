"""Measures at warm-up how long this host takes to put a step on the GPU."""

import time
from collections.abc import Callable
from statistics import median

import numpy as np

from motet.engine.core.costs import Costs, DeviceCosts, HostCosts, LinearCost
from motet.engine.core.runner import Runner
from motet.engine.core.scheduler import ScheduledBatch, Scheduler
from motet.engine.core.stream import FrameSpec, Stream
from motet.engine.messages import Job
from motet.kv_cache.pool import PagePool
from motet.models.prompt import Prompt, Sampling, SamplingParams

_REPEATS = 9


def measure_host(runner: Runner, spec: FrameSpec) -> HostCosts:
    """Time the real scheduler on made-up streams, and real launches of an empty step."""
    if not runner.executor.padded:
        return HostCosts()  # the host runs each step itself, so it has nothing to launch early
    slots = runner.slots.spare
    (_, one), (joining, many) = (_time_scheduling(runner, spec, count) for count in (1, slots))
    scheduling = LinearCost.through(one, many, slots)

    launches = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        pending, _ = runner.launch(ScheduledBatch())
        launches.append(time.perf_counter() - start)
        pending.result()
    write = _time(lambda: runner.slots.write(slots, runner.slots.blank()))
    runner.executor.synchronize()
    return HostCosts(scheduling.fixed + median(launches), scheduling.each, joining / slots + write)


def _time_scheduling(runner: Runner, spec: FrameSpec, count: int) -> tuple[float, float]:
    """Time the admission of `count` listeners, and the scheduling and packing of their step."""
    free = LinearCost(1e-9, 1e-12)
    pool = PagePool(count * (_REPEATS + 2), runner.pages.page_size)
    scheduler = Scheduler(
        [pool], count, count, DeviceCosts([Costs(free, free)], [spec.frame_seconds])
    )
    prompt = Prompt(np.zeros((1, runner.model.columns), np.int32))
    job = Job(prompt, Sampling(SamplingParams(), SamplingParams()), _REPEATS + 2, starts_at=1.0)
    start = time.perf_counter()
    for id in range(count):
        scheduler.add(Stream(id, job, spec, 0.0, job.max_steps))
    scheduler.schedule(0.0)
    return time.perf_counter() - start, _time(lambda: runner.pack(scheduler.schedule(0.0)))


def _time(work: Callable[[], object]) -> float:
    seconds = []
    for _ in range(_REPEATS):
        start = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - start)
    return median(seconds)
