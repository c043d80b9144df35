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
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, wait
from dataclasses import dataclass, replace
from multiprocessing.synchronize import Barrier
from typing import Self

import numpy as np
import uvloop

from motet.bench.client.pool import Client
from motet.bench.kinds import Kind
from motet.bench.levels import Chain, Level, Mix
from motet.bench.listener import REFUSED, Listener, Outcome
from motet.bench.summary import Summary, summarize
from motet.bench.target import Target
from motet.bench.texts import TimedText, lines
from motet.bench.usage import ServerReading, Usage
from motet.bench.workload import Request, Workload, recording
from motet.errors import MotetError

_HEAD_START = 0.05  # Seconds for every process to get its orders.
_PAUSE_AFTER_FAILURE = 0.1  # Seconds. Without it, a refused client of a closed loop would spin.
_RATE_A_PROCESS = 5  # Requests a second.
_HIGHEST_EXACT_RATE = 100  # Requests a second. Above this, exact arrivals cost too much CPU time.
_OPEN_FILES = 65_536


def default_processes() -> int:
    """Take a quarter of the cores, because the server under test often needs the rest."""
    return min(max((os.cpu_count() or 1) // 4, 1), 8)


@dataclass(frozen=True, slots=True)
class Load:
    """The settings that are the same at every level."""

    target: Target
    workload: Workload
    processes: int = 1
    timeout: float = 60.0
    seed: int = 0
    drain: float | None = None
    """How many seconds streams may run on after a chain has ended. With None, they finish."""
    repeats: int = 1
    """How many times each chain is run, with `seed` and the seeds after it."""

    def shares(self, level: Level) -> int:
        """Count the processes that take part. With too many, idle connections would expire."""
        return min(self.processes, level.clients or math.ceil(level.rate / _RATE_A_PROCESS))

    def listener(self, request: Request, due: float, window: tuple[float, float]) -> Listener:
        discard = self.workload.discard / request.fields.get("speed", 1)
        usual_rate = 8000 if request.format in ("mulaw", "alaw") else self.workload.sample_rate
        rate = request.fields.get("sample_rate", usual_rate)
        listener = Listener(due, window, discard, request.format, rate)
        listener.outcome.forced_seconds = request.forced_seconds
        return listener


@dataclass(frozen=True, slots=True)
class _Share:
    """What one process saw of one mix."""

    outcomes: list[list[Outcome]]
    """This has one list for each level."""
    cores: float


class LoadGenerator:
    """Runs loads. Entering it starts the client processes, which get ready in the background."""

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

    def check(self, *chains: Chain) -> None:
        """Send one short request of each kind, so that a mistake shows before time is spent."""
        kinds = {level.kind.name: level.kind for chain in chains for mix in chain for level in mix}
        for kind in kinds.values():
            outcome = uvloop.run(_trial(self._load, kind))
            if outcome.failure not in (None, REFUSED):
                target = self._load.target
                raise MotetError(
                    f"A trial request{kind.name and ' '}{kind.name} to {target.host}:{target.port} "
                    f"failed ({outcome.failure}): {outcome.detail}"
                )

    def run(
        self, chain: Chain, on_progress: Callable[[float], None], server_pid: int | None = None
    ) -> list[list[Summary]]:
        """Return each seed's summary of each level. `on_progress` is told a run's seconds."""
        seeds = range(self._load.seed, self._load.seed + self._load.repeats)
        return [self._run_once(chain, seed, on_progress, server_pid) for seed in seeds]

    def _run_once(
        self, chain: Chain, seed: int, on_progress: Callable[[float], None], server_pid: int | None
    ) -> list[Summary]:
        wait(self._ready)
        start = time.monotonic() + _HEAD_START
        starts = list(itertools.accumulate((mix[0].seconds for mix in chain[:-1]), initial=start))
        futures = [
            self._pool.submit(_run_process, replace(self._load, seed=seed), chain, starts, process)
            for process in range(self._load.processes)
        ]

        def read_server_at(moment: float, mix: Mix) -> ServerReading:
            while (left := moment - time.monotonic()) > 0:
                on_progress(time.monotonic() - start)
                time.sleep(min(left, 0.25))
            # A client sees nothing of a file until all of it is made, so the server is asked.
            has_files = not all(level.kind.has_listener for level in mix)
            return ServerReading.take(server_pid, self._load.target if has_files else None)

        readings = [
            [read_server_at(edge, mix) for edge in _window(mix[0], began)]
            for mix, began in zip(chain, starts, strict=True)
        ]
        shares_by_mix = zip(*(future.result() for future in futures), strict=True)
        summaries = []
        for mix, began, shares, edges in zip(chain, starts, shares_by_mix, readings, strict=True):
            usage = self._usage(shares, *edges)
            for index, level in enumerate(mix):
                outcomes = [each for share in shares for each in share.outcomes[index]]
                summaries.append(summarize(level, began, outcomes, usage))
        return summaries

    def _usage(
        self, shares: tuple[_Share, ...], before: ServerReading, after: ServerReading
    ) -> Usage:
        frames, frame_rate = after.frames_a_second_since(before), self._load.workload.frame_rate
        generated = frames / frame_rate if frames is not None and frame_rate else None
        return Usage([share.cores for share in shares], after.cores_since(before), generated)


def _window(level: Level, start: float) -> tuple[float, float]:
    return start + level.warmup, start + level.seconds


def _get_ready(barrier: Barrier) -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _OPEN_FILES)), hard))
    lines()
    recording()
    gc.freeze()  # A full collection would otherwise show as a gap in the audio.
    barrier.wait()


