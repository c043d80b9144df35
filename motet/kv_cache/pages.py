"""Holds the KV cache's tensors and each slot's page table, on the device."""

import copy
from typing import Self

import torch


class Pages:
    def __init__(
        self,
        layers: int,
        page_shape: tuple[int, ...],  # [2, page size, kv heads, head_dim]
        pages: int,
        slots: int,
        context: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.page_size = page_shape[1]
        self.layers = torch.zeros(
            layers, pages + 1, *page_shape, dtype=dtype, device=device
        ).unbind()
        width = -(-context // self.page_size)
        self.table = torch.zeros(slots + 1, width, dtype=torch.int32, device=device)

    def with_own_table(self) -> Self:
        """Give the same pages to another checkpoint of this shape."""
        other = copy.copy(self)
        other.table = torch.zeros_like(self.table)
        return other
