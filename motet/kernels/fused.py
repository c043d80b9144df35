"""The kernels for CUDA. Importing this imports Triton."""

from typing import Literal

from motet.errors import StartupError
from motet.kernels.attention_triton import TritonAttention
from motet.kernels.conv_triton import TritonConv, TritonDepthwiseConv, TritonResidualUnit
from motet.kernels.embedding_triton import TritonEmbedding
from motet.kernels.launch import chip
from motet.kernels.linear_triton import Fp8Linear, TritonLinear
from motet.kernels.sampler_triton import TritonSampler
from motet.kernels.suite import Kernels


def fused(
    quantize: Literal["none", "fp8"] = "none", attention: Literal["auto", "flash"] = "auto"
) -> Kernels:
    if quantize == "fp8" and 0 < chip().capability < 89:
        raise StartupError("--quantize fp8 needs an Ada or Hopper GPU, or a later one.")
    return Kernels(
        linear=Fp8Linear if quantize == "fp8" else TritonLinear,
        embedding=TritonEmbedding,
        attention=TritonAttention,
        conv=TritonConv,
        depthwise_conv=TritonDepthwiseConv,
        residual_unit=TritonResidualUnit,
        sampler=TritonSampler,
        graphable=True,
    )
