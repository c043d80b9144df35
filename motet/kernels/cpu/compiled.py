"""The kernels for CPUs, as a set. Importing this imports llvmlite."""

from motet.kernels.cpu.attention import CompiledAttention
from motet.kernels.cpu.conv import CompiledConv, CompiledDepthwiseConv
from motet.kernels.cpu.embedding import CompiledEmbedding
from motet.kernels.cpu.jit.program import CompiledReplay
from motet.kernels.cpu.linear import CompiledLinear, Int8Linear
from motet.kernels.cpu.sampler import CompiledSampler
from motet.kernels.suite import Kernels


def compiled(int8: bool = False) -> Kernels:
    """Give the CPU kernels. They take and give float32, even when `int8` rounds the weights."""
    return Kernels(
        linear=Int8Linear if int8 else CompiledLinear,
        embedding=CompiledEmbedding,
        attention=CompiledAttention,
        conv=CompiledConv,
        depthwise_conv=CompiledDepthwiseConv,
        sampler=CompiledSampler,
        replay=CompiledReplay,
    )
