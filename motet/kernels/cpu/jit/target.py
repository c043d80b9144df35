"""The processor that the kernels are compiled for."""

from dataclasses import dataclass
from functools import cache

from llvmlite import binding


@dataclass(frozen=True)
class Target:
    triple: str
    cpu: str
    features: frozenset[str]
    """LLVM's names of the instruction sets that may be used, such as `avx2` or `dotprod`."""
    width: int = 16
    """The floats in a kernel's vector. LLVM spreads them over two registers, or four on Arm."""

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def reads_float16(self) -> bool:
        """Whether one instruction turns float16 into float32."""
        return self.is_arm or "f16c" in self.features


@cache
def host() -> Target:
    """Describe the processor that this process runs on."""
    features = frozenset(name for name, has in binding.get_host_cpu_features().items() if has)
    width = 32 if "avx512bw" in features else 16
    return Target(binding.get_process_triple(), binding.get_host_cpu_name(), features, width)
