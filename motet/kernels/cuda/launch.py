"""Launches Triton kernels so that each one starts while the one before it still runs.

From Hopper on, every launch is a programmatic dependent launch. Until `await_inputs`, any number of
earlier kernels may be unfinished, so a kernel may read only what was written before the last
`barrier`: weights, and the batch's description (`Rows`, `SamplingBatch`). It may `prefetch`
anything.
"""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from motet.kernels.cuda.chips import chip
from motet.kernels.suite import KernelError

_only_compile = ContextVar("only_compile", default=False)


def launch(kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> None:
    overlap = chip().overlaps
    try:
        kernel.run(
            *args, grid=grid, warmup=_only_compile.get(), PDL=overlap, launch_pdl=overlap, **options
        )
    except triton.OutOfResources as error:
        raise KernelError(f"a kernel needs more {error.name} than the GPU has") from error


@contextmanager
def compile_ahead(threads: int | None = None) -> Iterator[None]:
    """Compile the kernels that the block launches, in parallel, and do not run them."""
    token = _only_compile.set(True)
    try:
        with ThreadPoolExecutor(threads or os.cpu_count()) as pool, ExitStack() as compiling:
            compiling.enter_context(triton.AsyncCompileMode(pool))
            yield
            try:
                compiling.close()  # Waits for the compilations, and raises the first one's failure.
            except Exception as error:
                pool.shutdown(cancel_futures=True)
                raise KernelError(f"Triton cannot compile a kernel ({_summary(error)})") from error
    finally:
        _only_compile.reset(token)


def _summary(error: Exception) -> str:
    """Return the last line of a compiler's message, which can be pages long."""
    return str(error).strip().rpartition("\n")[2][:200] or type(error).__name__


def compiling_ahead() -> bool:
    return _only_compile.get()


@triton.jit
def release_next(PDL: tl.constexpr) -> None:
    """Let the next kernel start, once every program of this one has come here or has ended."""
    if PDL:
        gdc_launch_dependents()


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Wait until all earlier kernels have ended and their writes can be seen."""
    if PDL:
        gdc_wait()


@triton.jit
def barrier(PDL: tl.constexpr) -> None:
    """Wait as `await_inputs` does, and keep all later kernels from starting before that."""
    await_inputs(PDL)
    release_next(PDL)


@triton.jit
def prefetch(start: tl.tensor, count: tl.tensor) -> None:
    """Start to load `count` elements into L2. Their size must be a multiple of 16 bytes."""
    tl.inline_asm_elementwise(
        """{ .reg .pred p; mov.u32 $0, %tid.x; setp.eq.s32 p, $0, 0; setp.gt.and.s32 p, $2, 0, p;
        @p cp.async.bulk.prefetch.L2.global [$1], $2; }""",
        "=&r,l,r",
        [start, count * (start.dtype.element_ty.primitive_bitwidth // 8)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def pause(cycles: tl.tensor) -> None:
    """Do nothing for this many clock cycles."""
    tl.inline_asm_elementwise(
        """{ .reg .pred p; .reg .u32 t; mov.u32 $0, %clock;
        AGAIN: mov.u32 t, %clock; sub.u32 t, t, $0; setp.lt.s32 p, t, $1;
        @p nanosleep.u32 20; @p bra AGAIN; }""",
        "=&r,r",
        [cycles],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def computed(values: tl.tensor, PDL: tl.constexpr) -> tl.tensor:
    """Force these float32 `values` to be computed here, and not later at their first use."""
    if PDL:
        values = tl.inline_asm_elementwise(
            "mov.f32 $0, $1;", "=f,f", [values], tl.float32, is_pure=False, pack=1
        )
        pause(0)
    return values
