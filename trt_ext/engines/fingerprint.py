"""Identifies weights by their values, alike in a file and on the GPU. Names and dates identify nothing."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import torch


def fingerprint(keys: Iterable[str], read: Callable[[str], torch.Tensor], dtype: str) -> str:
    """A checksum of every bit of the weights as `dtype`, computed where they lie."""
    element = getattr(torch, dtype)
    rows = torch.cat([_row_sums(read(key).detach().to(element).contiguous()) for key in sorted(keys)])
    # Integer sums wrap around, so they are exact in any order. Odd multipliers make a row's place count.
    mixed = (rows ^ (rows >> 29)) * torch.arange(1, 2 * len(rows), 2, device=rows.device)
    return f"{int(mixed.sum()) % 2**64:016x}"


def _row_sums(weight: torch.Tensor) -> torch.Tensor:
    if weight.storage_offset() % 4 or weight.data_ptr() % 8:
        weight = weight.clone()  # a view into a file or a flat buffer need not start on a word
    rows = weight.view(len(weight), -1)
    # Whole words are summed without a wider copy; the few other rows are short.
    return rows.view(torch.int16 if rows.shape[1] % 4 else torch.int64).sum(1)
