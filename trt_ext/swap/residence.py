"""Tells at once whether the addresses that some weights had are still safe for a CUDA graph to read."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch
from torch import Tensor


class Residence:
    """Torch's own allocator keeps freed memory mapped until it gives some back, which it counts.

    Under cudaMallocAsync the driver may unmap whatever is freed, so there the weights' storages must be alive too.
    """

    def __init__(self, weights: Iterable[Tensor], device: torch.device) -> None:
        self._device, self._dead = device, list[object]()
        watched = () if _keeps_freed_memory(device) else weights
        if watched and not _storages_can_be_watched():
            self._dead, watched = [None], ()
        self._storages = [weakref.ref(weight.untyped_storage(), self._dead.append) for weight in watched]
        self.mark()

    def mark(self) -> None:
        """The weights are known to lie where they did."""
        self._marked = _allocators_mark(self._device)

    def holds(self) -> bool:
        return not self._dead and self._marked == _allocators_mark(self._device)


def _keeps_freed_memory(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.get_allocator_backend() == "native"


def _storages_can_be_watched() -> bool:
    """Torch 2.1 makes a new Python object for each access, and a weak reference to one crashes the process."""
    tensor = torch.empty(1)
    return tensor.untyped_storage() is tensor.untyped_storage()


def _allocators_mark(device: torch.device) -> int:
    if device.type != "cuda":
        return 0  # the reference runner reads each weight at each call
    reserved = torch.cuda.memory_stats_as_nested_dict(device)["reserved_bytes"]["all"]
    return reserved["freed" if _keeps_freed_memory(device) else "current"]
