"""Failures on a nearly full card. Each new try would cost a picture seconds, and fail again."""

from __future__ import annotations

import time
from collections.abc import Hashable
from typing import NamedTuple

import torch

from ..engines import memory
from .faults import OUT_OF_MEMORY
from .reasons import Reason, Why
from .weights import room_for

_MORE_BYTES = 256 * 2**20
_REST_SECONDS = 600
_AMPLE_BYTES = 2 * 2**30


def is_tight(device: torch.device) -> bool:
    return not room_for(_AMPLE_BYTES, device)


class _Setback(NamedTuple):
    reason: Reason
    enough_bytes: int
    until: float


class Setbacks(dict[Hashable, _Setback]):
    def note(self, key: Hashable, outcome: object, device: torch.device) -> None:
        """After the engine's memory has been given back. TensorRT reports a lack of it as any other failure."""
        if isinstance(outcome, Reason) and (outcome == OUT_OF_MEMORY or outcome.why is Why.FAILED) and is_tight(device):
            self[key] = _Setback(outcome, memory.free_bytes(device) + _MORE_BYTES, time.monotonic() + _REST_SECONDS)

    def standing(self, key: Hashable, device: torch.device) -> Reason | None:
        """The earlier reason, unless more memory is free by now or some minutes have passed."""
        setback = self.get(key)
        if setback and time.monotonic() < setback.until and memory.free_bytes(device) < setback.enough_bytes:
            return setback.reason
        self.pop(key, None)
        return None
