"""The hosts' tables of rotary positions, in the one form that our pieces take.

That is two tables in fp32, each [batch, length, head]: a channel's factor for itself, and that for its partner.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from .pieces import HEAD, NEIGHBOURS

if TYPE_CHECKING:
    from torch import Tensor


def of_matrices(table: Tensor, partner: int) -> list[Tensor]:
    """The WebUIs have a 2x2 matrix for each token and pair, and an axis of size 1 for the heads."""
    matrices = table.reshape(len(table), -1, HEAD // 2, 2, 2).float()
    diagonals = (each.diagonal(dim1=3, dim2=4) for each in (matrices, matrices.flip(4)))
    return [(each if partner == NEIGHBOURS else each.transpose(2, 3)).flatten(2).contiguous() for each in diagonals]


def of_cosines(table: tuple[Tensor, Tensor], partner: int) -> list[Tensor]:
    """diffusers has a cosine and a sine for each token and channel. The first of a pair subtracts its partner."""
    cosines, sines = (each.float()[None] for each in table)
    signed = sines.clone()
    signed.unflatten(2, (-1, 2, partner))[:, :, :, 0].neg_()
    return [cosines, signed]


def of_complex(table: Tensor) -> list[Tensor]:
    """diffusers' Z-Image has a complex number for each row, token and pair of neighbours."""
    cosines, sines = (each.float().repeat_interleave(2, dim=2) for each in (table.real, table.imag))
    sines[..., ::2].neg_()
    return [cosines, sines]
