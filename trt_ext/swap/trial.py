"""Times whole calls block by block against the host's, since hooks and watches cost time that no part's race shows.

A patched forward must not run twice for one step, so each way is timed on real steps of its own.
"""

from __future__ import annotations

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from ..engines import memory
from .comparison import now
from .reasons import Reason, Why

_WALKS = 3  # The first may still capture CUDA graphs.
_HOST_CALLS = 2
_DOUBTFUL_SECONDS = 1800


def expiry() -> float:
    """Of a doubtful timing just taken: a loss, since the GPU may have had other work, or a nearly full card's."""
    return time.monotonic() + _DOUBTFUL_SECONDS


class Trial:
    """For one engine, shape and kind of patch."""

    def __init__(self) -> None:
        self._walks: list[float] = []
        self._host_calls: list[float] = []
        self._until = math.inf

    def objection(self) -> Reason | None:
        """Why the host should make the next call alone."""
        if time.monotonic() > self._until:
            self._walks, self._host_calls, self._until = [], [], math.inf
        if len(self._walks) < _WALKS:
            return None
        if len(self._host_calls) < _HOST_CALLS:
            return Reason(Why.TIMING)
        walk, host = 1000 * min(self._walks), 1000 * min(self._host_calls)
        if walk < host:
            return None
        self._until = min(self._until, expiry())
        return Reason(Why.SLOWER, f"A step takes {host:.1f} ms against {walk:.1f} ms block by block.")

    @contextmanager
    def timing(self, device: torch.device, is_walk: bool) -> Iterator[None]:
        times, wanted = (self._walks, _WALKS) if is_walk else (self._host_calls, _HOST_CALLS)
        start = now(device) if len(times) < wanted else None
        yield
        if start is not None:
            times.append(now(device) - start)
            if memory.may_spill(device):
                self._until = min(self._until, expiry())

    def restart(self) -> None:
        """After a call whose time went into comparisons."""
        if len(self._host_calls) < _HOST_CALLS:
            self._walks = []
