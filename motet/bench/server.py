"""The server that a suite measures: one that it starts, or one that is already running."""

import contextlib
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from motet.bench.target import Target
from motet.errors import MotetError

MOTET = (sys.executable, "-m", "motet")
_LONGEST_WAIT = 300.0  # Seconds that a server which someone else started may take to be ready.


@dataclass(frozen=True, slots=True)
class RunningServer:
    pid: int | None
    seconds_to_ready: float | None = None


def free_target() -> Target:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return Target.parse(f"127.0.0.1:{probe.getsockname()[1]}")


@contextlib.contextmanager
def start_server(
    target: Target, arguments: Sequence[str], log_path: Path, cores: int | None
) -> Iterator[RunningServer]:
    """Run `motet serve`. With `cores`, it is limited to that many cores from its start.

    The server chooses its number of workers as it starts. Taking cores from a running server would
    therefore measure a set-up that no small machine has.
    """
    command = [*MOTET, "serve", *arguments, "--host", target.host, "--port", str(target.port)]
    # Only the recorded arguments may change a default.
    env = {name: value for name, value in os.environ.items() if not name.startswith("MOTET_")}
    began = time.monotonic()
    with log_path.open("w") as log, _on_cores(cores):
        server = subprocess.Popen(command, env=env, stdout=log, stderr=log)

    def check_alive() -> None:
        if server.poll() is not None:
            last_lines = log_path.read_text(errors="replace").splitlines()[-30:]
            raise MotetError("\n".join(["The server ended. Its log closes with:", *last_lines]))

    try:
        while target.get("/ready") is None:
            check_alive()
            time.sleep(0.1)
        yield RunningServer(server.pid, round(time.monotonic() - began, 2))
        check_alive()
    finally:
        server.terminate()
        server.wait()


@contextlib.contextmanager
def join_server(target: Target, pid: int | None) -> Iterator[RunningServer]:
    """Wait until a server that someone else has started is ready."""
    deadline = time.monotonic() + _LONGEST_WAIT
    while target.get("/ready") is None:
        if time.monotonic() > deadline or (pid and not _exists(pid)):
            raise MotetError(f"No server is ready at {target.authority}. Check --url and its log.")
        time.sleep(0.1)
    yield RunningServer(pid)


def _exists(pid: int) -> bool:
    try:
        os.getpgid(pid)
    except ProcessLookupError:
        return False
    return True


@contextlib.contextmanager
def _on_cores(cores: int | None) -> Iterator[None]:
    """Hold this thread to its last `cores` cores. A process that it starts inherits them."""
    if cores is None:
        yield
        return
    if sys.platform != "linux":
        raise MotetError("A server can be held to some of the cores only on Linux.")
    available = os.sched_getaffinity(0)
    os.sched_setaffinity(0, sorted(available)[-cores:])
    try:
        yield
    finally:
        os.sched_setaffinity(0, available)
