"""Every kernel compiles for processors that this machine may not be, with their instructions."""

import importlib
import re

import pytest

from motet.kernels.cpu.jit.compiler import Kernel, machine, optimize
from motet.kernels.cpu.jit.target import Target

pytestmark = pytest.mark.slow

MODULES = ["attention", "conv", "embedding", "linear", "matmul", "sampler", "jit.team"]
KERNELS = {
    kernel.name: kernel
    for module in MODULES
    for kernel in vars(importlib.import_module(f"motet.kernels.cpu.{module}")).values()
    if isinstance(kernel, Kernel)
}
X86, ARM, MAC = "x86_64-unknown-linux-gnu", "aarch64-unknown-linux-gnu", "arm64-apple-darwin"
AVX2 = frozenset({"avx2", "fma", "f16c"})
AVX512 = AVX2 | {"avx512bw", "avx512dq", "avx512vl"}
DOT = frozenset({"dotprod", "lse"})
# Each processor, with an instruction that its int8 matmul must use, and one for float16.
PROCESSORS = {
    "avx-vnni": (Target(X86, AVX2 | {"avxvnni"}), r"vpdpwssd.*ymm", r"vcvtph2ps.*ymm"),
    "avx-512": (Target(X86, AVX512, 32), r"vpmaddwd.*zmm", r"vcvtph2ps.*zmm"),
    "avx-512-vnni": (Target(X86, AVX512 | {"avx512vnni"}, 32), r"vpdpwssd.*zmm", r"vfmadd.*zmm"),
    "arm": (Target(ARM, frozenset()), r"smull", r"fmla"),
    "arm-dot": (Target(ARM, DOT), r"sdot", r"fcvtl"),
    "apple": (Target(MAC, DOT), r"sdot", r"fcvtl"),
}


@pytest.mark.parametrize("name", PROCESSORS)
def test_the_kernels_compile(name):
    target, for_int8, for_float16 = PROCESSORS[name]
    assembly = {
        name: machine(target).emit_assembly(optimize(kernel.trace(target), target))
        for name, kernel in KERNELS.items()
    }
    assert re.search(for_int8, assembly["matmul_int8"])
    assert re.search(for_float16, assembly["matmul_float16"])
    # The process has the C library, but need not have the compiler's own helper functions.
    assert not re.search(r"\b(callq?|bl)\s+_?__\w+", "".join(assembly.values()))
