"""What a ControlNet works out from its control picture alone, which is the same at each step of a pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import Module

from ..models.controlnet import ASIDE
from ..swap.network import Network
from ..swap.stamp import Stamp

_KEPT = 4  # Several units can share one model.


class _Known(NamedTuple):
    conditions: object
    hint: Tensor  # a copy, since the host may draw into its own
    guide: Tensor


class Hints:
    def __init__(self, controlnet: Module) -> None:
        self._controlnet = controlnet
        self._known: list[_Known] = []
        self._stamp: Stamp | None = None

    def guide(self, network: Network, hint: Tensor, compute: Callable[[], Tensor], settings: object = None) -> Tensor:
        """`compute` may read the hint, the `settings` and the layers that stay with the host."""
        if not (self._stamp and self._stamp.holds(self._weights())):
            self.clear()
        conditions = network.inspection, settings, hint.dtype, hint.device, torch.is_autocast_enabled()
        for known in self._known:
            if known.conditions == conditions and torch.equal(known.hint, hint):
                return known.guide
        with torch.no_grad():
            guide = compute()
        self._known = [_Known(conditions, hint.clone(), guide), *self._known[: _KEPT - 1]]
        self._stamp = Stamp((), self._weights())
        return guide

    def clear(self) -> None:
        self._known, self._stamp = [], None

    def _weights(self) -> list[Tensor]:
        own, children = self._controlnet.parameters(recurse=False), self._controlnet.named_children()
        return [*own, *(weight for name, child in children if ASIDE.match(name) for weight in child.parameters())]
