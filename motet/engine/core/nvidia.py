"""Finds out why torch cannot use the NVIDIA GPU that a machine has."""

import ctypes
import os
from pathlib import Path

import torch

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"  # PCI identifiers


def unusable_because(root: Path = Path("/")) -> str | None:
    """Name the cause and the remedy, on a machine where torch sees no GPU.

    The result is None if the machine has no NVIDIA GPU, or the user has hidden them all.
    """
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    in_wsl = (root / "usr/lib/wsl/lib/libcuda.so.1").exists()
    has_device_files = in_wsl or any(root.glob("dev/nvidia[0-9]*"))
    if hidden or not (has_device_files or _on_the_pci_bus(root)):
        return None
    if torch.version.cuda is None:
        return f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch."
    if not has_device_files:
        return (
            "there is no /dev/nvidia0. Install NVIDIA's driver, or give the container the GPU "
            "(docker run --gpus all)."
        )
    if (supported := driver_cuda_version()) is None:
        return (
            "the driver's libcuda.so.1 was not found. Add its folder to LD_LIBRARY_PATH "
            "(/usr/local/nvidia/lib64 on GKE)."
        )
    if supported[0] < int(torch.version.cuda.partition(".")[0]):
        return (
            f"the driver supports CUDA {supported[0]}.{supported[1]}, and torch was built for CUDA "
            f"{torch.version.cuda}. Update the driver, or install a torch for the older CUDA."
        )
    return "CUDA did not start. See whether nvidia-smi works, and check CUDA_VISIBLE_DEVICES."


def driver_cuda_version() -> tuple[int, int] | None:
    """Return the newest CUDA that the installed driver supports, or None without a driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return version.value // 1000, version.value % 1000 // 10


def _on_the_pci_bus(root: Path) -> bool:
    return any(
        (device / "vendor").read_text().startswith(_NVIDIA)
        and (device / "class").read_text().startswith(_DISPLAY_CLASS)
        for device in root.glob("sys/bus/pci/devices/*")
    )
