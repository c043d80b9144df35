"""The delay pattern as prompts need it, without torch: codebook j runs j rows late."""

import numpy as np

from motet.models.prompt import Ids


def delayed(codes: Ids, before: int, after: int) -> Ids:
    """Turn frames [T, N] into rows [T + N - 1, N]. `before` and `after` fill each column's ends."""
    frames, codebooks = codes.shape
    rows = np.full((frames + codebooks - 1, codebooks), after, np.int32)
    for j in range(codebooks):
        rows[:j, j] = before
        rows[j : j + frames, j] = codes[:, j]
    return rows
