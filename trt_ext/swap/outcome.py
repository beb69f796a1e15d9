"""What ran a call, and the counts and log lines that are kept of it."""

from __future__ import annotations

import logging
from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from ..engines.cache import Entry
from ..engines.profile import LIMITS, Profile, Shape
from ..engines.toolchain import Toolchain
from ..models.architecture import Design
from ..models.table import Model
from ..models.unet.recognise import family
from .reasons import Reason, Why

MENDED_BY_A_BUILD = (Why.NO_ENGINE, Why.NO_FEATURE_ENGINE, Why.NOT_COVERED)
_log = logging.getLogger("trt_ext")

Outcomes = Counter[Entry | Reason]  # calls, by the engine that ran them or the reason why none did


class Need(NamedTuple):
    """An engine that could take a call, whether or not it has been built."""

    architecture: Design
    toolchain: Toolchain
    shape: Shape

    @property
    def profile(self) -> Profile | None:
        """The ranges that such an engine is built with. None for a shape past the limits."""
        return Profile.for_call(family(self.architecture), self.shape)

    @property
    def too_large(self) -> Reason:
        return Reason(Why.NOT_COVERED, f"{self.shape} is past the limit of {LIMITS}.")


class Outcome(NamedTuple):
    ran: Entry | Reason  # the engine, or why PyTorch made the call
    needs: tuple[tuple[Need, Entry | Reason], ...] = ()  # with what serves each; FP8's comes before the plain one
    without_fp8: Reason | None = None  # why the call did without FP8, where that was wanted
    is_cached: bool = False  # it reused an earlier step's deep features
    checks: int = 0  # the comparisons with PyTorch that came before it


@dataclass
class Record:
    """All that ran in one pass."""

    outcomes: Outcomes = field(default_factory=Counter)
    control_outcomes: Outcomes = field(default_factory=Counter)  # of the networks that steer the denoiser
    cached_calls: int = 0
    checks: int = 0
    needs: Counter[Need] = field(default_factory=Counter)  # the calls that an engine could take
    uncovered: dict[Need, Reason] = field(default_factory=dict)  # those of them that a build on request would help
    without_fp8: list[Reason] = field(default_factory=list)

    @property
    def used_fp8(self) -> bool:
        return any(isinstance(outcome, Entry) and outcome.features.fp8 for outcome in self.outcomes)

    def note(self, model: Model, outcome: Outcome) -> None:
        outcomes = self.control_outcomes if model.steers else self.outcomes
        if isinstance(outcome.ran, Entry) and outcome.ran not in outcomes:
            outcome.ran.mark_used()
        outcomes[outcome.ran] += 1
        self.cached_calls += outcome.is_cached
        self.checks += outcome.checks
        if outcome.without_fp8 and outcome.without_fp8 not in self.without_fp8:
            self.without_fp8.append(outcome.without_fp8)
        for need, served in outcome.needs:
            self.needs[need] += 1
            if isinstance(served, Reason) and served.why in (Why.NOT_COVERED, Why.NO_FEATURE_ENGINE):
                self.uncovered[need] = served


class Ledger:
    """All that ran one network since the start. It logs each reason the first time."""

    def __init__(self, model: Model) -> None:
        self.calls: Counter[str] = Counter()  # by an engine's id, or "pytorch"
        self.last: Outcome | None = None
        self.model = model
        self._told: set[tuple[str, Reason]] = set()

    def note(self, outcome: Outcome) -> None:
        self.last = outcome
        self.calls[outcome.ran.id if isinstance(outcome.ran, Entry) else "pytorch"] += 1
        if outcome.without_fp8:
            self._tell("Running without FP8.", outcome.without_fp8)
        if isinstance(outcome.ran, Reason):
            self._tell(f"Running {self.model.title} on PyTorch.", outcome.ran)

    def _tell(self, what: str, reason: Reason) -> None:
        if (what, reason) not in self._told:
            self._told.add((what, reason))
            _log.warning("%s %s", what, reason)
