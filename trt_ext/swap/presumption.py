"""Lets a steady step begin before the look at the host's network, which then takes place while the GPU works."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping
from functools import cached_property

from torch import Tensor

from .reasons import Reason
from .weights import Network


class Outdated(Exception):
    """The network has changed since the last call. Drop any result, and make the call again."""


class Presumed(Network):
    """The network as it last was. Reading a weight, or `confirm`, takes the look."""

    def __init__(self, last: Presumption, look: Callable[[], Network | Reason]) -> None:
        self.architecture, self.derivations, self.blocks, self.inspection = last.description
        self.layout, self._look = last.layout, look

    def confirm(self) -> None:
        self._tensors  # noqa: B018

    @cached_property
    def _tensors(self) -> Mapping[str, Tensor]:  # type: ignore[override]
        actual = self._look()
        if isinstance(actual, Reason) or actual.inspection is not self.inspection or actual.layout != self.layout:
            raise Outdated
        return actual._tensors


class Presumption:
    """It holds while no weight's memory has been freed, so that a CUDA graph can read them without harm.

    Before torch 2.2 a storage's Python object goes at once, and it never holds.
    """

    def __init__(self, network: Network) -> None:
        self.description = network.architecture, network.derivations, network.blocks, network.inspection
        self.layout = network.layout
        self._freed: list[object] = []
        self._storages = [weakref.ref(weight.untyped_storage(), self._freed.append) for weight in network.values()]

    @property
    def holds(self) -> bool:
        return not self._freed
