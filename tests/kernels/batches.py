"""Where the fused kernels run in tests, and random inputs for them."""

import pytest
import torch

from motet.kernels.reference.sampler import SamplingBatch
from motet.kernels.rows import UNENDED, Frames

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
DTYPES = [torch.float32, torch.bfloat16] if CUDA else [torch.float32]
"""Triton's interpreter has no bfloat16 arithmetic."""

# temperature, top-k, top-p, penalty
SETTINGS = [
    (0.9, 50, 1.0, 1.05),
    (0.0, 5, 0.5, 1.6),
    (1.7, 25, 0.8, 1.0),
    (3.0, 0, 0.3, 2.0),
    (1.0, 0, 1.0, 1.0),
    (5.0, 1, 1.0, 1.0),
    (2.0, 9999, 1e-6, 0.5),
]


def lengthy(*values):
    """A case that takes the interpreter seconds."""
    return pytest.param(*values, marks=() if CUDA else pytest.mark.slow)


def normal(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(*shape) * scale).to(DEVICE, dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def error(found, expected):
    """The distance, relative to the size of `expected`. NaN passes no comparison."""
    assert found.shape == expected.shape
    return ((found.double() - expected.double()).norm() / expected.double().norm()).item()


def assert_close(found, expected, dtype):
    """`expected` comes from the twin in float32, given the same rounded inputs."""
    assert error(found, expected) < (2e-6 if dtype == torch.float32 else 6e-3)


def batch_of(settings, slots=None, device=DEVICE):
    """Every field is strided, as it is in a table of slots."""
    count = len(settings)
    seeds = torch.randint(-(2**63), 2**63 - 1, (count, 3)).to(device)[:, 1]
    steps = torch.randint(0, 5000, (count, 5), dtype=torch.int32).to(device)[:, 2]
    settings = torch.tensor([(0, *row) for row in settings], device=device)[:, 1:]
    slots = torch.tensor(slots or torch.randperm(count).tolist(), dtype=torch.int32, device=device)
    return SamplingBatch(slots, settings, seeds, steps)


def frames_of(chunks, state, totals=None):
    """`chunks` lists (slot, first position, length), and `totals` maps slots to lengths."""
    entries = [
        (slot, first + i, i, length - 1 - i, (totals or {}).get(slot, UNENDED))
        for slot, first, length in chunks
        for i in range(length)
    ]
    slots, positions, before, after, total = map(ints, zip(*entries, strict=True))
    return Frames(
        slots=slots, positions=positions, before=before, after=after, totals=total, state=state
    )
