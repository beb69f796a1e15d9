"""The record of a sampling pass."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field

from ..engines.cache import Entry
from ..swap.reasons import Reason
from .preparer import Need

Outcomes = Counter[Entry | Reason]  # calls, by the engine that ran them or the reason why none did


@dataclass
class Pass:
    preparation: str
    outcomes: Outcomes = field(default_factory=Counter)  # of the UNet
    control_outcomes: Outcomes = field(default_factory=Counter)  # of the ControlNet models
    cached_calls: int = 0  # those of the UNet that reused deep features
    needs: Counter[Need] = field(default_factory=Counter)  # calls that an engine could take, by shape
    uncovered: dict[Need, Reason] = field(default_factory=dict)  # those of them for which a build would help

    def summary(self) -> str:
        return summary(self.outcomes)


def summary(outcomes: Outcomes) -> str:
    """For the infotext."""
    calls: Counter[str] = Counter()
    for outcome, count in outcomes.items():
        if isinstance(outcome, Entry):
            calls[f"{outcome.toolchain.label} {outcome.id}"] += count
        else:
            calls[f"PyTorch ({outcome.why.name.lower().replace('_', ' ')})"] += count
    return " + ".join(name if len(calls) == 1 else f"{name} x{count}" for name, count in calls.items())
