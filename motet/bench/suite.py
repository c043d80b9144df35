"""Runs a suite from start to end: the checkpoint, a server of its own, the loads, the files."""

import contextlib
import http.client
import os
import shutil
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path

from motet.bench.client import Target
from motet.bench.load import Load, LoadGenerator
from motet.bench.report import Report
from motet.bench.suites import SUITES, Schedule
from motet.errors import MotetError

_MOTET = (sys.executable, "-m", "motet")


def random_checkpoint(name: str, home: Path) -> list[str]:
    """The arguments that serve it. It is built in another process, which then frees the GPU."""
    folder = home / name
    if not folder.exists() and subprocess.call([*_MOTET, "bench-checkpoint", name, folder]):
        raise MotetError(f"The checkpoint {name} could not be built.")
    codec = folder / "codec"
    return [str(folder), *(["--codec", str(codec)] if codec.exists() else [])]


@dataclass(frozen=True, slots=True)
class Run:
    suite: str
    title: str
    arguments: Sequence[str]
    """For `motet serve`."""
    out: Path
    processes: int
    seed: int

    def measure(self, schedule: Schedule) -> None:
        try:
            self.out.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise MotetError(f"Cannot make {self.out}: {error.strerror}.") from error
        suite, port = SUITES[self.suite], _free_port()
        load = Load(
            Target.parse(f"127.0.0.1:{port}"), suite.workload, self.processes, seed=self.seed
        )
        with LoadGenerator(load) as generator, self._server(port) as seconds_to_ready:
            gpus = _gpus()
            print(f"Ready after {seconds_to_ready:.1f} s.", *gpus, flush=True)
            setup = {
                "serve": self.arguments,
                "seconds_to_ready": round(seconds_to_ready, 2),
                "gpus_when_ready": gpus,
                "cores": os.cpu_count(),
                "torch": version("torch"),
                "workload": asdict(suite.workload),
                "processes": self.processes,
                "seed": self.seed,
            }
            report = Report(
                self.title, setup, suite.limit_ms, self._file("json"), self._file("png")
            )
            generator.check(schedule.chains[0][0])
            report.measure(generator, schedule.follow(report.summaries))
            setup["gpus_at_end"] = _gpus()
            report.write_json()
            self._file("prom").write_bytes(_get(port, "/metrics") or b"")
        print(f"Wrote {self._file('json')}, with the plot, the server's log and its metrics.")

    def _file(self, kind: str) -> Path:
        return self.out / f"{self.suite}.{kind}"

    @contextlib.contextmanager
    def _server(self, port: int) -> Iterator[float]:
        """Yields the seconds from its launch until it was ready."""
        command = [*_MOTET, "serve", *self.arguments, "--host", "127.0.0.1", "--port", str(port)]
        # Only the recorded arguments may change a default.
        env = {name: value for name, value in os.environ.items() if not name.startswith("MOTET_")}
        print(f"Starting the server; its log is {self._file('log')}", flush=True)
        began = time.monotonic()
        with self._file("log").open("w") as log:
            server = subprocess.Popen(command, env=env, stdout=log, stderr=log)
        try:
            while _get(port, "/ready") is None:
                self._check_alive(server)
                time.sleep(0.1)
            yield time.monotonic() - began
            self._check_alive(server)
        finally:
            server.terminate()
            server.wait()

    def _check_alive(self, server: subprocess.Popen[bytes]) -> None:
        if server.poll() is not None:
            last_lines = self._file("log").read_text(errors="replace").splitlines()[-30:]
            raise MotetError("\n".join(["The server ended. Its log closes with:", *last_lines]))


def _free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


def _get(port: int, path: str) -> bytes | None:
    """The body, if the answer is 200."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=10)) as link:
        try:
            link.request("GET", path)
            response = link.getresponse()
            return response.read() if response.status == 200 else None
        except OSError:
            return None


def _gpus() -> list[str]:
    """Each card's name and the memory in use on it."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["nvidia-smi", "--query-gpu=name,memory.used", "--format=csv,noheader"]
    return subprocess.run(query, capture_output=True, text=True).stdout.splitlines()
