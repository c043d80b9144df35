import pytest
import torch

pytest.importorskip("triton")

from motet.kernels.cuda import matmul, tiles
from motet.kernels.cuda.embedding import TritonEmbedding
from motet.kernels.cuda.linear import TritonLinear
from motet.kernels.cuda.tiles import Tile
from motet.kernels.reference.embedding import Embedding
from motet.kernels.reference.linear import Hidden, Linear
from tests.kernels.batches import CUDA, assert_close, ints, lengthy, normal

KINDS = {
    "plain": {},
    "norm": {"rms_eps": 1e-6, "fp32_out": True},
    "swiglu": {"rms_eps": 1e-6, "activation": "swiglu", "bias": True},
    "gelu": {"activation": "gelu", "bias": True, "residual": True},
    "silu": {"activation": "silu", "residual": True},
}


def check(rows, columns, depth, dtype, bias=False, residual=False, kind=TritonLinear, **options):
    weight = normal(columns, depth, dtype=dtype, scale=depth**-0.5)
    bias = normal(columns, dtype=dtype) if bias else None
    x = normal(rows * 2, depth, dtype=dtype, scale=3)[::2]
    residual = normal(rows * 2, columns, dtype=dtype)[::2] if residual else None
    twin = Linear(weight.float(), None if bias is None else bias.float(), **options)
    fused = kind(weight, bias, **options)
    fused.following = kind(weight)
    found = fused(x, residual)
    assert found.dtype == (torch.float32 if fused.fp32_out else dtype)
    assert_close(found, twin(x.float(), residual), dtype)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    "shape", [(1, 2, 2), (3, 12, 40), lengthy((1, 34, 600)), lengthy((37, 70, 64))], ids=str
)
def test_linear_matches_its_twin(shape, kind, dtype):
    check(*shape, dtype, **KINDS[kind])


@pytest.mark.parametrize(("shape", "kind"), [((1, 2, 2), "gelu"), ((19, 18, 100), "swiglu")])
def test_weights_held_in_registers_match_the_twin(shape, kind, dtype, monkeypatch):
    monkeypatch.setattr(tiles, "linear_tile", lambda *_: Tile(16, 16, 64, 2, kernel="resident"))
    check(*shape, dtype, **KINDS[kind])


def test_two_rows_without_tensor_cores_match_the_twin(dtype):
    check(2, 6, 2100, dtype, **KINDS["swiglu"])


@pytest.mark.skipif(not CUDA, reason="too large for the interpreter")
@pytest.mark.parametrize("rows", [1, 2, 7, 16, 30, 64, 100, 250, 513])
@pytest.mark.parametrize(
    ("columns", "depth", "kind"),
    [(4096, 1024, "norm"), (1024, 3072, "silu"), (19456, 2560, "swiglu"), (2560, 9728, "silu")],
)
def test_linear_matches_its_twin_at_full_size(rows, columns, depth, kind):
    check(rows, columns, depth, torch.bfloat16, **KINDS[kind])


@pytest.mark.parametrize(
    ("rows", "width"),
    [(5, 70), *[(n, w) for n in (30, 64, 250, 513) for w in (1024, 2560) if CUDA]],
)
def test_a_norm_uses_the_squares_that_came_with_its_input(rows, width, dtype, monkeypatch):
    weights = [normal(width, width, dtype=dtype, scale=width**-0.5) for _ in range(2)]
    x = normal(rows, width, dtype=dtype) * torch.arange(1, rows + 1).to(weights[0])[:, None]
    if not CUDA:
        monkeypatch.setattr(tiles, "linear_tile", lambda *_: tiles.FLOAT32)
    hidden = TritonLinear(weights[0]).add_to(Hidden(x), x)
    monkeypatch.delattr(matmul, "sum_squares")
    found = TritonLinear(weights[1], rms_eps=1e-6).read(hidden)
    assert_close(found, Linear(weights[1].float(), rms_eps=1e-6)(hidden.values.float()), dtype)


@pytest.mark.parametrize("width", [2, 300])
def test_embedding_sums_the_ids_that_are_not_negative(width, dtype):
    tables = [normal(size, width, dtype=dtype) for size in (5, 34, 2)]
    ids = ints([[9, 4, 33, 1], [9, -1, 0, -3], [9, -1, -1, -1], [9, 0, -1, 0]])[:, 1:]
    twin = Embedding([table.float() for table in tables])
    assert_close(TritonEmbedding(tables)(ids), twin(ids), dtype)
