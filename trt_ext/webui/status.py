"""What runs the selected checkpoint's UNet, and why. Cheap enough to poll. Imports onnx."""

from __future__ import annotations

from ..engines.cache import Entry
from ..engines.profile import Profile
from ..errors import ModelError
from ..swap.outcome import MENDED_BY_A_BUILD, Need, Record
from ..swap.reasons import Reason, Why
from ..swap.router import misses
from . import units
from .catalogue import Listed
from .library import Library
from .schemas import Fp8Info, Status


class Observer:
    """Goes by the latest job where that still says something, and otherwise by the cache."""

    def __init__(self, library: Library) -> None:
        self._library = library
        self._passes: list[Record] = []
        self._checkpoint: Listed | None = None  # that was selected when those passes were first seen

    def status(self, checkpoint: Listed, wants_fp8: bool) -> Status:
        passes, entries = self._passes_of(checkpoint), self._library.entries()
        outcomes = [outcome for ran in passes for outcome in (*ran.outcomes, *ran.control_outcomes)]
        engines = list(dict.fromkeys(o for o in outcomes if isinstance(o, Entry) and o in entries))
        reasons = [o for o in outcomes if isinstance(o, Reason) and o.why not in MENDED_BY_A_BUILD]
        uncovered = self._uncovered(checkpoint)
        reasons = [reason for need, reason in uncovered if not need.architecture.features.fp8] or reasons
        if not (engines or reasons):
            return self._foreseen(checkpoint, entries, wants_fp8)
        without_fp8 = [reason for ran in passes for reason in ran.without_fp8 if reason.why not in MENDED_BY_A_BUILD]
        without_fp8 += [reason for need, reason in uncovered if need.architecture.features.fp8]
        fp8 = _fp8_info(any(engine.features.fp8 for engine in engines), next(iter(without_fp8), None))
        status = Status(state="pytorch", engines=[engine.id for engine in engines], fp8=fp8)
        if engines:
            status.state, status.runner = "mixed" if reasons else "engine", engines[-1].toolchain.label
        elif reasons[0].why is Why.UNSUPPORTED or self._foreseen(checkpoint, entries, False).state == "unsupported":
            status.state = "unsupported"
        if reasons:
            status.reason, status.detail = reasons[0].why.value, reasons[0].detail
        if uncovered and (shape := uncovered[0][0].shape).is_within_limits:
            status.missed = units.to_ranges(Profile.fixed(shape))
        return status

    def missed(self, checkpoint: Listed) -> list[Need]:
        """The latest job's last call that no engine covers, then those of its other networks at that shape."""
        needs = [need for need, _ in self._uncovered(checkpoint)]
        return [need for need in needs if need.shape == needs[0].shape]

    def forget(self) -> None:
        """The latest job says nothing about the next."""
        self._passes, self._checkpoint = self._library.controller.passes, None

    def _uncovered(self, checkpoint: Listed) -> list[tuple[Need, Reason]]:
        """What the latest job missed and no engine covers by now, the last first."""
        entries = self._library.entries()
        missed = [pair for ran in self._passes_of(checkpoint) for pair in list(ran.uncovered.items())]
        return [(need, why) for need, why in reversed(missed) if not any(_covers(entry, need) for entry in entries)]

    def _passes_of(self, checkpoint: Listed) -> list[Record]:
        if self._passes is not (passes := self._library.controller.passes):
            self._passes, self._checkpoint = passes, checkpoint
        return passes if self._checkpoint == checkpoint else []

    def _foreseen(self, checkpoint: Listed, entries: list[Entry], wants_fp8: bool) -> Status:
        try:
            known = self._library.known(checkpoint)
        except ModelError:
            return Status(state="unsupported", reason=Why.UNSUPPORTED.value)
        toolchain = self._library.toolchain()
        purposes = [entry.purpose for entry in entries if entry.toolchain == toolchain and known.is_served_by(entry)]
        fp8 = Fp8Info()
        if wants_fp8:
            lacking = None if ["FP8"] in purposes else Reason(Why.NO_FEATURE_ENGINE, "FP8.")
            obstacle = self._library.fp8_refusal() or lacking
            fp8 = _fp8_info(obstacle is None, obstacle)
        if fp8.used or [] in purposes:
            return Status(state="ready", runner=toolchain.label, fp8=fp8)
        return Status(state="pytorch", reason=Why.NO_ENGINE.value, fp8=fp8)


def _fp8_info(used: bool, without: Reason | None) -> Fp8Info:
    return Fp8Info(used=used, reason=without.why.value, detail=without.detail) if without else Fp8Info(used=used)


def _covers(entry: Entry, need: Need) -> bool:
    fits = entry.architecture == need.architecture.id and entry.toolchain == need.toolchain
    return fits and not entry.fingerprint and not misses(entry, need.shape)
