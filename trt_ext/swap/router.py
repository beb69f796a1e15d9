"""Chooses the engine for a shape: the fastest that passed its check, if it beats PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import torch

from ..engines.cache import Entry
from ..engines.profile import Shape, shown
from . import verdicts
from .call import Result
from .check import AnyCall, Verdict, check
from .faults import FAULTS, reason_for
from .pace import Pace
from .reasons import Reason, Refused, Why

_SPOKEN = {"tokens": "number of tokens"}

Run = Callable[[AnyCall], Result]


class Route(NamedTuple):
    target: Entry | Reason
    pace: Pace | None = None  # where speed decided

    def timing(self, device: torch.device) -> AbstractContextManager[None]:
        return self.pace.timing(device) if self.pace else nullcontext()


def choose(
    entries: Sequence[Entry],
    call: AnyCall,
    runner_of: Callable[[Entry], Run],
    conditions: str,
    measure_again: bool,
    insist: bool,
) -> Route:
    """`entries` fit the weights; `runner_of`, or its result, raises one of `FAULTS` where one cannot run.

    With `insist`, speed does not count: the most specialised engine that passed is taken.
    """
    covering = [entry for entry in entries if not misses(entry, call.shape)]
    if not covering:
        return Route(_not_covered(entries, call.shape))
    passed: dict[Entry, Verdict] = {}
    problems: list[Reason] = []
    measured = False
    for entry in covering:
        verdict = verdicts.load(entry).get(conditions, {}).get(call.shape)
        try:
            # A shared engine may have failed over the weights or patches of its day, so it gets another try.
            if verdict is None or (measure_again if verdict.passed else entry.kind == "shared"):
                verdict, measured = _checked(entry, call, runner_of(entry), conditions), True
        except FAULTS as fault:
            problems.append(reason_for(fault, call.sample.device))
        else:
            if verdict.passed:
                passed[entry] = verdict
            else:
                detail = f"Engine {entry.id} is off by {verdict.error:.3g}, where {verdict.tolerance:.2g} is allowed."
                problems.append(Reason(Why.WRONG, detail))
    if not passed:
        return Route(problems[0])
    if insist:
        return Route(max(passed, key=_specialisation))
    return _fastest(passed, measured)


def misses(entry: Entry, shape: Shape) -> list[str]:
    """The axes along which the engine falls short. A batch above a dynamic range is run in parts."""
    splits = entry.profile.batch.min == 1 < entry.profile.batch.max < shape.batch
    return [axis for axis in entry.profile.misses(shape) if not (axis == "batch" and splits)]


def _specialisation(entry: Entry) -> tuple[bool, bool, bool]:
    return entry.kind == "baked", entry.profile.is_fixed, entry.profile.has_one_size


def _checked(entry: Entry, call: AnyCall, run: Run, conditions: str) -> Verdict:
    with torch.no_grad():
        verdict = check(run, call)
    if verdict is None:
        raise Refused(Reason(Why.UNCHECKED))
    verdicts.store(entry, conditions, call.shape, verdict)
    return verdict


def _fastest(passed: dict[Entry, Verdict], measured: bool) -> Route:
    entry = min(passed, key=lambda entry: passed[entry].engine_ms)
    verdict = passed[entry]
    if verdict.engine_ms < verdict.pytorch_ms:
        return Route(entry, Pace(verdict.engine_ms, measured))
    detail = f"A step takes {verdict.pytorch_ms:.1f} ms against {verdict.engine_ms:.1f} ms."
    return Route(Reason(Why.SLOWER, detail), Pace(verdict.pytorch_ms, measured))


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
