"""Identifies weights by their values and the place of each, alike in a file and on the GPU.

All arithmetic is on integers that wrap around, so a sum is exact in whatever order a device adds it up.
"""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Iterable, Iterator
from functools import cache

import torch
from torch import Tensor

_WORDS_AT_ONCE = 2**22  # Their products take 32 MiB.
_MULTIPLIERS = (0x5851F42D4C957F2D, 0x2545F4914F6CDD1D, 0x369DEA0F31A53F85)  # Any large odd numbers would do.


def fingerprint(keys: Iterable[str], read: Callable[[str], Tensor], dtype: str) -> str:
    """Returns 32 hex digits for the weights as `dtype`. They are computed where the weights lie, with one wait.

    The first 16 are the checksum that release 0.1.0 stored with a baked engine, which ignores the order within a row.
    The last 16 depend on every value and its place.
    """

    @cache
    def column_factors(count: int, device: torch.device) -> Tensor:
        return _scramble(torch.arange(1, count + 1, device=device)) | 1

    plain: list[Tensor] = []
    weighted: list[Tensor] = []
    shapes = []
    for key in sorted(keys):
        rows = _rows(read(key).detach().to(getattr(torch, dtype)))
        shapes.append(tuple(rows.shape))
        plain.append(rows.view(torch.int16 if rows.shape[1] % 4 else torch.int64).sum(1))
        weighted.extend(_weighted_row_sums(rows, column_factors))
    first, second = torch.stack([_released_checksum(plain), _ordered_checksum(weighted)]).tolist()
    return f"{first % 2**64:016x}{hashlib.sha256(repr((shapes, second)).encode()).hexdigest()[:16]}"


def _rows(weight: Tensor) -> Tensor:
    weight = torch.atleast_1d(weight).contiguous()
    if weight.storage_offset() % 4 or weight.data_ptr() % 8:
        weight = weight.clone()  # A view into a file or a flat buffer need not start on a word.
    width = weight.shape[1:].numel()
    return weight.as_strided((len(weight), width), (width, 1))


def _weighted_row_sums(rows: Tensor, column_factors: Callable[[int, torch.device], Tensor]) -> Iterator[Tensor]:
    """Gives each column a factor of its own. Words have 32 bits at most: in 64, two changed signs would cancel."""
    if rows.shape[1] == 1:
        rows = rows.view(1, -1)  # A bias then gives one sum, not one for each value.
    words = rows.view(torch.int16 if rows.shape[1] % 2 else torch.int32)
    factors = column_factors(words.shape[1], words.device)
    for part in words.split(max(_WORDS_AT_ONCE // max(words.shape[1], 1), 1)):
        yield (part * factors).sum(1)


def _released_checksum(row_sums: list[Tensor]) -> Tensor:
    """Must not change, or the engines that 0.1.0 baked would no longer find their checkpoints."""
    sums = torch.cat(row_sums)
    sums ^= sums >> 29
    return sums.mul_(torch.arange(1, 2 * len(sums), 2, device=sums.device)).sum()


def _ordered_checksum(row_sums: list[Tensor]) -> Tensor:
    sums = torch.cat(row_sums)
    sums += _scramble(torch.arange(len(sums), device=sums.device))
    return _scramble(sums).sum()


def _scramble(numbers: Tensor) -> Tensor:
    """Spreads each bit of each int64 over all its others, in place and without mapping two numbers to one."""
    for multiplier in _MULTIPLIERS:
        numbers *= multiplier
        numbers ^= (numbers >> 32).bitwise_and_(2**32 - 1)
    return numbers
