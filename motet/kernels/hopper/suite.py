"""Collects the kernels for Hopper. Importing this module imports NVRTC's bindings."""

from dataclasses import replace

from motet.kernels.hopper.attention import HopperAttention
from motet.kernels.hopper.conv import HopperConv, HopperResidualUnit
from motet.kernels.hopper.fp8 import HopperFp8Linear
from motet.kernels.hopper.linear import HopperLinear
from motet.kernels.suite import Kernels


def for_hopper(kernels: Kernels, fp8: bool) -> Kernels:
    return replace(
        kernels,
        linear=HopperFp8Linear if fp8 else HopperLinear,
        attention=HopperAttention,
        conv=HopperConv,
        residual_unit=HopperResidualUnit,
    )
