import random

import pytest
import torch

pytest.importorskip("triton")
pytest.importorskip("cuda.bindings")

from motet.kernels.cuda.linear import Fp8Linear
from motet.kernels.hopper import plans
from motet.kernels.hopper.fp8 import HopperFp8Linear, quantised
from motet.kernels.hopper.linear import HopperLinear
from motet.kernels.hopper.plans import Factors, Matrix, TilePlan, VectorPlan
from motet.kernels.reference.linear import Hidden, Linear
from tests.kernels.batches import CUDA, error, lengthy, normal
from tests.kernels.test_linear import KINDS

BF16 = torch.bfloat16


def rounded_rows(x):
    scale = (x.abs().amax(1, keepdim=True) / 448).log2().ceil().exp2()
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def check(rows, columns, depth, fp8, bias=False, residual=False, **options):
    """The twin gets the values that the kernel multiplies, so fp8 has no wider tolerance."""
    weight = normal(columns, depth, dtype=BF16, scale=depth**-0.5)
    weight[:, : depth // 3] *= 0.2  # The blocks of a row then differ in scale.
    weight[1], weight[2, 128:256] = 0, 0
    bias = normal(columns, dtype=BF16) if bias else None
    x = (normal(rows * 2, depth) * normal(rows * 2, 1).exp()).to(BF16)[::2]
    residual = normal(rows * 2, columns, dtype=BF16)[::2] if residual else None
    fused = (HopperFp8Linear if fp8 else HopperLinear)(weight, bias, **options)
    fused.following = fused
    source = Hidden(x, x.float().square().view(rows, 4, -1).sum(2))
    found = fused._launch(source, residual, keep_squares=residual is not None)

    exact = x.float()
    if getattr(fused._plan(x), "factors", None) == Factors.FP8:
        exact = rounded_rows(exact)
    if eps := options.pop("rms_eps", None):
        exact *= (x.float().square().mean(1, keepdim=True) + eps).rsqrt()
    if fp8:
        values, scales = quantised(weight)
        weight = (values.float() * scales[..., None]).flatten(1)
    twin = Linear(weight.float(), None if bias is None else bias.float(), **options)
    expected = twin(exact, residual)
    assert found.values.dtype == (torch.float32 if fused.fp32_out else BF16)
    assert max(map(error, found.values, expected)) < 1e-2
    if found.squares is not None:
        assert error(found.squares.sum(1), expected.square().sum(1)) < 1e-2
    return found


@pytest.mark.parametrize(
    ("shape", "kind", "plan"),
    [
        ((3, 48, 512), "swiglu", VectorPlan(4, 16, 4, pace=10)),
        lengthy((1, 16, 256), "norm", VectorPlan(1, 8, 2)),
        lengthy((7, 24, 256), "gelu", VectorPlan(8, 8, 4)),
        ((5, 72, 200), "norm", TilePlan(Factors.BF16, 8, 1, split=2, stages=2)),
        lengthy((37, 320, 640), "swiglu", TilePlan(Factors.BF16, 32, 2, split=3, stages=2)),
        lengthy((100, 256, 320), "silu", TilePlan(Factors.BF16, 80, 3, stages=2)),
    ],
    ids=str,
)
def test_linear_matches_its_twin(shape, kind, plan, monkeypatch):
    monkeypatch.setattr(plans, "choose", lambda *_: plan)
    found = check(*shape, fp8=False, **KINDS[kind])
    assert (found.squares is not None) == (kind == "silu")


@pytest.mark.parametrize(
    ("shape", "kind", "plan"),
    [
        lengthy((1, 32, 512), "swiglu", VectorPlan(2, 16, 4)),
        lengthy((20, 200, 384), "gelu", TilePlan(Factors.FP8_WEIGHTS, 16, 3, stages=2)),
        lengthy((20, 128, 768), "norm", TilePlan(Factors.FP8, 16, 1, split=2, stages=2)),
    ],
    ids=str,
)
def test_fp8_loses_only_its_rounding(shape, kind, plan, monkeypatch):
    monkeypatch.setattr(plans, "choose", lambda *_: plan)
    check(*shape, fp8=True, **KINDS[kind])


@pytest.mark.skipif(not CUDA, reason="too large for the emulator")
@pytest.mark.parametrize("matrix", [*plans._table(), Matrix(8208, 2560, True)], ids=str)
def test_every_plan_in_the_table_matches_its_twin(matrix):
    """Each step is a row short of the size that its plan was made for."""
    kind = (
        "silu"
        if matrix.columns <= matrix.depth
        else "swiglu"
        if matrix.columns > 5 * matrix.depth
        else "norm"
    )
    for rows in plans._table().get(matrix, (1, 4, 64, 512)):
        check(max(1, rows - 1), *matrix, **KINDS[kind])


def test_an_outlier_costs_only_its_own_block():
    weight = normal(8, 512, scale=1e-3)
    weight[:, 0] = 500
    values, scales = quantised(weight)
    assert error((values.float() * scales[..., None])[:, 1:].flatten(1), weight[:, 128:]) < 0.03


def test_fp8_of_an_odd_size_is_left_to_triton():
    assert type(HopperFp8Linear.build(normal(2, 128), None, None, BF16)) is Fp8Linear
    assert type(HopperFp8Linear.build(normal(8, 128), None, None, BF16)) is HopperFp8Linear


def test_any_fp8_matrix_gets_a_plan_that_the_kernels_can_run():
    draw = random.Random(0).randint
    known = [(matrix, rows) for matrix, sizes in plans._table().items() for rows in sizes]
    drawn = [
        (Matrix(8 * draw(1, 3000), 128 * draw(1, 128), True), draw(1, 2 ** draw(0, 11)))
        for _ in range(500)
    ]
    for matrix, rows in known + drawn:
        match plan := plans.choose(matrix, rows):
            case VectorPlan():
                shapes = {(p.rows, p.columns, p.warps) for p in plans.vector_plans(matrix, rows)}
                assert (plan.rows, plan.columns, plan.warps) in shapes
            case TilePlan():
                assert bool(plan.factors) == matrix.fp8
                assert plan.shared_bytes <= plans.SHARED_BYTES
                assert plan.split <= matrix.depth // 128
                assert plan.stages >= 2
            case None:
                assert not matrix.fp8
