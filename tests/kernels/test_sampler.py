import pytest
import torch
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from motet.kernels.reference.sampler import Ending, Sampler, SamplingBatch
from tests.kernels.batches import CUDA, DEVICE, SETTINGS, batch_of, ints, normal


@pytest.fixture
def fused():
    pytest.importorskip("triton")
    from motet.kernels.cuda.sampler import TritonSampler

    return TritonSampler()


@pytest.mark.parametrize(("vocab", "channels"), [(34, 2), (3072, 1)])
def test_the_fused_sampler_draws_what_its_twin_draws(fused, vocab, channels):
    sampling = batch_of(SETTINGS * (100 if CUDA else 1))
    rows = len(sampling.slots)
    logits = normal(rows, channels, vocab + 3, scale=2)[..., :vocab]
    logits[:, :, 3:9] = -torch.inf
    logits[::2] = logits[::2].round()  # many ties, of 0 with -0 too
    seen = (normal(rows, channels, vocab + 1) > 0).to(torch.uint8)[..., :vocab]
    assert torch.equal(fused(logits, sampling, 7, seen), Sampler()(logits, sampling, 7, seen))


def test_the_drawn_id_is_stored_and_embedded(fused, dtype):
    sampling, logits, table = batch_of(SETTINGS[:2]), normal(2, 34), normal(34, 12, dtype=dtype)
    found, expected = ints([[-1] * 3] * 2), ints([[-1] * 3] * 2)
    embedded = fused.and_embed(logits, sampling, 1, found[:, 1], table)
    assert torch.equal(embedded, Sampler().and_embed(logits, sampling, 1, expected[:, 1], table))
    assert torch.equal(found, expected)


def test_a_leading_draw_is_marked_as_seen_and_cannot_end_a_stream_too_early(fused, dtype):
    sampling, ending = batch_of(SETTINGS[:4], slots=[2, 0, 3]), Ending(id=30, least_steps=2)
    sampling.steps.copy_(ints([1, 0, 2, 0]))
    logits, table = normal(3, 34), normal(34, 12, dtype=dtype)
    logits[:, ending.id] = 100
    earlier, results = normal(4, 1, 37) > 0, []
    for sampler in (fused, Sampler()):
        seen, out = earlier.to(torch.uint8)[..., :34], ints([[-1] * 2] * 3)[:, 1]
        results.append((out, seen, sampler.lead(logits, sampling, seen, ending, out, table)))
        assert (out == ending.id).tolist() == [True, False, False]
        assert seen[sampling.slots, 0, out].all()
    assert all(map(torch.equal, *results))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # from the interpreter's numpy
@pytest.mark.parametrize("junk", [torch.nan, torch.inf, -torch.inf])
def test_any_logits_give_a_valid_id(fused, junk):
    sampling = batch_of([SETTINGS[2], (0, 0, 0, 0)])  # the spare slot's settings are zeros
    for sampler in (fused, Sampler()):
        ids = sampler(torch.full((2, 1, 34), junk, device=DEVICE), sampling, 0)
        assert ((ids >= 0) & (ids < 34)).all()


@pytest.mark.parametrize("varying", ["seed", "step", "channel"])
@pytest.mark.parametrize("settings", [SETTINGS[i] for i in (2, 3, 4)] + [(0.7, 5, 1.0, 1.3)])
def test_draws_follow_the_distribution_that_transformers_defines(settings, varying, request):
    sampler = request.getfixturevalue("fused") if CUDA else Sampler()
    count, vocab, (temperature, top_k, top_p, penalty) = 10_000, 34, settings
    logits, earlier = torch.randn(1, vocab), torch.arange(0, vocab, 3)[None]
    scores = RepetitionPenaltyLogitsProcessor(penalty)(earlier, logits)
    scores = TemperatureLogitsWarper(temperature)(earlier, scores)
    scores = TopPLogitsWarper(top_p)(earlier, TopKLogitsWarper(top_k or vocab)(earlier, scores))
    expected = scores.softmax(1)[0] * count

    rows, channels = (1, count) if varying == "channel" else (count, 1)
    counter = torch.arange(rows, dtype=torch.int32, device=DEVICE)
    seeds, steps = counter.long() * (varying == "seed"), counter * (varying == "step")
    sampling = SamplingBatch(
        counter, torch.tensor(settings, device=DEVICE).expand(rows, 4), seeds, steps
    )
    seen = torch.zeros(vocab, dtype=torch.uint8).index_fill(0, earlier[0], 1)
    logits, seen = (t.to(DEVICE).expand(rows, channels, vocab) for t in (logits, seen))
    found = sampler(logits, sampling, 0, seen).flatten().bincount(minlength=vocab).cpu()

    kept = expected > 0
    assert not found[~kept].any()
    chi_squared = ((found - expected)[kept] ** 2 / expected[kept]).sum()
    assert torch.special.gammaincc((kept.sum() - 1) / 2, chi_squared / 2) > 1e-4


def test_a_draw_depends_on_neither_slot_nor_neighbours():
    sampling, logits = batch_of(SETTINGS), normal(len(SETTINGS), 3, 34)
    together = Sampler()(logits, sampling, 0)
    for row, slot in enumerate(sampling.slots.tolist()):
        own = (
            field[slot : slot + 1] for field in (sampling.settings, sampling.seeds, sampling.steps)
        )
        alone = Sampler()(logits[row : row + 1], SamplingBatch(ints([0]), *own), 0)
        assert torch.equal(alone[0], together[row])
