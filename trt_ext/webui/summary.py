"""What ran, in the infotext's words."""

from __future__ import annotations

from collections import Counter

from ..engines.cache import Entry
from ..swap.outcome import Outcomes, Partly, Ran


def summary(outcomes: Outcomes, used_fp8: bool) -> str:
    """A transformer's FP8 engine also runs layers that cannot be rounded, and is then named as a plain one."""
    calls: Counter[str] = Counter()
    for outcome, count in outcomes.items():
        calls[_name(outcome, used_fp8)] += count
    return " + ".join(name if len(calls) == 1 else f"{name} x{count}" for name, count in calls.items())


def _name(ran: Ran, used_fp8: bool) -> str:
    if isinstance(ran, Entry):
        return f"{ran.toolchain.label}{' FP8' * (used_fp8 and ran.features.fp8)} {ran.id}"
    if isinstance(ran, Partly):
        return f"{_name(ran.entry, used_fp8)} {ran.percent}% with {_name(ran.reason, used_fp8)}"
    return f"PyTorch ({ran.culprit or ran.why.name.lower().replace('_', ' ')})"
