"""Implements `Norm` in Triton. Unlike torch's kernel, it lets the next matmul start early."""

import triton
import triton.language as tl
from torch import Tensor

from motet.kernels.cuda.launch import await_inputs, launch, release_next
from motet.kernels.reference.norm import Norm


@triton.jit
def _norm(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    eps: tl.tensor,
    out: tl.tensor,
    WIDTH: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    row, d = tl.program_id(0), tl.arange(0, triton.next_power_of_2(WIDTH))
    inside = d < WIDTH
    gain = tl.load(weight + d, inside).to(tl.float32)
    shift = 0.0 if bias is None else tl.load(bias + d, inside).to(tl.float32)
    await_inputs(PDL)
    values = tl.load(x + row * x_stride + d, inside, 0.0).to(tl.float32)
    if bias is not None:
        values = tl.where(inside, values - tl.sum(values) / WIDTH, 0.0)
    scale = tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + row * WIDTH + d, values * scale * gain + shift, inside)


class TritonNorm(Norm):
    def __call__(self, x: Tensor) -> Tensor:
        out = x.new_empty(x.shape)
        launch(_norm, (len(x),), x, x.stride(0), self.weight, self.bias, self.eps, out, x.shape[1])
        return out
