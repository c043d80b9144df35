"""The processor that the kernels are compiled for."""

from dataclasses import dataclass
from functools import cache

import torch
from llvmlite import binding

FEATURES = {
    "avx2": "avx2",
    "fma3": "fma",
    "f16c": "f16c",
    "avx_vnni": "avxvnni",
    "avx512_bw": "avx512bw",
    "avx512_dq": "avx512dq",
    "avx512_vl": "avx512vl",
    "avx512_vnni": "avx512vnni",
    "dot": "dotprod",
    "atomics": "lse",
}
"""The instruction sets that the kernels gain from, with torch's name and LLVM's name for each."""


@dataclass(frozen=True)
class Target:
    triple: str
    features: frozenset[str]
    """LLVM's names of the instruction sets that may be used beyond the architecture's basic one."""
    width: int = 16
    """The floats in a kernel's vector. They fill two registers with AVX2 or AVX-512, else four."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def register_lanes(self) -> int:
        """The floats in one of the processor's own vector registers."""
        return 16 if "avx512bw" in self.features else 8 if "avx2" in self.features else 4

    @property
    def reads_float16(self) -> bool:
        """Whether one instruction turns float16 into float32."""
        return self.is_arm or "f16c" in self.features


@cache
def host() -> Target:
    """Describe the processor that this process runs on."""
    has = torch.cpu.get_capabilities()
    features = frozenset(feature for name, feature in FEATURES.items() if has.get(name))
    return Target(binding.get_process_triple(), features, 32 if "avx512bw" in features else 16)
