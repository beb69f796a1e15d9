"""A host's network as one call sees it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..engines.binding import Binding
from ..models.live import View
from ..models.table import Model


class Derivation(NamedTuple):
    """How a layer gets a weight that is not the stored one, because of an unmerged LoRA or a scale."""

    compute: Callable[[], Tensor]
    sources: object  # all that `compute` reads beside the stored weight, in lists, dictionaries and plain objects


@dataclass(frozen=True, eq=False)
class Inspection:
    """What a watch has found. There is another whenever a module, an attribute or any code has changed."""

    model: Model
    architecture: Any
    derivations: Mapping[str, Derivation]  # by the weight's key
    blocks: Mapping[str, Any]  # the modules of the transformer blocks, by key
    revision: int  # equal where the code, the classes and their settings are
    view: View | None = None


class Network(Binding):
    """The stored weights, by the graph's keys. It lasts for one call, so that the host can move or free them."""

    def __init__(self, inspection: Inspection, stored: Mapping[str, Tensor]) -> None:
        super().__init__(stored)
        self.inspection, self.architecture = inspection, inspection.architecture

    def confirm(self) -> None:
        """Raises `Outdated` if the network was only presumed to be unchanged, and has changed."""

    def value(self, key: str) -> Tensor:
        """The weight that PyTorch would compute with, in the graph's shape."""
        derivation = self.inspection.derivations.get(key)
        with torch.no_grad():
            return self._viewed(derivation.compute() if derivation else self[key].detach())

    def shape(self, key: str) -> torch.Size:
        """That of `value`."""
        return self._viewed(self[key]).shape

    def _viewed(self, weight: Tensor) -> Tensor:
        return self.inspection.view(weight) if self.inspection.view else weight


class Outdated(Exception):
    """The network has changed since the last call. Any result is dropped, and the call is made again."""


class Presumed(Network):
    """The network as the last call saw it. With it a step starts at once, and the look overlaps the GPU's work.

    Reading a weight, or `confirm`, takes the look.
    """

    def __init__(self, inspection: Inspection, layout: Any, look: Callable[[], Network]) -> None:
        """`look` raises `Outdated` if anything has changed."""
        self.inspection, self.architecture, self.layout, self._look = inspection, inspection.architecture, layout, look

    def confirm(self) -> None:
        self._tensors  # noqa: B018

    @cached_property
    def _tensors(self) -> Mapping[str, Tensor]:  # type: ignore[override]
        return self._look()._tensors