async def _trial(load: Load, kind: Kind) -> Outcome:
    shortest = min(lines(), key=lambda line: line.seconds)
    kind = replace(kind, sentences=1, characters=None, words_per_second=None)
    request = load.workload.request(kind, iter([shortest]))
    with contextlib.closing(Client(load.target, load.timeout)) as client:
        return await client.speak(request, load.listener(request, time.monotonic(), (0, 0)))


def _run_process(load: Load, chain: Chain, starts: list[float], process: int) -> list[_Share]:
    """Apply one process's share of a chain."""
    cut_at = None if load.drain is None else starts[-1] + chain[-1][0].seconds + load.drain

    async def run_mix(client: Client, mix: Mix, start: float) -> _Share:
        senders = [
            _Sender(load, client, level, start, process, np.random.default_rng([load.seed, index]))
            for index, level in enumerate(mix)
        ]
        cores = asyncio.create_task(_own_cores(*_window(mix[0], start)))
        await asyncio.gather(*(sender.run(cut_at) for sender in senders))
        return _Share([sender.outcomes for sender in senders], await cores)

    async def run_chain() -> list[_Share]:
        with contextlib.closing(Client(load.target, load.timeout)) as client:
            mixes = zip(chain, starts, strict=True)
            return await asyncio.gather(*(run_mix(client, mix, start) for mix, start in mixes))

    return uvloop.run(run_chain())


async def _own_cores(start: float, end: float) -> float:
    await _sleep_until(start)
    began, cpu_seconds = time.monotonic(), time.process_time()
    await _sleep_until(end)
    return round((time.process_time() - cpu_seconds) / (time.monotonic() - began), 2)


class _Sender:
    """Sends one process's share of a level: every n-th arrival, or every n-th client."""

    def __init__(
        self,
        load: Load,
        client: Client,
        level: Level,
        start: float,
        process: int,
        rng: np.random.Generator,
    ) -> None:
        self.outcomes: list[Outcome] = []
        self._load, self._client, self._level, self._start = load, client, level, start
        self._window = _window(level, start)
        shares = load.shares(level)
        mine = slice(process, None, shares) if process < shares else slice(0)
        order = rng.permutation(len(lines()))[mine]
        self._script: Iterator[TimedText] = itertools.cycle([lines()[index] for index in order])
        self._arrivals: list[float] = (start + level.arrivals(rng))[mine].tolist()
        self._client_starts: list[float] = (start + level.client_starts())[mine].tolist()

    async def run(self, cut_at: float | None) -> None:
        """Return when every stream has ended, or at `cut_at`."""
        seconds = None if cut_at is None else cut_at - time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds), asyncio.TaskGroup() as tasks:
                await _sleep_until(self._start)
                for due in self._client_starts:
                    await _sleep_until(due)
                    tasks.create_task(self._speak_back_to_back())
                for due in self._arrivals:
                    await _sleep_until(due, exactly=self._level.rate <= _HIGHEST_EXACT_RATE)
                    tasks.create_task(self._speak(due))

    async def _speak_back_to_back(self) -> None:
        while (now := time.monotonic()) < self._window[1]:
            if (await self._speak(now)).failure:
                await asyncio.sleep(_PAUSE_AFTER_FAILURE)

    async def _speak(self, due: float) -> Outcome:
        request = self._load.workload.request(self._level.kind, self._script)
        listener = self._load.listener(request, due, self._window)
        self.outcomes.append(listener.outcome)
        return await self._client.speak(request, listener)


async def _sleep_until(moment: float, exactly: bool = False) -> None:
    """Sleep until a moment. Timers are rounded, so `exactly` spins for the last millisecond."""
    while (left := moment - time.monotonic()) > 0:  # noqa: ASYNC110
        # Linux may let a timer run late by a thousandth of its length, so each sleep is short.
        await asyncio.sleep(min(left - 0.001 if exactly else max(left, 0.001), 0.05))
