"""Keeps each request's state on the device in one record, so that it joins with a single copy."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Field: TypeAlias = tuple[str, type[np.generic], tuple[int, ...]]
Record: TypeAlias = NDArray[Any]


class Slots:
    """Holds `count` records, and a spare one for padding rows, whose contents mean nothing."""

    def __init__(self, fields: Sequence[Field], count: int, device: torch.device) -> None:
        self.spare = count
        self._layout = np.dtype(list(fields), align=True)
        self._bytes = torch.zeros(
            count + 1, self._layout.itemsize, dtype=torch.uint8, device=device
        )
        self._views = {}
        assert self._layout.fields
        for name, kind, shape in fields:
            field, offset = self._layout[name], self._layout.fields[name][1]
            dtype = torch.from_numpy(np.empty(0, kind)).dtype
            values = self._bytes[:, offset : offset + field.itemsize].view(dtype)
            self._views[name] = values.view(count + 1, *shape)

    def __getitem__(self, name: str) -> Tensor:
        """Return a writable view [slots, *shape] of one field."""
        return self._views[name]

    def blank(self) -> Record:
        """Return a record of zeros on the host, whose fields can be set by name."""
        return np.zeros((), self._layout)

    def write(self, slot: int, record: Record) -> None:
        upload(self._bytes[slot], record.reshape(1).view(np.uint8))


def upload(target: Tensor, values: NDArray[Any]) -> None:
    """Copy to the device without waiting for the work that is queued there."""
    staged = torch.empty(target.shape, dtype=target.dtype, pin_memory=target.is_cuda)
    # torch would give a copy of over 32,768 values, such as MOSS's record, to all of its threads,
    # which then spin on their cores. NumPy copies on this thread.
    staged.numpy()[...] = values
    target.copy_(staged, non_blocking=target.is_cuda)
