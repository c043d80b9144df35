"""Runs a suite from start to end: the checkpoint, the server, the loads and the files."""

import os
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

from motet.bench.load import Load, LoadGenerator
from motet.bench.report import Report
from motet.bench.server import MOTET, RunningServer, join_server, start_server
from motet.bench.suites import SUITES, Schedule
from motet.errors import MotetError


def random_checkpoint(name: str, home: Path) -> Path:
    """Return the checkpoint's folder. Another process builds it, so that the GPU is free after."""
    folder = home / name
    if not folder.exists() and subprocess.call([*MOTET, "bench-checkpoint", name, folder]):
        raise MotetError(f"The checkpoint {name} could not be built. The cause is printed above.")
    return folder


def serve_arguments(model: str | Path) -> list[str]:
    """Return the arguments of `motet serve`. A random checkpoint may hold its codec in `codec/`."""
    codec = Path(model, "codec")
    return [str(model), *(["--codec", str(codec)] if codec.is_dir() else [])]


@dataclass(frozen=True, slots=True)
class Run:
    suite: str
    title: str
    load: Load
    out: Path
    arguments: Sequence[str] | None
    """The arguments of `motet serve`. With None, the target is a server that already runs."""
    server_pid: int | None = None
    """The process id of that running server, if it is known."""

    def measure(self, schedule: Schedule) -> None:
        """Run the loads. One that fails is reported, and the error is raised only at the end."""
        try:
            self.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise MotetError(f"Cannot make {self.out}: {error.strerror}.") from error
        setup: dict[str, object] = {
            "serve": self.arguments,
            "cores": os.cpu_count(),
            "torch": version("torch"),
            "workload": asdict(self.load.workload),
            "processes": self.load.processes,
            "seed": self.load.seed,
            "repeats": self.load.repeats,
            "drain": self.load.drain,
        }
        limit_ms = SUITES[self.suite].limit_ms
        report = Report(self.title, setup, limit_ms, self._file("json"), self._file("png"))
        try:
            with LoadGenerator(self.load) as generator:
                for cores in sorted({each.server_cores or 0 for each in schedule.loads}):
                    self._measure_one_server(schedule, cores or None, generator, report, setup)
        finally:
            if report.results:
                report.finish()
                print(f"Wrote {self._file('json')}, with the plot and the server's metrics.")
        if report.errors:
            raise MotetError(f"These loads were not measured: {', '.join(report.errors)}.")

    def _measure_one_server(
        self,
        schedule: Schedule,
        cores: int | None,
        generator: LoadGenerator,
        report: Report,
        setup: dict[str, object],
    ) -> None:
        if cores and self.arguments is None:
            names = ", ".join(each.name for each in schedule.loads if each.server_cores == cores)
            print(f"Left out {names}: it needs a server of its own, so run it without --url.")
            return
        suffix = f"-{cores}-cores" if cores else ""
        with self._server(cores, self._file("log", suffix)) as server:
            gpus = _gpus()
            if server.seconds_to_ready is not None:
                print(f"Ready after {server.seconds_to_ready:.1f} s.", *gpus, flush=True)
            setup.setdefault("seconds_to_ready", server.seconds_to_ready)
            setup.setdefault("gpus_when_ready", gpus)
            for each in schedule.follow(report.results, cores):
                try:
                    generator.check(each.chain)
                    report.measure(generator, each.chain, each.name, each.baseline, server.pid)
                except Exception as error:  # GPU time is costly, so the other loads still run.
                    known = isinstance(error, MotetError)
                    report.fail(each.name, str(error) if known else repr(error))
            setup.setdefault("gpus_at_end", _gpus())
            self._file("prom", suffix).write_bytes(self.load.target.get("/metrics") or b"")

    def _server(self, cores: int | None, log: Path) -> AbstractContextManager[RunningServer]:
        if self.arguments is None:
            print(f"Waiting for the server at {self.load.target.authority}", flush=True)
            return join_server(self.load.target, self.server_pid)
        held = f" on {cores} cores" if cores else ""
        print(f"Starting the server{held}; its log is {log}", flush=True)
        return start_server(self.load.target, self.arguments, log, cores)

    def _file(self, extension: str, suffix: str = "") -> Path:
        return self.out / f"{self.suite}{suffix}.{extension}"


def _gpus() -> list[str]:
    """Return each GPU's name and the memory in use on it."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,memory.used", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
