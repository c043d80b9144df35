"""Times the Hopper matmuls' plans in whole decoder layers, and prints the best as CSV rows.

python benchmarks/tune_matmuls.py qwen-1.7b --weights fp8 >> motet/kernels/hopper/h100.csv
"""

import argparse
import sys
from contextlib import contextmanager
from dataclasses import astuple, replace
from itertools import product
from math import ceil, prod
from unittest.mock import patch

import torch

from benchmarks.kernels import RandomWeights, captured, milliseconds, noise
from motet.kernels.cuda.fused import fused
from motet.kernels.cuda.launch import compile_ahead
from motet.kernels.hopper import plans
from motet.kernels.hopper.plans import Factors, Matrix, TilePlan, VectorPlan
from motet.kernels.reference.linear import Hidden
from motet.kernels.rows import Rows
from motet.models.layers.decoder import Decoder, DecoderConfig
from motet.models.placement import Placement

# Hidden size, MLP width, heads, context, and enough layers not to fit in L2.
DECODERS = {
    "qwen-predictor": (1024, 3072, 16, 8, 5),  # Qwen 0.6B's talker has the same matrices.
    "qwen-1.7b": (2048, 6144, 16, 39, 4),
    "higgs": (2560, 9728, 32, 80, 3),
    "moss": (4096, 12288, 32, 125, 2),
}
ROWS = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 320, 384, 448, 512, 640, 768, 1024)
HEIGHTS = (8, 16, 32, 64, 80, 96, 112, 128, 160, 176, 192, 224, 256)
SMS = 132
NOISE = 0.005
"""A change must gain this share of a layer's time."""


class Noise(RandomWeights):
    """Weights of any name and shape."""

    def __init__(self):
        self.device = torch.device("cuda")

    def under(self, name):
        return self

    def take(self, name, *shape, dtype=torch.float32):
        matrix = torch.randn(shape, device=self.device) * shape[-1] ** -0.5
        return (matrix if len(shape) == 2 else torch.ones_like(matrix)).to(dtype)


def matrices_of(name, fp8):
    hidden, mlp, heads, *_ = DECODERS[name]
    sizes = (128 * heads + 2048, hidden), (hidden, 128 * heads), (2 * mlp, hidden), (hidden, mlp)
    return [Matrix(*size, fp8) for size in sizes]


