"""Applies load from several processes, which start once and share the monotonic clock."""

import asyncio
import contextlib
import gc
import itertools
import math
import multiprocessing
import os
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import dataclass
from multiprocessing.synchronize import Barrier
from typing import Self

import numpy as np
import uvloop

from motet.bench.client import Client, Target
from motet.bench.levels import Chain, Level
from motet.bench.listener import Listener, Outcome
from motet.bench.summary import Summary, summarize
from motet.bench.texts import TimedText, lines
from motet.bench.workload import Workload, recording
from motet.errors import MotetError

_HEAD_START = 0.05  # Seconds for every process to get its orders.
_PAUSE_AFTER_FAILURE = 0.1  # Or a refused client of a closed loop would spin.
_RATE_A_PROCESS = 5  # Requests a second.
_OPEN_FILES = 65_536


def default_processes() -> int:
    """A quarter of the cores: the server under test often needs the rest."""
    return min(max((os.cpu_count() or 1) // 4, 1), 8)


@dataclass(frozen=True, slots=True)
class Load:
    """All that is the same at every level."""

    target: Target
    workload: Workload
    processes: int = 1
    timeout: float = 60.0
    seed: int = 0

    def shares(self, level: Level) -> int:
        """The processes that take part. With rare requests each, they would keep no connection."""
        return min(self.processes, level.clients or math.ceil(level.rate / _RATE_A_PROCESS))

    def listener(self, due: float, window: tuple[float, float]) -> Listener:
        return Listener(due, window, self.workload.discard, self.workload.sample_rate)


class LoadGenerator:
    """Entering it starts the processes; they get ready in the background."""

    def __init__(self, load: Load) -> None:
        self._load = load
        context = multiprocessing.get_context("spawn")
        barrier = context.Barrier(load.processes)
        self._pool = ProcessPoolExecutor(load.processes, context, _get_ready, (barrier,))

    def __enter__(self) -> Self:
        self._ready = [self._pool.submit(os.getpid) for _ in range(self._load.processes)]
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(cancel_futures=True)

    def check(self, level: Level) -> None:
        """Send one request, so that a wrong address or field is said before time is spent."""
        outcome = uvloop.run(_one_request(self._load, level))
        if outcome.failure:
            target = self._load.target
            raise MotetError(
                f"A trial request to {target.host}:{target.port} failed "
                f"({outcome.failure}): {outcome.detail}"
            )

    def run(self, chain: Chain, on_progress: Callable[[float], None]) -> list[Summary]:
        """Returns when the last stream has ended. `on_progress` is told the seconds gone."""
        wait(self._ready)
        start = time.monotonic() + _HEAD_START
        starts = list(itertools.accumulate((level.seconds for level in chain[:-1]), initial=start))
        shares = [
            self._pool.submit(_run_share, self._load, chain, starts, share)
            for share in range(self._load.processes)
        ]
        while wait(shares, timeout=0.25).not_done:
            on_progress(time.monotonic() - start)
        by_level = zip(*(share.result() for share in shares), strict=True)
        return [
            summarize(level, began, list(itertools.chain(*outcomes)))
            for level, began, outcomes in zip(chain, starts, by_level, strict=True)
        ]


def _get_ready(barrier: Barrier) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    lines()
    recording()
    gc.freeze()  # A full collection would otherwise show as a gap in the audio.
    barrier.wait()


async def _one_request(load: Load, level: Level) -> Outcome:
    with contextlib.closing(Client(load.target, load.timeout)) as client:
        body = load.workload.body(min(lines(), key=lambda line: line.seconds), level.clone)
        return await client.post(body, load.listener(time.monotonic(), (0, 0)))


def _run_share(load: Load, chain: Chain, starts: list[float], share: int) -> list[list[Outcome]]:
    async def run() -> list[list[Outcome]]:
        with contextlib.closing(Client(load.target, load.timeout)) as client:
            levels = zip(chain, starts, strict=True)
            return await asyncio.gather(*(_apply(load, client, *each, share) for each in levels))

    return uvloop.run(run())


async def _apply(
    load: Load, client: Client, level: Level, start: float, share: int
) -> list[Outcome]:
    """Send this process's share of a level: every n-th arrival, or every n-th client."""
    shares = load.shares(level)
    if share >= shares:
        return []
    window = (start + level.warmup, start + level.seconds)
    mine = slice(share, None, shares)
    rng = np.random.default_rng(load.seed)
    script = itertools.cycle([lines()[index] for index in rng.permutation(len(lines()))[mine]])
    arrivals: list[float] = (start + level.arrivals(rng))[mine].tolist()
    outcomes: list[Outcome] = []

    async def speak(line: TimedText, due: float) -> Outcome:
        body = load.workload.body(line, level.clone)
        outcome = await client.post(body, load.listener(due, window))
        outcomes.append(outcome)
        return outcome

    async def speak_back_to_back() -> None:
        while (now := time.monotonic()) < window[1]:
            if (await speak(next(script), now)).failure:
                await asyncio.sleep(_PAUSE_AFTER_FAILURE)

    await _sleep_until(start)
    async with asyncio.TaskGroup() as tasks:
        for _ in range(level.clients)[mine]:
            tasks.create_task(speak_back_to_back())
        for due in arrivals:
            await _sleep_until(due)
            tasks.create_task(speak(next(script), due))
    return outcomes


async def _sleep_until(moment: float) -> None:
    # A timer is rounded to a millisecond, and Linux lets it run over by a thousandth of its length.
    while (left := moment - time.monotonic()) > 0:  # noqa: ASYNC110
        await asyncio.sleep(min(left - 0.001, 0.05))
