"""Where the fused kernels run in tests, and random inputs for them."""

import pytest
import torch

from motet.kernels.rows import UNENDED, Frames

CUDA = torch.cuda.is_available()
DEVICE = torch.device("cuda" if CUDA else "cpu")
DTYPES = [torch.float32, torch.bfloat16] if CUDA else [torch.float32]
"""Triton's interpreter has no bfloat16 arithmetic."""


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
