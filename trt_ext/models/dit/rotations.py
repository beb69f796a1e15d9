"""The hosts' tables of rotary positions. The pieces read them as they are, since each block would convert them anew."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

from ...graph.nodes import Graph
from ..architecture import Dit

if TYPE_CHECKING:
    from torch import Tensor

HEAD = 128  # channels
NEIGHBOURS, HALVES = 1, HEAD // 2  # Channel i is rotated together with channel i ^ this.
_IN_ORDER, _UNSIGNED = tuple(range(HEAD)), (1,) * HEAD


@dataclass(frozen=True, eq=False)
class Rotation:
    """One form of tables. Each is [batch, length, channels], in fp32."""

    partner: int
    channels: tuple[int, ...]  # of each table
    own: tuple[int, ...]  # For each channel, where its own factor is in the first table.
    other: tuple[int, ...]  # Where that for its partner is in the last.
    signs: tuple[int, ...]  # of the latter

    def factors(self, g: Graph, *tables: str) -> tuple[str, str]:
        own, other = _gathered(g, tables[0], self.own), _gathered(g, tables[-1], self.other)
        return own, other if self.signs == _UNSIGNED else g.op("Mul", other, g.constant(self.signs, "float32"))


def usual(design: Dit, partner: int = NEIGHBOURS) -> Rotation:
    """The form that `of_cosines` gives in diffusers, and `of_matrices` in a WebUI."""
    return _cosines(partner) if design.is_diffusers else _matrices(partner)


@cache
def _cosines(partner: int) -> Rotation:
    return Rotation(partner, (HEAD, HEAD), _IN_ORDER, _IN_ORDER, _signs(partner))


@cache
def _matrices(partner: int) -> Rotation:
    places = [divmod(i, 2) if partner == NEIGHBOURS else divmod(i, HALVES)[::-1] for i in range(HEAD)]
    own, other = zip(*((4 * pair + 3 * row, 4 * pair + 1 + row) for pair, row in places), strict=True)
    return Rotation(partner, (2 * HEAD,), own, other, _UNSIGNED)


def _signs(partner: int) -> tuple[int, ...]:
    """The first of a pair subtracts its partner."""
    return tuple(1 if i & partner else -1 for i in range(HEAD))


def _gathered(g: Graph, table: str, places: tuple[int, ...]) -> str:
    return table if places == _IN_ORDER else g.op("Gather", table, g.ints(*places), axis=1)


COMPLEX = Rotation(
    NEIGHBOURS, (HEAD,), tuple(i & ~1 for i in _IN_ORDER), tuple(i | 1 for i in _IN_ORDER), _signs(NEIGHBOURS)
)


def of_matrices(table: Tensor) -> list[Tensor]:
    """The WebUIs have a 2x2 matrix for each token and pair, and an axis of size 1 for the heads."""
    return [table.reshape(table.shape[0], -1, 2 * HEAD).float()]


def of_cosines(table: tuple[Tensor, Tensor]) -> list[Tensor]:
    """diffusers has a cosine and a sine for each token and channel."""
    return [each.float()[None] for each in table]


def of_complex(table: Tensor) -> list[Tensor]:
    """diffusers' Z-Image has a complex number for each row, token and pair of neighbours."""
    return [table.view(table.real.dtype).float()]
