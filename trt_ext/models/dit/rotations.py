"""The hosts' tables of rotary positions. The pieces read them as they are, since each block would convert them anew."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ...graph.nodes import Graph
from ..architecture import Dit

if TYPE_CHECKING:
    from torch import Tensor

HEAD = 128  # channels
NEIGHBOURS, HALVES = 1, HEAD // 2  # Channel i is rotated together with channel i ^ this.


class Rotation(NamedTuple):
    """One form of tables. Each is [batch, length, channels], in fp32."""

    partner: int
    channels: tuple[int, ...]  # of each table
    factors: Callable[..., tuple[str, str]]  # from the graph and the tables: each channel's own, and its partner's


def usual(design: Dit, partner: int = NEIGHBOURS) -> Rotation:
    """The form that `of_cosines` gives in diffusers, and `of_matrices` in a WebUI."""

    def from_cosines(g: Graph, cosines: str, sines: str) -> tuple[str, str]:
        return cosines, _signed(g, sines, partner)

    def from_matrices(g: Graph, table: str) -> tuple[str, str]:
        places = [divmod(i, 2) if partner == NEIGHBOURS else divmod(i, HALVES)[::-1] for i in range(HEAD)]
        own = _gathered(g, table, [4 * pair + 3 * row for pair, row in places])
        return own, _gathered(g, table, [4 * pair + 1 + row for pair, row in places])

    if design.is_diffusers:
        return Rotation(partner, (HEAD, HEAD), from_cosines)
    return Rotation(partner, (2 * HEAD,), from_matrices)


def _from_complex(g: Graph, table: str) -> tuple[str, str]:
    cosines, sines = (_gathered(g, table, [i - i % 2 + part for i in range(HEAD)]) for part in (0, 1))
    return cosines, _signed(g, sines, NEIGHBOURS)


COMPLEX = Rotation(NEIGHBOURS, (HEAD,), _from_complex)


def _gathered(g: Graph, table: str, channels: list[int]) -> str:
    return g.op("Gather", table, g.ints(*channels), axis=1)


def _signed(g: Graph, sines: str, partner: int) -> str:
    """The first of a pair subtracts its partner."""
    return g.op("Mul", sines, g.constant([1 if i & partner else -1 for i in range(HEAD)], "float32"))


def of_matrices(table: Tensor) -> list[Tensor]:
    """The WebUIs have a 2x2 matrix for each token and pair, and an axis of size 1 for the heads."""
    return [table.reshape(table.shape[0], -1, 2 * HEAD).float()]


def of_cosines(table: tuple[Tensor, Tensor]) -> list[Tensor]:
    """diffusers has a cosine and a sine for each token and channel."""
    return [each.float()[None] for each in table]


def of_complex(table: Tensor) -> list[Tensor]:
    """diffusers' Z-Image has a complex number for each row, token and pair of neighbours."""
    return [table.view(table.real.dtype).float()]
