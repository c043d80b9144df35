"""The sum of one row from each of several tables."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor


class Embedding:
    """Column c of the ids looks into table c. A negative id adds nothing."""

    def __init__(self, tables: Sequence[Tensor]) -> None:
        self.table = torch.cat(list(tables))  # [all entries, width]
        starts = [0, *accumulate(len(table) for table in tables[:-1])]
        self.starts = torch.tensor(starts, dtype=torch.int32, device=self.table.device)

    def __call__(self, ids: Tensor) -> Tensor:
        """[rows, tables] int32, which may be a slice of columns, to [rows, width]."""
        found = self.table[ids.clamp(min=0) + self.starts]
        return (found * (ids >= 0)[..., None]).sum(dim=1)
