"""The sum of one row from each of several tables."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor


class Embedding:
    """Column c of the ids looks into table c. A negative id adds nothing.

    The ids and the result are on `device`. The tables are too, unless they were left on the host.
    """

    def __init__(self, tables: Sequence[Tensor], device: torch.device | None = None) -> None:
        # [all entries, width]. A lone table is not copied, since it may take a gigabyte.
        self.table = torch.cat(list(tables)) if tables[1:] else tables[0].contiguous()
        starts = [0, *accumulate(len(table) for table in tables[:-1])]
        self.starts = torch.tensor(starts, dtype=torch.int32, device=device or self.table.device)

    def __call__(self, ids: Tensor) -> Tensor:
        """[rows, tables] int32, which may be a slice of columns, to [rows, width]."""
        entries = (ids.clamp(min=0) + self.starts).to(self.table.device)
        found = self.table[entries].to(ids.device)
        return (found * (ids >= 0)[..., None]).sum(dim=1)
