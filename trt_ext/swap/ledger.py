"""What ran each call of one network."""

from __future__ import annotations

import logging
from collections import Counter

from ..engines.cache import Entry
from .reasons import Reason

_log = logging.getLogger("trt_ext")


class Ledger:
    def __init__(self, name: str) -> None:
        """`name` is the network's in the log, with a space after it; the UNet has none."""
        self.calls: Counter[str] = Counter()  # by an engine's id, or "pytorch"
        self.last: Entry | Reason | None = None
        self._name = name
        self._used: set[Entry] = set()
        self._told: set[tuple[str, Reason]] = set()

    def note(self, outcome: Entry | Reason) -> None:
        self.last = outcome
        self.calls[outcome.id if isinstance(outcome, Entry) else "pytorch"] += 1
        if isinstance(outcome, Reason):
            self.tell(f"Running {self._name}on PyTorch.", outcome)
        elif outcome not in self._used:
            self._used.add(outcome)
            outcome.mark_used()

    def tell(self, what: str, reason: Reason) -> None:
        """Logs it the first time."""
        if (what, reason) not in self._told:
            self._told.add((what, reason))
            _log.warning("%s %s", what, reason)

    def begin_job(self) -> None:
        """An engine's last use is written to the disk once a job."""
        self._used.clear()
