"""Counts the cores that this process may really use, and the front ends that they should run."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

MOST_WORKERS = 12
"""Enough to encode all that an H100 makes. It matters where a pod sees its host's 200 cores."""
SMS_PER_WORKER = 11
"""A GPU's speed grows with its SMs. An H100 has 132, and an RTX 3060 has 28."""
SHARE_OF_CORES = 0.75
"""The rest is for the engine's threads, which must never wait for a core, and for the kernel."""


def useful_workers(cores: int, gpu_sms: int) -> int:
    """Count the front ends that the device can keep busy and the cores can run.

    Each one costs memory. Without a GPU there is one, since the model needs the cores.
    """
    return max(1, min(MOST_WORKERS, gpu_sms // SMS_PER_WORKER, int(cores * SHARE_OF_CORES)))


def usable_cores(root: Path = Path("/")) -> int:
    """The smaller of the CPU affinity and the container's quota, rounded down, and at least 1."""
    if hasattr(os, "sched_getaffinity"):
        visible = len(os.sched_getaffinity(0))
    else:  # macOS
        visible = os.cpu_count() or 1
    return max(1, int(min([visible, *_quotas(root)])))


def _quotas(root: Path) -> Iterator[float]:
    """Yield the CPU quota, in cores, of this process's control group and of each one above it."""
    try:
        memberships = (root / "proc/self/cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, name = membership.split(":", 2)
        if not controllers:  # cgroup v2
            mount, files = root / "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, files = root / "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        group = Path(name.lstrip("/"))
        for folder in (group, *group.parents):
            with contextlib.suppress(OSError):  # a container sees only a part of the tree
                text = " ".join((mount / folder / file).read_text() for file in files)
                quota, period = text.split()
                if quota not in ("max", "-1"):
                    yield int(quota) / int(period)
