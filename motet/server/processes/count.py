"""How many workers a server starts when `--workers` is not given."""

from motet.engine.cores import useful_workers
from motet.engine.messages import Loading


def default_workers(cores: int, device: Loading) -> int:
    """Choose all the workers that are of use, except on a laptop, which has a single user."""
    return 1 if "laptop" in device.gpu_name.lower() else useful_workers(cores, device.gpu_sms)
