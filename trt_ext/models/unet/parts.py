"""The parts of a UNet or ControlNet, and the inputs that `blocks.py` and `transformer.py` give to each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import TYPE_CHECKING

from ..architecture import Architecture
from ..live import Live, plain_name
from ..parts import Kind, Operands, Part

if TYPE_CHECKING:
    from torch import Tensor

_Largest = Sequence[tuple[int, ...]]


def _as_they_are(given: Operands, largest: _Largest) -> list[Tensor]:
    return [given.x] if given.condition is None else [given.x, given.condition]


def _with_a_map(given: Operands, largest: _Largest) -> list[Tensor] | None:
    """A transformer without blocks, as a small ControlNet has, reads no prompt."""
    if given.x.ndim != 4:
        return None
    return _as_they_are(given._replace(x=given.x.permute(0, 2, 3, 1)), largest)[: len(largest)]


def _residual(given: Operands, largest: _Largest) -> list[Tensor] | None:
    """The engine keeps the time embedding after its SiLU."""
    if given.condition is None:
        return None
    return _with_a_map(given._replace(condition=given.condition * given.condition.sigmoid()), largest)


def _upsampler(given: Operands, largest: _Largest) -> list[Tensor] | None:
    """Its piece reads the size off the next skip, and none of that map's values."""
    doubled = tuple(2 * side for side in given.x.shape[2:])
    size = given.size or doubled
    if given.x.ndim != 4 or any(full - side not in (0, 1) for full, side in zip(doubled, size, strict=True)):
        return None
    return [given.x.permute(0, 2, 3, 1), given.x.new_zeros(()).expand(len(given.x), *size, largest[1][-1])]


_LAYERS = {
    "res": Kind("residual block", _residual, is_conditioned=True),
    "transformer": Kind("transformer", _with_a_map, is_conditioned=True, attends=True),
    "down": Kind("downsampler", _with_a_map),
    "up": Kind("upsampler", _upsampler),
}
_IN_A_BLOCK = {
    "attn1": Kind("self-attention", _as_they_are, bias="to_out.0.bias", attends=True),
    "attn2": Kind("cross-attention", _as_they_are, is_conditioned=True, bias="to_out.0.bias", attends=True),
    "ff": Kind("feed-forward", _as_they_are, bias="net.2.bias"),
}
_NESTED = ("downsampler", "upsampler", "feed-forward")  # All their weights lie in one child of the module.


def parts_of(live: Live[Architecture]) -> list[Part]:
    names, parts = {key: plain_name(name) for key, name in live.names.items()}, []
    for layer in live.architecture.layers:
        outer = _part(layer.key, _LAYERS[layer.kind], names)
        blocks = (f"{layer.key}.transformer_blocks.{index}" for index in range(layer.depth))
        inner = (_part(f"{key}.{name}", kind, outer.layers) for key in blocks for name, kind in _IN_A_BLOCK.items())
        parts.append(outer._replace(inner=tuple(inner)))
    return parts


def _part(key: str, kind: Kind, names: Mapping[str, str]) -> Part:
    prefix = f"{key}."
    layers = {each: name for each, name in names.items() if each.startswith(prefix)}
    levels = zip(*(name.split(".") for name in layers.values()), strict=False)
    common = [level[0] for level in takewhile(lambda level: len(set(level)) == 1, levels)]
    return Part(key, kind, ".".join(common[:-1] if kind.name in _NESTED else common), layers)
