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


class Partly(NamedTuple):
    """A call that ran block by block."""

    entry: Entry
    percent: int  # of the work that ran on the engine, from 1 to 99
    reason: Reason  # why the rest ran on PyTorch


Ran = Entry | Partly | Reason  # the engine that made a call, or why PyTorch made some or all of it
Outcomes = Counter[Ran]


def engine_of(ran: Ran | None) -> Entry | None:
    return ran.entry if isinstance(ran, Partly) else ran if isinstance(ran, Entry) else None


def reason_of(ran: Ran | None) -> Reason | None:
    return ran.reason if isinstance(ran, Partly) else ran if isinstance(ran, Reason) else None


def share_of(ran: Ran) -> float:
    """That of the call's work which an engine did."""
    return ran.percent / 100 if isinstance(ran, Partly) else float(isinstance(ran, Entry))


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
    ran: Ran
    needs: tuple[tuple[Need, Entry | Reason], ...] = ()  # with what serves each; FP8's comes before the plain one
    without_fp8: Reason | None = None  # why the call did without FP8, where that was wanted
    is_cached: bool = False  # it reused an earlier step's deep features
    checks: int = 0  # the comparisons with PyTorch that came before it


@dataclass
class Record:
    """All that ran in one pass."""

    outcomes: Outcomes = field(default_factory=Counter)
    control_outcomes: Outcomes = field(default_factory=Counter)  # of the networks that steer the denoiser
    used_fp8: bool = False
    cached_calls: int = 0
    checks: int = 0
    needs: Counter[Need] = field(default_factory=Counter)  # the calls that an engine could take
    uncovered: dict[Need, Reason] = field(default_factory=dict)  # those of them that a build on request would help
    without_fp8: list[Reason] = field(default_factory=list)

    @property
    def was_wholly_on_engines(self) -> bool:
        return all(isinstance(outcome, Entry) for outcome in self.outcomes)

    @property
    def first_reason(self) -> Reason | None:
        return next(filter(None, map(reason_of, self.outcomes)), None)

    def note(self, model: Model, outcome: Outcome) -> None:
        outcomes = self.control_outcomes if model.steers else self.outcomes
        if (entry := engine_of(outcome.ran)) and outcome.ran not in outcomes:
            entry.mark_used()
        outcomes[outcome.ran] += 1
        self.used_fp8 |= bool(entry and entry.features.fp8 and not outcome.without_fp8)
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
        self.calls[entry.id if (entry := engine_of(outcome.ran)) else "pytorch"] += 1
        if outcome.without_fp8:
            self._tell("Running without FP8.", outcome.without_fp8)
        if isinstance(outcome.ran, Reason):
            self._tell(f"Running {self.model.title} on PyTorch.", outcome.ran)
        elif isinstance(outcome.ran, Partly):
            self._tell(f"Running {self.model.title} block by block, and partly on PyTorch.", outcome.ran.reason)

    def _tell(self, what: str, reason: Reason) -> None:
        if (what, reason) not in self._told:
            self._told.add((what, reason))
            _log.warning("%s %s", what, reason)
