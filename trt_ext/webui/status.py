"""What runs the selected checkpoint's UNet, and why. Cheap enough to poll. Imports onnx."""

from __future__ import annotations

from ..engines.cache import Entry
from ..engines.profile import Profile
from ..errors import ModelError
from ..swap.reasons import Reason, Why
from ..swap.router import misses
from . import units
from .catalogue import Listed
from .library import Library
from .passes import Pass
from .preparer import Need
from .schemas import Status

_MENDED_BY_A_BUILD = (Why.NO_ENGINE, Why.NO_FEATURE_ENGINE, Why.NOT_COVERED)


class Observer:
    """Goes by the latest job where that still says something, and otherwise by the cache."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._passes: list[Pass] = []
        self._checkpoint: Listed | None = None  # that was selected when those passes were first seen

    def status(self, checkpoint: Listed) -> Status:
        passes, entries = self._passes_of(checkpoint), self._library.entries()
        outcomes = [outcome for ran in passes for outcome in (*ran.outcomes, *ran.control_outcomes)]
        engines = list(dict.fromkeys(o for o in outcomes if isinstance(o, Entry) and o in entries))
        reasons = [o for o in outcomes if isinstance(o, Reason) and o.why not in _MENDED_BY_A_BUILD]
        if missed := next(iter(self.missed(checkpoint)), None):
            reasons = [ran.uncovered[missed] for ran in passes if missed in ran.uncovered][-1:]
        if not (engines or reasons):
            return self._foreseen(checkpoint, entries)
        status = Status(state="pytorch", engines=[engine.id for engine in engines])
        if engines:
            status.state, status.runner = "mixed" if reasons else "engine", engines[-1].toolchain.label
        elif reasons[0].why is Why.UNSUPPORTED or self._foreseen(checkpoint, entries).state == "unsupported":
            status.state = "unsupported"
        if reasons:
            status.reason, status.detail = reasons[0].why.value, reasons[0].detail
        if missed and missed.shape.is_within_limits:
            status.missed = units.to_ranges(Profile.fixed(missed.shape))
        return status

    def missed(self, checkpoint: Listed) -> list[Need]:
        """The latest job's last call that no engine covers, then those of its other networks at that shape."""
        entries = self._library.entries()
        needs = [need for ran in self._passes_of(checkpoint) for need in list(ran.uncovered)]
        needs = [need for need in reversed(needs) if not any(_covers(entry, need) for entry in entries)]
        return [need for need in needs if need.shape == needs[0].shape]

    def _passes_of(self, checkpoint: Listed) -> list[Pass]:
        if self._passes is not (passes := self._library.controller.passes):
            self._passes, self._checkpoint = passes, checkpoint
        return passes if self._checkpoint == checkpoint else []

    def _foreseen(self, checkpoint: Listed, entries: list[Entry]) -> Status:
        try:
            known = self._library.known(checkpoint)
        except ModelError:
            return Status(state="unsupported", reason=Why.UNSUPPORTED.value)
        toolchain = self._library.toolchain()
        if any(entry.toolchain == toolchain and not entry.purpose and known.is_served_by(entry) for entry in entries):
            return Status(state="ready", runner=toolchain.label)
        return Status(state="pytorch", reason=Why.NO_ENGINE.value)


def _covers(entry: Entry, need: Need) -> bool:
    fits = entry.architecture == need.architecture.id and entry.toolchain == need.toolchain
    return fits and not entry.fingerprint and not misses(entry, need.shape)
