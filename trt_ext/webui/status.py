"""Tells what runs the selected checkpoint's UNet, and why. It is cheap enough to poll, and imports onnx."""

from __future__ import annotations

from ..engines.cache import Entry
from ..engines.profile import Profile
from ..errors import ModelError
from ..swap.outcome import MENDED_BY_A_BUILD, Need, engine_of, reason_of, share_of
from ..swap.reasons import Reason, Why
from . import units
from .catalogue import Listed
from .extension import Extension, LatestJob
from .library import Library
from .schemas import Fp8Info, Status

SWITCHED_OFF = "TensorRT was switched off for the latest job, or for a part of it."


class Observer:
    """Goes by the latest job where that still says something, and otherwise by the cache.

    The state is "engine" only if every call of the latest job ran on one.
    """

    def __init__(self, library: Library, extension: Extension) -> None:
        self._library, self._extension = library, extension
        self._job = LatestJob()
        self._checkpoint: Listed | None = None  # This one was selected when that job was first seen.

    def status(self, checkpoint: Listed, wants_fp8: bool) -> Status:
        job, entries = self._job_of(checkpoint), self._library.entries()
        passes = job.passes
        outcomes = dict.fromkeys(outcome for ran in passes for outcome in (*ran.outcomes, *ran.control_outcomes))
        engines = [entry for entry in dict.fromkeys(map(engine_of, outcomes)) if entry and entry in entries]
        fallbacks = list(filter(None, map(reason_of, outcomes)))
        uncovered = self._uncovered(checkpoint)
        reasons = [reason for need, reason in uncovered if not need.architecture.features.fp8]
        reasons += [reason for reason in fallbacks if reason.why not in MENDED_BY_A_BUILD]
        if engines and not reasons and _lacks_an_engine(job, entries):  # A refiner may have none, say.
            reasons = fallbacks
        if not (reasons or job.had_pass_switched_off) and (fallbacks or not engines):
            return self._foreseen(checkpoint, entries, wants_fp8)
        without_fp8 = [reason for ran in passes for reason in ran.without_fp8 if reason.why not in MENDED_BY_A_BUILD]
        without_fp8 += [reason for need, reason in uncovered if need.architecture.features.fp8]
        fp8 = _fp8_info(
            any(ran.used_fp8 for ran in passes) and any(engine.features.fp8 for engine in engines),
            next(iter(without_fp8), None),
        )
        status = Status(state="pytorch", engines=[engine.id for engine in engines], fp8=fp8)
        unsupported = any(reason.why is Why.UNSUPPORTED for reason in reasons)
        if engines:
            status.state = "mixed" if reasons or job.had_pass_switched_off else "engine"
            status.runner = engines[-1].toolchain.label
            status.share = None if job.had_pass_switched_off else _share(job)
        elif unsupported or self._foreseen(checkpoint, entries, False).state == "unsupported":
            status.state = "unsupported"
        if status.state == "engine" and job.gains and all(gain.is_whole for gain in job.gains):
            status.gain.speedup = sum(gain.pytorch_ms for gain in job.gains) / sum(gain.engine_ms for gain in job.gains)
        if reasons:
            status.reason, status.detail = reasons[0].why.value, reasons[0].detail
            status.culprits = list(dict.fromkeys(reason.culprit for reason in reasons if reason.culprit))
        elif job.had_pass_switched_off:
            status.reason = SWITCHED_OFF
        if uncovered and (shape := uncovered[0][0].shape).is_within_limits:
            status.missed = units.to_ranges(Profile.fixed(shape))
        return status

    def missed(self, checkpoint: Listed) -> list[Need]:
        """Returns the latest job's last call that no engine covers, then those of its other networks at that shape."""
        needs = [need for need, _ in self._uncovered(checkpoint)]
        return [need for need in needs if need.shape == needs[0].shape]

    def forget(self) -> None:
        """Stops going by the latest job, after a change that makes it say nothing about the next."""
        self._job, self._checkpoint = self._extension.latest_job, None

    def _uncovered(self, checkpoint: Listed) -> list[tuple[Need, Reason]]:
        """Returns what the latest job missed and no engine covers by now, the last first."""
        entries = self._library.entries()
        missed = [pair for ran in self._job_of(checkpoint).passes for pair in list(ran.uncovered.items())]
        return [(need, why) for need, why in reversed(missed) if not any(_covers(entry, need) for entry in entries)]

    def _job_of(self, checkpoint: Listed) -> LatestJob:
        if self._job is not (job := self._extension.latest_job):
            self._job, self._checkpoint = job, checkpoint
        return job if self._checkpoint == checkpoint else LatestJob()

    def _foreseen(self, checkpoint: Listed, entries: list[Entry], wants_fp8: bool) -> Status:
        try:
            known = self._library.known(checkpoint)
        except ModelError:
            return Status(state="unsupported", reason=Why.UNSUPPORTED.value)
        toolchain = self._library.toolchain()
        serving = [entry for entry in entries if entry.toolchain == toolchain and known.is_served_by(entry)]
        purposes = [entry.purpose for entry in serving if not self._library.is_damaged(entry)]
        fp8 = Fp8Info()
        if wants_fp8:
            lacking = None if ["FP8"] in purposes else Reason(Why.NO_FEATURE_ENGINE, "FP8.")
            obstacle = self._library.fp8_refusal() or lacking
            fp8 = _fp8_info(obstacle is None, obstacle)
        if fp8.used or [] in purposes:
            return Status(state="ready", runner=toolchain.label, fp8=fp8)
        return Status(state="pytorch", reason=Why.NO_ENGINE.value, fp8=fp8)


def _share(job: LatestJob) -> float:
    """The mean over the denoiser's calls."""
    calls = [pair for ran in job.passes for pair in list(ran.outcomes.items())]
    return sum(share_of(ran) * count for ran, count in calls) / max(sum(count for _, count in calls), 1)


def _fp8_info(used: bool, without: Reason | None) -> Fp8Info:
    return Fp8Info(used=used, reason=without.why.value, detail=without.detail) if without else Fp8Info(used=used)


def _lacks_an_engine(job: LatestJob, entries: list[Entry]) -> bool:
    """Whether one of the job's networks still has no engine at all."""
    built = {(entry.architecture, entry.toolchain) for entry in entries}
    needs = {need for ran in job.passes for need in list(ran.needs) if not need.architecture.features.fp8}
    return any((need.architecture.id, need.toolchain) not in built for need in needs)


def _covers(entry: Entry, need: Need) -> bool:
    fits = entry.architecture == need.architecture.id and entry.toolchain == need.toolchain
    return fits and not entry.fingerprint and not entry.profile.gaps(need.shape)
