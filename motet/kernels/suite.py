"""Which implementation of each operation a model is built from."""

from dataclasses import dataclass

from motet.kernels.reference.attention import Attention
from motet.kernels.reference.bookkeeping import Bookkeeping
from motet.kernels.reference.conv import Conv, DepthwiseConv, ResidualUnit
from motet.kernels.reference.embedding import Embedding
from motet.kernels.reference.linear import Linear
from motet.kernels.reference.norm import Norm
from motet.kernels.reference.replay import Replay
from motet.kernels.reference.sampler import Sampler


class KernelError(Exception):
    """The fast kernels cannot run on this machine. The message is a clause that says why."""


@dataclass(frozen=True)
class Kernels:
    """The defaults are the reference kernels, in plain torch."""

    linear: type[Linear] = Linear
    norm: type[Norm] = Norm
    embedding: type[Embedding] = Embedding
    attention: type[Attention] = Attention
    conv: type[Conv] = Conv
    depthwise_conv: type[DepthwiseConv] = DepthwiseConv
    residual_unit: type[ResidualUnit] = ResidualUnit
    sampler: type[Sampler] = Sampler
    bookkeeping: type[Bookkeeping] = Bookkeeping
    replay: type[Replay] = Replay
    page_size: int = 8
    """Small, so that the eight or nine rows that open every Qwen prompt fill a shared page."""
