"""A part of a network: one of the host's modules, which a slice of the engine's program can stand in for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from torch import Tensor


class Operands(NamedTuple):
    """What a host gives to a part."""

    x: Tensor
    condition: Tensor | None = None  # the time embedding or the prompt
    size: tuple[int, ...] | None = None  # the height and width that an upsampler is asked for


class Kind(NamedTuple):
    name: str
    # Gets the largest shape of each of the slice's inputs too. Returns None for operands that the slice cannot take.
    feed: Callable[[Operands, Sequence[tuple[int, ...]]], list[Tensor] | None]
    is_conditioned: bool = False
    # The bias of its last layer, which the program adds only in the next piece. Without one the result is a map.
    bias: str | None = None
    attends: bool = False


class Part(NamedTuple):
    key: str
    kind: Kind
    module: str  # its name in the host's network
    layers: Mapping[str, str]  # the host's name for each of its weights, by key
    inner: tuple[Part, ...] = ()  # these can run where the part as a whole cannot
