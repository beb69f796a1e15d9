"""Chooses the engine for a shape: the first in a fixed order that passes its check and beats PyTorch."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from ..engines.cache import Entry
from ..engines.profile import Shape, shown
from .call import Call
from .check import Check, Speed
from .faults import FAULTS, reason_for
from .pace import Pace
from .reasons import Reason, Why
from .state import Options

_SPOKEN = {"tokens": "number of tokens"}


class Route(NamedTuple):
    target: Entry | Reason
    pace: Pace | None = None  # where speed decided
    precise: bool = False  # the engine runs only kernels that accumulate in fp32

    def timing(self, device: torch.device) -> AbstractContextManager[None]:
        return self.pace.timing(device) if self.pace else nullcontext()


def choose(entries: Sequence[Entry], call: Call, check: Check, measure_again: bool, options: Options) -> Route:
    """`entries` fit the weights. Where none is taken, the reason is the first one's."""
    covering = [entry for entry in entries if not entry.profile.gaps(call.shape)]
    if not covering:
        return Route(not_covered(entries, call.shape))
    refusals: list[Reason] = []

    def is_slower(speed: Speed) -> bool:
        return speed.engine_ms >= speed.pytorch_ms and not options.insist

    for entry in sorted(covering, key=lambda entry: _precedence(entry, options.baked)):
        try:
            speed = None if measure_again else check.known_speed(entry)
            if not (speed and is_slower(speed)):
                speed = check.require_pass(entry, speed)
        except FAULTS as fault:
            refusals.append(reason_for(fault, call.device))
            continue
        if not is_slower(speed):
            is_paced = speed.shape == call.shape and not options.insist
            return Route(entry, Pace(speed.engine_ms, check.has_timed) if is_paced else None, check.is_precise(entry))
        detail = f"A step takes {speed.pytorch_ms:.1f} ms against {speed.engine_ms:.1f} ms."
        refusals.append(Reason(Why.SLOWER, detail))
    return Route(refusals[0])


def _precedence(entry: Entry, wants_baked: bool) -> tuple[object, ...]:
    """Today's graph comes first. Then comes what the user has asked for: baked weights, and the narrowest ranges."""
    is_shared, (low, _, high) = entry.kind == "shared", entry.profile.corners
    spans = [most - least + 1 for least, most in zip(low, high, strict=True)]
    return wants_baked and is_shared, not entry.is_current, is_shared, math.prod(spans[:3]), spans[3]


def not_covered(entries: Sequence[Entry], shape: Shape) -> Reason:
    if not entries:
        return Reason(Why.NO_ENGINE)
    nearest = min(entries, key=lambda entry: (entry.profile.has_one_size, len(entry.profile.gaps(shape))))
    gaps = [
        f"{_SPOKEN.get(axis, axis)} is {shown(axis, getattr(shape, axis))}, "
        f"and the nearest engine takes {nearest.profile.span(axis)}"
        for axis in nearest.profile.gaps(shape)
    ]
    return Reason(Why.NOT_COVERED, f"The {'; the '.join(gaps)}.")
