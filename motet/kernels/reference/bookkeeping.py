"""What every step does with its slots' state, before the model runs and after it."""

from dataclasses import dataclass

import torch
from torch import Tensor

from motet.kernels.rows import Rows

OWN = -2
"""In a batch's row, this stands for the id that the slot's last step produced. The host may not
know that id yet."""


@dataclass(frozen=True)
class Outcome:
    row: Tensor  # [batch, columns] int32, the next input
    codes: Tensor  # [batch, codebooks] int32, as the codec takes them
    has_frame: Tensor  # [batch] bool: `codes` is a frame
    done: Tensor  # [batch] bool: this was the last step


@dataclass(frozen=True)
class Progress:
    """How far each slot has come. Both fields may be strided in their first axis."""

    rows: Tensor  # [slots, columns] int32, the row that its last step produced
    steps: Tensor  # [slots] int32, the steps that it has done


class Bookkeeping:
    def begin(
        self, progress: Progress, ids: Tensor, rows: Rows, pages: Tensor | None, page_size: int
    ) -> Tensor:
        """Return `ids` [rows, columns] with each OWN replaced by the id that it stands for.

        If the rows have a table, enter each one's page there, so that tables grow inside the graph.
        """
        if rows.table is not None and pages is not None:
            rows.table[rows.slots, rows.positions // page_size] = pages
        return torch.where(ids == OWN, progress.rows[rows.slots], ids)

    def end(self, progress: Progress, slots: Tensor, outcome: Outcome, probe: Tensor) -> Tensor:
        """Advance the `slots` that sampled, and return [batch, columns + codebooks + 3] int32.

        Those are the fields of the outcome, and a flag that is set where `probe` [batch] is NaN.
        """
        progress.rows[slots] = outcome.row
        progress.steps[slots] += 1
        flags = torch.stack([outcome.has_frame, outcome.done, probe.isnan()], dim=1)
        return torch.cat([outcome.row, outcome.codes, flags.int()], dim=1)
