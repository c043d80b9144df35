"""Runs the CUDA C++ kernels on a CPU, by compiling them against `emulated.h`."""

import ctypes
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from motet.kernels.hopper import nvrtc


@cache
def library(name, constants):
    nvrtc.machine_code(name, constants)  # It must compile for the real GPU too.
    entry = f"""extern "C" __attribute__((visibility("default"))) bool run(u32* sizes, void** all)
        {{ return emulate({name}, MOST_THREADS, sizes, all); }}"""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(shutil.copytree(nvrtc.FOLDER, scratch, dirs_exist_ok=True))
        shutil.copy(Path(__file__).with_name("emulated.h"), folder / "hopper.cuh")
        (folder / "main.cpp").write_text(nvrtc.source_of(name, constants) + entry)
        options = ["-std=c++17", "-O1", "-w", "-fno-strict-aliasing", "-fvisibility=hidden"]
        subprocess.run(["g++", *options, "-shared", "-fPIC", "main.cpp"], cwd=folder, check=True)
        found = ctypes.CDLL(str(folder / "a.out"))
    found.run.restype = ctypes.c_bool
    return found


def tensor_map(*numbers):
    return (ctypes.c_long * 5)(*numbers)


def run(name, constants, grid, pointers):
    sizes = *grid.blocks, grid.threads, grid.shared_bytes, grid.cluster, len(pointers)
    passed = library(name, constants).run((ctypes.c_uint * 7)(*sizes), pointers)
    assert passed, "The kernel hung, or broke a rule of the hardware."
