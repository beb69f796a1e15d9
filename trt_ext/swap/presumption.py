"""Lets a steady step begin before the look at the host's network, which then takes place while the GPU works."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property

import torch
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
    """It holds while torch has given no memory back to the driver. A CUDA graph can then read the addresses that it
    knows without harm, whatever has become of the weights.
    """

    def __init__(self, network: Network, device: torch.device) -> None:
        self.description = network.architecture, network.derivations, network.blocks, network.inspection
        self.layout, self._device, self._given_back = network.layout, device, _given_back(device)

    @property
    def holds(self) -> bool:
        return self._given_back is not None and self._given_back == _given_back(self._device)


def _given_back(device: torch.device) -> int | None:
    """In bytes, since the start. None where the driver itself decides."""
    if device.type != "cuda":
        return 0  # the reference runner reads each weight at each call
    if torch.cuda.get_allocator_backend() != "native":
        return None
    return torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]["freed"]
