"""Launches Triton kernels so that each one starts while the one before it still runs.

From Hopper on, every launch is a programmatic dependent launch. Until `await_inputs`, any number of
earlier kernels may be unfinished, so a kernel may read only what was written before the last
`barrier`: weights, and the batch's description (`Rows`, `SamplingBatch`). It may `prefetch`
anything.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from threading import Event, Thread
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.runtime.cache import triton_key

from motet.kernels.cuda.chips import chip
from motet.kernels.suite import KernelError

_only_compile = ContextVar("only_compile", default=False)


def launch(kernel: Any, grid: tuple[int, ...], *args: object, **options: object) -> None:
    overlap, ahead = chip().overlaps, compiling_ahead()
    try:
        variant = kernel.run(
            *args, grid=grid, warmup=ahead, PDL=overlap, launch_pdl=overlap, **options
        )
    except triton.OutOfResources as error:
        raise KernelError(f"a kernel needs more {error.name} than the GPU has") from error
    if ahead and isinstance(variant, triton.FutureKernel):
        # Enter the variant in the kernel's table now, as Triton 3.7 does. Triton 3.6 would hash
        # it again at every launch until the block ends, which takes several times as long.
        variant.finalize_compile(variant)


@contextmanager
def compile_ahead(threads: int | None = None) -> Iterator[None]:
    """Compile and load the kernels that the block launches, in parallel, and do not run them.

    The threads begin when the block ends. Triton's front end holds the GIL, so beside them each
    torch operation in the block would wait for it, and they would soon run out of work.
    """
    listed = Event()
    pool = _Compilers(threads or os.cpu_count(), initializer=listed.wait)
    with pool, ExitStack() as compiling:
        compiling.callback(_only_compile.reset, _only_compile.set(True))
        compiling.enter_context(triton.AsyncCompileMode(pool))
        compiling.callback(listed.set)
        yield
        try:
            compiling.close()  # Waits for the compilations, and raises the first one's failure.
        except Exception as error:
            pool.shutdown(cancel_futures=True)
            raise KernelError(f"Triton cannot compile a kernel ({_summary(error)})") from error


def compiling_ahead() -> bool:
    return _only_compile.get()


def hash_triton_in_background() -> None:
    """Start on the key of Triton's cache. It hashes the whole compiler, in about half a second."""
    Thread(target=triton_key).start()


class _Compilers(ThreadPoolExecutor):
    """Runs Triton's compilations, and loads each kernel on the thread that compiled it.

    Triton would load it at its first launch, one kernel at a time. Version 3.6 runs the C compiler
    then, to build a launcher.
    """

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        def compile_and_load() -> Any:
            kernel = fn(*args, **kwargs)
            if torch.cuda.is_initialized():  # Compiling needs no GPU, but loading does.
                with suppress(triton.OutOfResources):  # Its launch will raise this again.
                    kernel[1, 1, 1]  # Giving it a grid loads it, and launches nothing.
            return kernel

        return super().submit(compile_and_load)


def _summary(error: Exception) -> str:
    """Return the last line of a compiler's message, which can be pages long."""
    return str(error).strip().rpartition("\n")[2][:200] or type(error).__name__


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
