"""How many workers a server starts when `--workers` is not given."""

from motet.engine.messages import Loading

MOST_WORKERS = 12
"""Enough to encode all that an H100 makes. It matters where a pod sees its host's 200 cores."""
SMS_PER_WORKER = 11
"""A GPU's speed grows with its SMs. An H100 has 132, and an RTX 3060 has 28."""
SHARE_OF_CORES = 0.75
"""The rest is for the engine's threads, which must never wait for a core, and for the kernel."""


def default_workers(cores: int, device: Loading) -> int:
    """Choose as many workers as the device can keep busy and the cores can run.

    Each one costs memory. A CPU needs its cores for the model, and a laptop has a single user.
    """
    if "laptop" in device.gpu_name.lower():
        return 1
    return max(1, min(MOST_WORKERS, device.gpu_sms // SMS_PER_WORKER, int(cores * SHARE_OF_CORES)))
