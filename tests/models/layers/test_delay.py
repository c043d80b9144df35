import numpy as np
import pytest
import torch

from motet.kernels.reference.sampler import SamplingBatch
from motet.models.layers.delay import DelayedCodebooks
from motet.models.layers.delay_prompt import delayed
from motet.models.placement import Placement
from motet.models.slots import Slots

CPU = Placement()


def test_each_codebook_runs_one_row_later():
    codes = np.array([[1, 2, 3], [4, 5, 6]], np.int32)
    assert delayed(codes, before=8, after=9).tolist() == [
        [1, 8, 8],
        [4, 2, 8],
        [9, 5, 3],
        [9, 9, 6],
    ]


@pytest.mark.parametrize("count", [1, 2, 7])
def test_pushing_delayed_rows_gives_back_each_slots_frames(count):
    clips = np.random.default_rng(count).integers(10, size=(2, 12, count), dtype=np.int32)
    rows = torch.from_numpy(np.stack([delayed(clip, 10, 10) for clip in clips], axis=1))
    books = DelayedCodebooks(torch.zeros(count, 10, 4), 10, CPU)
    slots, slot = Slots(books.fields, 3, CPU.device), torch.tensor([2, 0], dtype=torch.int32)
    frames = torch.stack([books.push(row, slot, slots) for row in rows], dim=1)
    assert frames[:, count - 1 :].tolist() == clips.tolist()


def test_the_penalty_is_per_slot_and_codebook_and_spares_markers():
    logits = torch.tensor([[3.0, 2.0, 0.0], [3.0, 2.0, 0.0], [0.0, 2.0, 3.0]])  # id 2 is a marker
    books = DelayedCodebooks(logits[..., None], 2, CPU)
    slots, both = Slots(books.fields, 2, CPU.device), torch.arange(2, dtype=torch.int32)
    greedy = torch.tensor([[0.0, 0, 1, 2]] * 2)
    books.push(torch.tensor([[0, 1, 2]], dtype=torch.int32), both[:1], slots)
    sampled = books.sample(torch.ones(2, 1), SamplingBatch(both, greedy, both.long(), both), slots)
    assert sampled.tolist() == [[1, 0, 2], [0, 0, 2]]
