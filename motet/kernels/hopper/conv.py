"""Implements `Conv` and `ResidualUnit` on Hopper. The Triton kernels keep the small calls."""

from functools import cached_property

from torch import Tensor

from motet.kernels.cuda.conv import TritonConv, TritonResidualUnit, empty_result
from motet.kernels.cuda.history import renew_history
from motet.kernels.hopper import narrow_conv, wide_conv
from motet.kernels.hopper.narrow_conv import NarrowConv
from motet.kernels.reference.conv import Signal
from motet.kernels.rows import Frames


class HopperConv(TritonConv):
    @cached_property
    def _narrow(self) -> NarrowConv | None:
        return NarrowConv(self) if narrow_conv.suits(self) else None

    def __call__(self, x: Tensor, frames: Frames, residual: Tensor | None = None) -> Signal:
        x = x.contiguous()
        if self._narrow and self._narrow.is_worth(frames) and residual is None:
            self._narrow.run(x, frames, result := empty_result(self, x))
        elif wide_conv.suits(self) and (tile := wide_conv.tile_for(len(x), len(self.weight))):
            wide_conv.run(self, tile, x, frames, result := empty_result(self, x), residual)
        else:
            return super().__call__(x, frames, residual)
        renew_history(self, x, frames)
        return result


class HopperResidualUnit(TritonResidualUnit):
    """A narrow unit is one kernel, which also reads the residual from the delay's history."""

    @cached_property
    def _narrow(self) -> NarrowConv | None:
        return NarrowConv(self.first, self.second) if narrow_conv.suits(self.first) else None

    def __call__(self, x: Signal, frames: Frames) -> Signal:
        if not (self._narrow and self._narrow.is_worth(frames)):
            return super().__call__(x, frames)
        assert x.raw is not None
        result = empty_result(self.second, x.out)
        self._narrow.run(x.out, frames, result, x.raw, self.delay)
        renew_history(self.first, x.out, frames)
        if self.delay:
            renew_history(self.delay, x.raw, frames)
        return result
