import pytest
import torch

pytest.importorskip("triton")

from motet.kernels.cuda.attention import TritonAttention
from motet.kernels.cuda.fused import fused
from motet.kernels.reference.attention import Attention, HeadNorm, rope_table
from motet.kernels.rows import Rows
from tests.kernels.batches import CUDA, DEVICE, assert_close, frames_of, ints, lengthy, normal

SPARE = 3
# Each batch lists (slot, length): prefill, a mixture, then decoding.
BATCHES = [[(0, 5), (2, 1)], [(2, 2), (1, 1), (0, 1)], [(1, 1), (0, 1), (2, 1)]]
on_cuda = pytest.mark.skipif(not CUDA, reason="too large for the interpreter")


def check(kind, heads, kv_heads, head_dim, dtype, *, page, paged, norm, batches=BATCHES, **options):
    """Both caches start as NaN. The fused batch also carries two rows of padding."""
    rate = options.get("rate", 1)
    positions = rate * sum(length for batch in batches for _, length in batch)
    rope = rope_table(positions, head_dim, 1e4, DEVICE)
    norm = HeadNorm(normal(head_dim), normal(head_dim), 1e-6) if norm else None
    ours, twin = (k(heads, kv_heads, rope, norm=norm, **options) for k in (kind, Attention))
    pages = (SPARE + 1) * (-(-positions // page) if paged else 1)
    table = ints(torch.randperm(pages).view(SPARE + 1, -1).tolist()) if paged else None
    shape = (pages, 2, 2, page, kv_heads, head_dim)
    cache = torch.full(shape, torch.nan, dtype=dtype, device=DEVICE)[:, 1]
    twin_cache, lengths = cache.float().clone(), [0] * SPARE
    for batch in batches:
        chunks = [(slot, lengths[slot], length) for slot, length in batch] + [(SPARE, 0, 1)] * 2
        for slot, length in batch:
            lengths[slot] += length
        frames = frames_of(chunks, state=None)
        slots, at, real = frames.slots, frames.positions, (len(frames.slots) - 2) * rate
        rows = Rows(slots=slots, positions=at, table=table, distinct=len(slots) == len(chunks))
        qkv = normal(len(slots) * rate, 16 + (heads + 2 * kv_heads) * head_dim, dtype=dtype)[:, 16:]
        found = ours(qkv, cache, frames if "window" in options else rows)
        unpadded = Rows(slots=slots[:-2], positions=at[:-2], table=table)
        assert_close(found[:real], twin(qkv[:real].float(), twin_cache, unpadded), dtype)
        assert found.isfinite().all()


@pytest.mark.parametrize("shape", [lengthy((4, 2, 8)), (3, 1, 12)], ids=str)
def test_paged_attention_matches_its_twin(shape, dtype):
    check(TritonAttention, *shape, dtype, page=4, paged=True, norm=True)


@pytest.mark.parametrize("parts", [2, 4])
def test_keys_that_are_dealt_into_parts_give_the_same(parts, dtype, monkeypatch):
    """The lengths end in each half of a round, and in a later round."""
    monkeypatch.setattr(TritonAttention, "_vector_shape", lambda *_: (1, parts, 1))
    batches = [[(0, 1)], *[[(0, 5), (1, 1)], [(0, 1), (1, 1)]] * 3]
    check(TritonAttention, 2, 1, 12, dtype, page=4, paged=True, norm=True, batches=batches)


@pytest.mark.parametrize(("window", "rate"), [lengthy(2, 1), (20, 6)])
def test_a_window_slides_round_its_ring(window, rate, dtype):
    options = {"window": window, "rate": rate, "paged": False, "norm": False}
    check(TritonAttention, 1, 1, 16, dtype, page=window + 5 * rate - 1, **options)


def test_a_chunk_of_several_programs_attends_to_itself_and_to_a_long_ring(dtype):
    options = {"window": 41, "rate": 2, "paged": False, "norm": True}
    batches = [[(0, 16)], [(1, 1), (0, 11)], [(0, 9)], [(0, 2)]]
    check(TritonAttention, 2, 1, 12, dtype, page=41 + 16 * 2 - 1, batches=batches, **options)


def test_a_short_context_in_one_page_matches_its_twin(dtype):
    batches = [[(0, 1), (1, 9)], [(0, 1), (1, 1)]]
    check(TritonAttention, 6, 3, 12, dtype, page=16, paged=False, norm=True, batches=batches)


LONG = [[(0, 300), (1, 2), (2, 63)], *[[(0, 1), (1, 1), (2, 1)]] * 3]


@on_cuda
@pytest.mark.parametrize("heads", [16, 32])
@pytest.mark.parametrize("vector_shape", [None, (1, 16, 8)], ids=str)
def test_backbone_attention_at_full_size(heads, vector_shape, dtype, monkeypatch):
    monkeypatch.setattr(TritonAttention, "_vector_shape", lambda *_: vector_shape)
    check(TritonAttention, heads, 8, 128, dtype, page=8, paged=True, norm=True, batches=LONG)


@on_cuda
@pytest.mark.parametrize("heads", [16, 32])
def test_the_flash_back_end_matches_the_twin(heads):
    pytest.importorskip("flash_attn")
    flash = fused(attention="flash")
    options = {"page": flash.page_size, "paged": True, "norm": True, "batches": LONG}
    check(flash.attention, heads, 8, 128, torch.bfloat16, **options)


@on_cuda
def test_the_predictors_attention_at_full_size(dtype):
    batches = [[(0, 2), (1, 2), (2, 2)], *[[(0, 1), (1, 1), (2, 1)]] * 14]
    check(TritonAttention, 16, 8, 128, dtype, page=16, paged=False, norm=True, batches=batches)


@on_cuda
@pytest.mark.parametrize("rate", [1, 2, 8])
def test_codec_attention_at_full_size(rate, dtype):
    options = {"window": 125 * rate, "rate": rate, "paged": False, "norm": False}
    batches = [[(0, 16), (1, 3)]] * 10
    check(TritonAttention, 12, 12, 64, dtype, page=141 * rate, batches=batches, **options)


@on_cuda
def test_a_pool_may_pass_two_billion_elements():
    page, rope = (2, 8, 8, 128), rope_table(8, 128, 1e4, DEVICE)
    pool = torch.empty(140_000, *page, dtype=torch.bfloat16, device=DEVICE)
    rows = Rows(slots=ints([0] * 5), positions=ints(range(5)), table=ints([[len(pool) - 1]]))
    qkv = normal(5, 32 * 128, dtype=pool.dtype)
    found = TritonAttention(16, 8, rope)(qkv, pool, rows)
    assert torch.equal(pool[-1, 1, :5].flatten(1), qkv[:, -1024:])
    twin_rows = Rows(slots=rows.slots, positions=rows.positions)
    assert_close(
        found, Attention(16, 8, rope)(qkv.float(), normal(1, *page), twin_rows), pool.dtype
    )
