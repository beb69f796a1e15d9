"""Decides when an engine must be compared with the host's module or timed against it, and remembers the results."""

from __future__ import annotations

import math
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch

from ..engines import memory
from ..engines.cache import Entry
from ..engines.choices import size_class
from ..engines.profile import Profile, Shape
from ..models.architecture import Architecture
from . import verdicts
from .call import Call, Result
from .comparison import Run, compare, race, telling
from .reasons import Reason, Refused, Why
from .trial import Trial, expiry
from .verdicts import Verdict


class Race(NamedTuple):
    """How a part or a block has fared against PyTorch."""

    loss: Reason | None = None
    until: float = math.inf  # It holds until then.


@dataclass
class Comparisons:
    """Those that were made since the start. A pass on the disk is from another day, and is never believed."""

    passed: set[object] = field(default_factory=set)
    failed: dict[tuple[object, object], Reason] = field(default_factory=dict)
    precise: set[object] = field(default_factory=set)  # the weights that needed precise kernels
    # Losses to PyTorch, and times from a nearly full card, each with the time until which it holds.
    fleeting: dict[object, tuple[Speed, float]] = field(default_factory=dict)
    part_races: dict[object, Race] = field(default_factory=dict)
    trials: defaultdict[object, Trial] = field(default_factory=lambda: defaultdict(Trial))
    count: int = 0

    def have_failed(self, weights: object) -> bool:
        """Whether these weights have, at any size."""
        return any(failing == weights for _, failing in self.failed)

    def standing_race(self, key: object, now: float) -> Race | None:
        known = self.part_races.get(key)
        return known if known and now < known.until else None

    def note_race(self, key: object, name: str, times: tuple[float, float], device: torch.device) -> Race:
        """For a part or a block, with the engine's time and PyTorch's."""
        engine_ms, pytorch_ms = times
        detail = f"Its {name} takes {pytorch_ms:.2f} ms against {engine_ms:.2f} ms."
        loss = Reason(Why.SLOWER, detail) if engine_ms >= pytorch_ms else None
        self.part_races[key] = Race(loss, expiry() if loss or memory.may_spill(device) else math.inf)
        return self.part_races[key]


class Speed(NamedTuple):
    shape: Shape  # the one that was timed, which stands for its class of sizes
    engine_ms: float
    pytorch_ms: float


class Check:
    """For one call. An engine may run it once it has passed, under today's code, at such a size and with these weights.

    The two may have been different comparisons, so a new checkpoint costs one, however many sizes are in use. Weights
    that have failed once are compared in every class of sizes.
    """

    def __init__(
        self, done: Comparisons, call: Call, checkpoint: str, conditions: str, runner_of: Callable[[Entry], Run]
    ) -> None:
        """`conditions` are all that speed depends on. `runner_of` raises where an engine cannot have its weights."""
        self.has_timed = False
        self._done, self._call, self._checkpoint = done, call, checkpoint
        self._conditions, self._runner_of = conditions, runner_of
        self._results: dict[Entry | None, Result] = {}

    def result_of(self, target: Entry | Reason) -> Result | None:
        """What a comparison has already given for this call, on an engine or on PyTorch."""
        return self._results.get(target if isinstance(target, Entry) else None)

    def is_precise(self, entry: Entry) -> bool:
        """Whether these weights need kernels that accumulate in fp32. That is kept, so that a seed keeps its pixels."""
        return (entry, self._checkpoint) in self._done.precise or self._checkpoint in verdicts.needing_precision(entry)

    def known_speed(self, entry: Entry) -> Speed | None:
        """A loss to PyTorch may have come from other work on the GPU, so only a recent one is believed."""
        recent, until = self._done.fleeting.get(self._race_of(entry), (None, 0.0))
        if time.monotonic() < until:
            return recent
        shape, verdict = self._stored(entry) or (None, None)
        is_a_win = verdict and verdict.passed and verdict.engine_ms < verdict.pytorch_ms
        return Speed(shape, verdict.engine_ms, verdict.pytorch_ms) if shape and verdict and is_a_win else None

    def require_pass(self, entry: Entry, known: Speed | None) -> Speed:
        """Compares the engine where that is due, and times it unless its speed is `known`. Raises `Refused`."""
        keys = self._keys(entry)
        if reason := self._done.failed.get(keys):
            raise Refused(reason)
        are_doubted = keys[1] not in self._done.passed or self._done.have_failed(keys[1])
        if known and (keys if are_doubted else keys[0]) in self._done.passed:
            return known
        with torch.no_grad():
            return self._compare(entry, known, telling(self._call, for_new_weights=are_doubted))

    def _compare(self, entry: Entry, speed: Speed | None, call: Call) -> Speed:
        engine = self._runner_of(entry)
        comparison = compare(engine, call, self.is_precise(entry))
        self._done.count += 1
        if call is self._call:
            self._results |= {entry: comparison.on_engine, None: comparison.on_pytorch}
        is_fleeting = False
        if speed is None or not comparison.passed:
            times = race(partial(engine, call, comparison.precise), call)
            speed, self.has_timed = Speed(call.shape, *times), True
            is_fleeting = comparison.passed and memory.may_spill(call.device)
            if not is_fleeting:
                verdict = Verdict(comparison.error, *times, comparison.tolerance)
                verdicts.store(entry, self._conditions, call.shape, verdict)
        if not comparison.passed:
            detail = f"Engine {entry.id} is off by {comparison.error:.3g}, where {comparison.tolerance:.2g} is allowed."
            self._done.failed[self._keys(entry)] = reason = Reason(Why.WRONG, detail)
            raise Refused(reason)
        if comparison.precise and not self.is_precise(entry):
            self._done.precise.add((entry, self._checkpoint))
            verdicts.note_need_of_precision(entry, self._checkpoint)
        self._done.passed.update((*self._keys(entry), self._keys(entry)))
        if self.has_timed:
            is_fleeting |= speed.engine_ms >= speed.pytorch_ms
            self._done.fleeting[self._race_of(entry)] = speed, expiry() if is_fleeting else 0
        return speed

    def _race_of(self, entry: Entry) -> object:
        return entry, self._conditions, _class_of(self._call.shape), self.is_precise(entry)

    def _keys(self, entry: Entry) -> tuple[object, object]:
        """Within the default ranges one comparison stands for a class of sizes, which all run the same kernels.

        One at each would cost half of what a picture saves. A denoiser's classes also part where its graph does: at a
        batch of 1, which broadcasts, and by the levels at which a side is odd. Its prompts have classes of their own.
        """
        call, shape = self._call, self._call.shape
        sizes: object = shape
        if not Profile.default(entry.family).misses(shape):
            sizes = _class_of(shape)
            if isinstance(call.design, Architecture):
                period = 2 ** call.design.skips[-1][1]
                odd_levels = shape.height % period, shape.width % period
                sizes = sizes, shape.batch == 1, odd_levels, size_class(shape.batch * shape.tokens)
        common = entry, call.network.inspection.revision, call.dtype, self.is_precise(entry)
        return (common, sizes), (common, self._checkpoint)

    def _stored(self, entry: Entry) -> tuple[Shape, Verdict] | None:
        """The verdict for this very shape, or else the latest for its class."""
        shape, by_shape = self._call.shape, verdicts.load(entry).get(self._conditions, {})
        alike = [other for other in by_shape if _class_of(other) == _class_of(shape)]
        nearest = shape if shape in alike else next(reversed(alike), None)
        return nearest and (nearest, by_shape[nearest])


def _class_of(shape: Shape) -> int:
    return size_class(max(shape.batch * shape.height * shape.width, 1))
