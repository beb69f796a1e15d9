"""The record of a sampling pass."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from ..engines.cache import Entry
from ..swap.reasons import Reason, Why
from .preparer import Need

MENDED_BY_A_BUILD = (Why.NO_ENGINE, Why.NO_FEATURE_ENGINE, Why.NOT_COVERED)

Outcomes = Counter[Entry | Reason]  # calls, by the engine that ran them or the reason why none did


@dataclass
class Pass:
    preparation: str
    outcomes: Outcomes = field(default_factory=Counter)  # of the UNet
    control_outcomes: Outcomes = field(default_factory=Counter)  # of the ControlNet models
    cached_calls: int = 0  # those of the UNet that reused deep features
    needs: Counter[Need] = field(default_factory=Counter)  # calls that an engine could take, by shape
    uncovered: dict[Need, Reason] = field(default_factory=dict)  # those of them for which a build would help
    without_fp8: list[Reason] = field(default_factory=list)  # why calls did without it, where it was wanted

    @property
    def used_fp8(self) -> bool:
        return any(isinstance(outcome, Entry) and outcome.features.fp8 for outcome in self.outcomes)

    def summary(self) -> str:
        return summary(self.outcomes)


def summary(outcomes: Outcomes) -> str:
    """For the infotext."""
    calls: Counter[str] = Counter()
    for outcome, count in outcomes.items():
        if isinstance(outcome, Entry):
            calls[f"{outcome.toolchain.label}{' FP8' * outcome.features.fp8} {outcome.id}"] += count
        else:
            calls[f"PyTorch ({outcome.why.name.lower().replace('_', ' ')})"] += count
    return " + ".join(name if len(calls) == 1 else f"{name} x{count}" for name, count in calls.items())
