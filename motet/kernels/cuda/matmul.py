"""Holds the three matmul kernels of `TritonLinear`: for one row, for a few, and for many.

They share one epilogue. The RMS norm is applied there, as a scale on each row's result, so the
matmul does not wait for it. `ends` holds the epilogue's arguments: (out, scale, bias, eps,
residual, the residual's stride), with None for each that is absent.
"""

import triton
import triton.language as tl

from motet.kernels.cuda.launch import await_inputs, pause, prefetch, release_next


@triton.jit
def _cells(
    m: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    ends: tl.tuple,
    BN: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tl.tuple:
    """Return the output pointers, the mask and the residual for rows `m` and BN weight rows.

    The residual is loaded before the matmul, which hides its latency.
    """
    FOLD: tl.constexpr = 2 if ACTIVATION == "swiglu" else 1
    n = first // FOLD + tl.arange(0, BN // FOLD)[None, :]
    inside = (m[:, None] < rows) & (n < columns // FOLD)
    addend = 0.0 if ends[4] is None else tl.load(ends[4] + m[:, None] * ends[5] + n, inside)
    return ends[0] + m[:, None] * (columns // FOLD) + n, inside, addend


@triton.jit
def _finish(
    y: tl.tensor,
    squares: tl.tensor,
    first: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    cells: tl.tuple,
    ends: tl.tuple,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """Apply the epilogue and store the result. Return it too, with zeros outside the mask."""
    scale, bias, eps = ends[1], ends[2], ends[3]
    n = first + tl.arange(0, y.shape[1])[None, :]
    if eps is not None:
        y *= tl.rsqrt(squares / depth + eps)[:, None]
    if scale is not None:
        y *= tl.load(scale + n, n < columns)
    if bias is not None:
        y += tl.load(bias + n, n < columns).to(tl.float32)
    if ACTIVATION == "swiglu":
        gate, up = y.reshape(y.shape[0], y.shape[1] // 2, 2).split()
        y = gate * tl.sigmoid(gate) * up
    elif ACTIVATION == "silu":
        y *= tl.sigmoid(y)
    elif ACTIVATION == "gelu":
        y *= 0.5 + 0.5 * tl.erf(y * 0.7071067811865476)
    out, inside, addend = cells
    if ends[4] is not None:
        y += addend.to(tl.float32)
    y = y.to(out.dtype.element_ty)
    tl.store(out, y, inside)
    return tl.where(inside, y.to(tl.float32), 0.0)


@triton.jit
def _take_turn(cycles: tl.tensor, PDL: tl.constexpr) -> None:
    """Spread the programs' weight loads over `cycles`, and let the next kernel's loads follow.

    If all the weights were requested at once, they would delay the running kernel's inputs.
    """
    LAUNCH_CYCLES: tl.constexpr = 2000  # from `release_next` until the next kernel runs
    if PDL:
        due = tl.program_id(1) * cycles // tl.num_programs(1)
        if due > LAUNCH_CYCLES:
            pause(due - LAUNCH_CYCLES)
        release_next(PDL)
        if due > 0:
            pause(tl.minimum(due, LAUNCH_CYCLES))


@triton.jit(do_not_specialize=["rows", "cycles"])
def vector(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    ends: tl.tuple,
    rows: tl.tensor,
    cycles: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiply one or two rows. Each program loads BN weight rows while earlier kernels run."""
    _take_turn(cycles, PDL)
    first = tl.program_id(1) * BN
    n = first + tl.arange(0, BN)[:, None]
    if COLUMNS % BN:
        n = tl.minimum(n, COLUMNS - 1)
    k = tl.arange(0, BK)[None, :]
    held: tl.tuple = ()
    for start in tl.static_range(0, DEPTH, BK):
        where = weight + n * DEPTH + start + k
        held += (tl.load(where, start + k < DEPTH, 0.0, eviction_policy="evict_first"),)
    await_inputs(PDL)

    m = tl.arange(0, BM)
    cells = _cells(m, first, rows, COLUMNS, ends, BN, ACTIVATION)
    inputs: tl.tuple = ()
    for row in tl.static_range(BM):
        for start in tl.static_range(0, DEPTH, BK):
            inputs += (tl.load(x + row * x_stride + start + k, start + k < DEPTH, 0.0),)
    y, squares = tl.zeros((BM, BN), tl.float32), tl.zeros((BM,), tl.float32)
    for row in tl.static_range(BM):
        sums, own = tl.zeros((BN, BK // 8), tl.float32), tl.zeros((1, BK), tl.float32)
        for i in tl.static_range(len(held)):
            part = inputs[row * len(held) + i].to(tl.float32)
            sums += tl.sum((held[i].to(tl.float32) * part).reshape(BN, BK // 8, 8), 2)
            own += part * part
        y = tl.where(m[:, None] == row, tl.sum(sums, 1)[None, :], y)
        squares = tl.where(m == row, tl.sum(own), squares)
    _finish(y, squares, first, COLUMNS, DEPTH, cells, ends, ACTIVATION)


@triton.jit
def _fragments(
    matrix: tl.tensor,
    stride: tl.tensor,
    first: tl.tensor,
    rows: tl.tensor,
    start: tl.tensor,
    DEPTH: tl.constexpr,
    COUNT: tl.constexpr,
    BK: tl.constexpr,
    POLICY: tl.constexpr,
) -> tl.tensor:
    """Load COUNT rows from `first` as [warps, COUNT, 32]. Each warp gets 32 of a row's BK values.

    A thread reads 16 adjacent bytes, and treats them as the values that a tensor core expects from
    it. That reorders both factors in the same way, so neither has to pass through shared memory.
    """
    thread = tl.arange(0, COUNT * BK // 8)[:, None]
    row = first + thread // BK * 8 + thread // 4 % 8
    k = start + thread % BK // 32 * 32 + thread % 4 * 8 + tl.arange(0, 8)[None, :]
    inside = (row < rows) & (k < DEPTH) if DEPTH % BK else row < rows
    found = tl.load(matrix + row * stride + k, inside, 0.0, eviction_policy=POLICY)
    found = found.reshape(COUNT // 8, BK // 32, 8, 4, 4, 2).permute(1, 0, 2, 4, 3, 5)
    return found.reshape(BK // 32, COUNT, 32)


@triton.jit(do_not_specialize=["rows", "cycles"])
def resident(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    ends: tl.tuple,
    rows: tl.tensor,
    cycles: tl.tensor,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiply as `vector` does, on tensor cores. Each warp sums over a part of the inputs."""
    _take_turn(cycles, PDL)
    top, first = tl.program_id(0) * BM, tl.program_id(1) * BN
    held: tl.tuple = ()
    for start in tl.static_range(0, DEPTH, BK):
        held += (_fragments(weight, DEPTH, first, COLUMNS, start, DEPTH, BN, BK, "evict_first"),)
    await_inputs(PDL)

    m = top + tl.arange(0, BM)
    cells = _cells(m, first, rows, COLUMNS, ends, BN, ACTIVATION)
    inputs: tl.tuple = ()
    for start in tl.static_range(0, DEPTH, BK):
        inputs += (_fragments(x, x_stride, top, rows, start, DEPTH, BM, BK, ""),)
    if PDL:
        pause(0)  # otherwise the assembler saves registers by waiting for each load in turn
    y, gram = tl.zeros((BK // 32, BM, BN), tl.float32), tl.zeros((BK // 32, BM, BM), tl.float32)
    for i in tl.static_range(len(held)):
        a = inputs[i]
        y = tl.dot(a, held[i].to(a.dtype).permute(0, 2, 1), y, input_precision="ieee")
        gram = tl.dot(a, a.permute(0, 2, 1), gram, input_precision="ieee")
    squares = tl.sum(tl.sum(tl.where((m[:, None] == m[None, :])[None], gram, 0.0), 2), 0)
    _finish(tl.sum(y, 0), squares, first, COLUMNS, DEPTH, cells, ends, ACTIVATION)


@triton.jit(do_not_specialize=["rows", "share", "during", "after"])
def tiled(
    x: tl.tensor,
    x_stride: tl.tensor,
    weight: tl.tensor,
    ends: tl.tuple,
    x_blocks: tl.tensor_descriptor,
    weight_blocks: tl.tensor_descriptor,
    x_squares: tl.tensor,
    out_squares: tl.tensor,
    following: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    share: tl.tensor,
    during: tl.tensor,
    after: tl.tensor,
    PARTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BM: tl.constexpr,
    BN: tl.constexpr,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Multiply through a pipeline in shared memory. TMA fills it if `*_blocks` are given.

    `x_squares` [rows, PARTS] adds up to each row's sum of squares. `out_squares` is that of the
    result, with a part from each program, so that the next norm need not read its input twice.

    Of its `share` of the `following` weights, a program asks L2 for `during` elements in each turn
    of the pipeline, and for `after` more at the end.
    """
    release_next(PDL)
    top, first = tl.program_id(0) * BM, tl.program_id(1) * BN
    if x_blocks is not None:  # TMA is slow to fill in rows that do not exist
        top = tl.minimum(top, rows - BM)
    if following is not None:
        mine = following + (tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)) * share
    await_inputs(PDL)

    m, n, k = top + tl.arange(0, BM), first + tl.arange(0, BN), tl.arange(0, BK)
    cells = _cells(m, first, rows, columns, ends, BN, ACTIVATION)
    part = tl.arange(0, triton.next_power_of_2(PARTS))[None, :]
    if x_squares is not None:
        known = (m < rows)[:, None] & (part < PARTS)
        parts = tl.load(x_squares + m[:, None] * PARTS + part, known, 0.0)
    xs, ws = x + m[:, None] * x_stride + k[None, :], weight + n[None, :] * depth + k[:, None]
    y = tl.zeros((BM, BN), tl.float32)
    for start in range(0, depth, BK):
        if x_blocks is not None:
            a = x_blocks.load([top, start])
        else:
            a = tl.load(xs + start, (m < rows)[:, None] & (start + k < depth)[None, :], 0.0)
        if weight_blocks is not None:
            b = weight_blocks.load([first, start]).T
        else:
            b = tl.load(ws + start, (start + k < depth)[:, None] & (n < columns)[None, :], 0.0)
        y = tl.dot(a, b.to(a.dtype), y, input_precision="ieee")
        if following is not None:
            prefetch(mine + start // BK * during, during)
    if following is not None:
        prefetch(mine + tl.cdiv(depth, BK) * during, after)
    squares = None if x_squares is None else tl.sum(parts, 1)
    y = _finish(y, squares, first, columns, depth, cells, ends, ACTIVATION)
    if out_squares is not None:
        tl.store(
            out_squares + m * tl.num_programs(1) + tl.program_id(1), tl.sum(y * y, 1), m < rows
        )


@triton.jit
def sum_squares(
    x: tl.tensor,
    x_stride: tl.tensor,
    out: tl.tensor,
    depth: tl.tensor,
    BK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    release_next(PDL)
    await_inputs(PDL)
    k = tl.arange(0, BK)
    row = tl.load(x + tl.program_id(0) * x_stride + k, k < depth, 0.0).to(tl.float32)
    tl.store(out + tl.program_id(0), tl.sum(row * row))
