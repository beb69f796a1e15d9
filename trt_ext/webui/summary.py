"""What ran, in the infotext's words."""

from __future__ import annotations

from collections import Counter

from ..engines.cache import Entry
from ..swap.outcome import Outcomes


def summary(outcomes: Outcomes) -> str:
    calls: Counter[str] = Counter()
    for outcome, count in outcomes.items():
        if isinstance(outcome, Entry):
            calls[f"{outcome.toolchain.label}{' FP8' * outcome.features.fp8} {outcome.id}"] += count
        else:
            calls[f"PyTorch ({outcome.why.name.lower().replace('_', ' ')})"] += count
    return " + ".join(name if len(calls) == 1 else f"{name} x{count}" for name, count in calls.items())