def tile_plans(matrix, rows):
    """List the plans that keep most of the GPU busy, the busiest first."""
    kinds = [Factors.BF16]
    if matrix.fp8:
        kinds = [Factors.FP8_WEIGHTS] * (rows <= 192) + [Factors.FP8] * (rows >= 64)
    heights = [n for n in HEIGHTS if min(rows // 2, 64) <= n <= max(rows, 8)]
    found = []
    for factors, height, groups, split in product(kinds, heights, (1, 2, 3), (1, 2, 3, 4, 6, 8)):
        plan = TilePlan(factors, height, groups, split)
        blocks = prod(plan.blocks(rows, matrix.columns))
        too_tall = groups == 3 and height > (64 if factors == Factors.FP8_WEIGHTS else 192)
        if too_tall or matrix.depth < 256 * split or (split > 4 and height > 64):
            continue
        if blocks > SMS and (
            split > (2 if rows <= 64 else 1) or (rows > 128 and height * groups < 128)
        ):
            continue
        busy = rows * matrix.columns * split / (height * 64 * groups * SMS * ceil(blocks / SMS))
        for room in (plans.HALF_SHARED_BYTES, plans.SHARED_BYTES)[2 - plan.resident :]:
            full = plan.filling(room, matrix.depth)
            if full.shared_bytes <= room and full.stages >= min(
                3 - matrix.fp8, full.turns(matrix.depth)
            ):
                found.append((busy, full))
    busiest = max(busy for busy, _ in found)
    least = busiest * (0.48 if rows <= 128 else 0.72)
    return list(dict.fromkeys(p for busy, p in sorted(found, key=lambda f: -f[0]) if busy >= least))


def vector_plans(matrix, rows):
    found = plans.vector_plans(matrix, rows) if rows <= 8 else ()
    return [
        p
        for p in found
        if p.columns * matrix.depth >= 2048 * p.warps and matrix.columns >= 100 * p.columns
    ]


def pacings(plan):
    """List groups of changes to when a plan loads what."""
    if isinstance(plan, VectorPlan):
        yield [{"pace": pace} for pace in (0, 1300, 1600, 2000, 2800)]
        yield [{"ahead_mb": size} for size in (0, 4, 8)]
        yield [{"lead": lead} for lead in (1000, 2000)]
    elif plan:
        fetches = [(0, False), *product((4, 8, 16), (False, True))]
        yield [{"ahead_mb": size, "fetches_early": early} for size, early in fetches]
        yield [{"releases_early": early} for early in (False, True)]


def layers_of(decoder, placement, rows, context):
    """Return a function that runs the layers for a decoding step."""
    ints, config = {"dtype": torch.int32, "device": placement.device}, decoder.config
    own, pages = torch.arange(rows, **ints), context // 8 + 1
    table = torch.randperm(rows * pages, **ints).view(rows, pages) if context > 16 else None
    where = Rows(slots=own, positions=torch.full_like(own, context), table=table, distinct=True)
    shape = (
        (rows, *config.page_shape(16)) if table is None else (rows * pages, *config.page_shape(8))
    )
    cache, x = noise((config.layers, *shape), placement), noise((rows, config.hidden), placement)
    first = Hidden(x, x.float().square().view(rows, -1, 64).sum(2))

    def run():
        hidden = first
        for layer, pages in zip(decoder.layers, cache, strict=True):
            hidden = layer(hidden, where, pages)
        return hidden.values

    return run


@contextmanager
def using(choice):
    with patch.object(plans, "choose", lambda matrix, rows: choice[matrix]):
        yield


def time_of(run, choice):
    with using(choice):
        return milliseconds(captured(run), repeats=3)


def descend(run, choice, candidates):
    """Improve one matrix's plan at a time: first its blocks, then its pacing, and then again."""
    best = time_of(run, choice)

    def attempt(matrix, options):
        nonlocal best, choice
        trials = [choice | {matrix: option} for option in options if option != choice[matrix]]
        for time, trial in sorted(((time_of(run, t), t) for t in trials), key=lambda t: t[0])[:1]:
            if time < best * (1 - NOISE):
                best, choice = max(time, time_of(run, trial)), trial

    for matrix, options in candidates.items():
        attempt(matrix, options)
    for matrix in candidates:
        for changes in pacings(choice[matrix]):
            attempt(matrix, [replace(choice[matrix], **change) for change in changes])
    for matrix, options in candidates.items():
        kept = choice[matrix]
        timing = {name: getattr(kept, name) for c in pacings(kept) for name in c[0]}
        attempt(
            matrix, [replace(o, **timing) if o and type(o) is type(kept) else o for o in options]
        )
    return best, choice


def starts(matrices, rows):
    """Yield a first choice for each kernel, with the plans that each matrix may then try."""
    triton = [] if matrices[0].fp8 else [None]
    for kind in (vector_plans, tile_plans):
        candidates = {matrix: kind(matrix, rows) + triton for matrix in matrices}
        if any(options and options[0] for options in candidates.values()):
            candidates = {m: options or tile_plans(m, rows) for m, options in candidates.items()}
            yield {matrix: options[0] for matrix, options in candidates.items()}, candidates
        # A step mixes sizes: the predictor's first pass has twice the rows. One tiled matmul would
        # leave the SMs with a small L1 cache, which slows all the `matvec` kernels after it.
        if matrices[0].depth <= 1024 and rows <= 8:
            return


def rehearse(run, matrices, rows):
    for _, candidates in starts(matrices, rows):
        for i in range(max(map(len, candidates.values()))):
            with using(
                {matrix: options[i % len(options)] for matrix, options in candidates.items()}
            ):
                run()


def row_of(matrix, rows, plan):
    kernel = {kind: name for name, kind in plans.KERNELS.items()}.get(type(plan), "triton")
    cells = *matrix[:2], "fp8" if matrix.fp8 else "bf16", rows, kernel
    return ",".join(map(str, (*cells, *(map(int, astuple(plan)) if plan else ()))))


@torch.inference_mode()
def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("decoder", choices=DECODERS)
    parser.add_argument("--weights", choices=["bf16", "fp8"], default="bf16")
    parser.add_argument("--rows", type=int, nargs="*", default=ROWS)
    options = parser.parse_args()

    hidden, mlp, heads, context, layers = DECODERS[options.decoder]
    fp8 = options.weights == "fp8"
    placement = Placement(torch.device("cuda"), torch.bfloat16, fused("fp8" if fp8 else "none"))
    config = DecoderConfig(hidden, mlp, layers, heads, 8, 128, 1e-6, 1e6, positions=256)
    decoder, matrices = Decoder(config, Noise(), placement), matrices_of(options.decoder, fp8)
    runs = {rows: layers_of(decoder, placement, rows, context) for rows in options.rows}
    with compile_ahead():
        for rows, run in runs.items():
            rehearse(run, matrices, rows)
    for rows, run in runs.items():
        results = [descend(run, *start) for start in starts(matrices, rows)]
        time, choice = min(results, key=lambda result: result[0])
        print(f"{rows} rows: {time / layers * 1e3:.1f} µs a layer", file=sys.stderr)
        for matrix, plan in choice.items():
            print(row_of(matrix, rows, plan), flush=True)


if __name__ == "__main__":
    main()
