"""Chooses the engine for a shape: the fastest that passed its check, if it beats PyTorch."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from ..engines.cache import Entry
from ..engines.profile import Shape, shown
from .call import Call
from .check import Check
from .faults import FAULTS, reason_for
from .pace import Pace
from .reasons import Reason, Why
from .verdicts import Verdict

_SPOKEN = {"tokens": "number of tokens"}


class Route(NamedTuple):
    target: Entry | Reason
    pace: Pace | None = None  # where speed decided

    def timing(self, device: torch.device) -> AbstractContextManager[None]:
        return self.pace.timing(device) if self.pace else nullcontext()


def choose(entries: Sequence[Entry], call: Call, check: Check, measure_again: bool, insist: bool) -> Route:
    """`entries` fit the weights. With `insist`, the most specialised engine that passes is taken, however slow."""
    covering = [entry for entry in entries if not misses(entry, call.shape)]
    if not covering:
        return Route(_not_covered(entries, call.shape))
    speeds: dict[Entry, Verdict] = {}
    problems: list[Reason] = []
    for entry in covering:
        try:
            speeds[entry] = check.speed(entry, measure_again)
        except FAULTS as fault:
            problems.append(reason_for(fault, call.device))
    by_speed = sorted(speeds, key=lambda entry: speeds[entry].engine_ms)
    for entry in sorted(speeds, key=_specialisation, reverse=True) if insist else by_speed:
        _, engine_ms, pytorch_ms, _ = speeds[entry]
        if engine_ms >= pytorch_ms and not insist:
            detail = f"A step takes {pytorch_ms:.1f} ms against {engine_ms:.1f} ms."
            return Route(Reason(Why.SLOWER, detail), Pace(pytorch_ms, check.has_timed))
        try:
            check.require_pass(entry)
        except FAULTS as fault:
            problems.append(reason_for(fault, call.device))
        else:
            return Route(entry, None if insist else Pace(engine_ms, check.has_timed))
    return Route(problems[0])


def misses(entry: Entry, shape: Shape) -> list[str]:
    """The axes along which the engine falls short. A batch above a dynamic range is run in parts."""
    splits = entry.profile.batch.min == 1 < entry.profile.batch.max < shape.batch
    return [axis for axis in entry.profile.misses(shape) if not (axis == "batch" and splits)]


def _specialisation(entry: Entry) -> tuple[bool, bool, bool]:
    return entry.kind == "baked", entry.profile.is_fixed, entry.profile.has_one_size


def _not_covered(entries: Sequence[Entry], shape: Shape) -> Reason:
    if not entries:
        return Reason(Why.NO_ENGINE)
    nearest = min(entries, key=lambda entry: (entry.profile.has_one_size, len(misses(entry, shape))))
    gaps = [
        f"{_SPOKEN.get(axis, axis)} is {shown(axis, getattr(shape, axis))}, "
        f"and the nearest engine takes {nearest.profile.span(axis)}"
        for axis in misses(nearest, shape)
    ]
    return Reason(Why.NOT_COVERED, f"The {'; the '.join(gaps)}.")
