"""What ran, in the infotext's words."""

from __future__ import annotations

from collections import Counter

from ..engines.cache import Entry
from ..swap.outcome import Outcomes, Partly, Ran


def summary(outcomes: Outcomes) -> str:
    calls: Counter[str] = Counter()
    for outcome, count in outcomes.items():
        calls[_name(outcome)] += count
    return " + ".join(name if len(calls) == 1 else f"{name} x{count}" for name, count in calls.items())


def _name(ran: Ran) -> str:
    if isinstance(ran, Entry):
        return f"{ran.toolchain.label}{' FP8' * ran.features.fp8} {ran.id}"
    if isinstance(ran, Partly):
        return f"{_name(ran.entry)} {ran.percent}% with {_name(ran.reason)}"
    return f"PyTorch ({ran.culprit or ran.why.name.lower().replace('_', ' ')})"
