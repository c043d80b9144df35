"""What a window of load cost: the CPU time of both sides, and the engine's output."""

import contextlib
import os
import re
import time
from dataclasses import dataclass
from pathlib import Path

from motet.bench.target import Target

_FRAMES = re.compile(rb"^motet_frames_total (\S+)$", re.MULTILINE)


@dataclass(frozen=True, slots=True)
class Usage:
    """CPU use is in cores: CPU seconds for each second of the window."""

    client_cores: list[float]
    """One figure for each client process. A process near 1 is saturated, and its times are late."""
    server_cores: dict[str, float]
    """One figure for each server process. It is empty unless the server's process id is known."""
    generated_audio_seconds_per_second: float | None
    """What the engine made for all requests, by motet's metrics. It is read only beside files."""


@dataclass(frozen=True, slots=True)
class ServerReading:
    """The server's counters at one moment."""

    at: float
    cpu_seconds: dict[str, float]
    frames: float | None
    """How many frames of audio the engine has generated."""

    @classmethod
    def take(cls, pid: int | None, metrics_from: Target | None) -> "ServerReading":
        cpu_seconds = _cpu_seconds(pid) if pid else {}
        at = time.monotonic()
        frames = _FRAMES.search(metrics_from.get("/metrics") or b"") if metrics_from else None
        return cls(at, cpu_seconds, float(frames[1]) if frames else None)

    def cores_since(self, earlier: "ServerReading") -> dict[str, float]:
        return {
            name: round((seconds - earlier.cpu_seconds.get(name, 0)) / (self.at - earlier.at), 2)
            for name, seconds in self.cpu_seconds.items()
        }

    def frames_a_second_since(self, earlier: "ServerReading") -> float | None:
        if self.frames is None or earlier.frames is None:
            return None
        return (self.frames - earlier.frames) / (self.at - earlier.at)


def _cpu_seconds(root: int) -> dict[str, float]:
    """Return the CPU time of a process and of its descendants. It is empty except on Linux."""
    parents, ticks = {}, {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with contextlib.suppress(OSError):  # The process may have ended meanwhile.
            fields = path.read_bytes().rpartition(b")")[2].split()
            pid = int(path.parent.name)
            parents[pid], ticks[pid] = int(fields[1]), int(fields[11]) + int(fields[12])
    family = [root] if root in parents else []
    for member in family:
        family.extend(sorted(pid for pid, parent in parents.items() if parent == member))
    return {f"{pid} {_module(pid)}": ticks[pid] / os.sysconf("SC_CLK_TCK") for pid in family}


def _module(pid: int) -> str:
    """Return the part of motet that a process runs, as far as its command line shows."""
    with contextlib.suppress(OSError):
        command = Path(f"/proc/{pid}/cmdline").read_text(errors="replace")
        if modules := re.findall(r"motet(?:\.\w+)+", command):
            return str(modules[-1])
    return "motet"
