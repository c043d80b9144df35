"""Describes the software and the hardware, for a bug report."""

import os
import platform
import subprocess
from importlib import metadata

import torch

from motet.engine.cores import usable_cores

_PACKAGES = ("motet", "torch", "triton", "tokenizers", "numpy")


def describe() -> dict[str, str]:
    """This creates no CUDA context, which would take memory from the engine."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 1e9
    return {
        "Software": ", ".join([f"Python {platform.python_version()}", *_versions()]),
        "Host": f"{platform.platform()}, {usable_cores()} cores, {memory:.0f} GB",
        "GPU": _gpu(),
        "Driver": _driver(),
    }


def _versions() -> list[str]:
    installed = (found for name in _PACKAGES for found in metadata.distributions(name=name))
    return list(dict.fromkeys(f"{found.name} {found.version}" for found in installed))


def _gpu() -> str:
    if not torch.cuda.is_available():
        return "none that torch can use"
    gpu = torch.cuda.get_device_properties(0)
    return f"{gpu.name}, capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 1e9:.1f} GB"


def _driver() -> str:
    if torch.version.hip:
        return f"torch is built for ROCm {torch.version.hip}"
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        answer = subprocess.run(query, capture_output=True, text=True, timeout=20, check=True)
        driver = answer.stdout.partition("\n")[0]
    except (OSError, subprocess.SubprocessError):
        driver = "none that nvidia-smi reports"
    build = f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA"
    return f"{driver}; torch is built {build}"
