"""The extension's one instance. It exists, and says what is wrong, even where TensorRT or onnx is broken."""

from __future__ import annotations

import logging
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, NamedTuple

from ..engines.store import Store
from ..errors import SettingError, UnavailableError
from ..runtime import installer
from ..runtime.diagnosis import Diagnosis, diagnose
from ..swap.reasons import Reason, Why
from ..swap.step_caching import StepCaching
from . import infotext, settings
from .host import Host
from .infotext import Infotext

if TYPE_CHECKING:
    from ..swap.outcome import Record
    from .controller import Controller
    from .gain import Gain

# A job's own values for two settings, as attributes of its processing object.
JOB_ENABLED, JOB_PREPARATION = settings.ENABLED, settings.PREPARATION
_log = logging.getLogger("trt_ext")


class LatestJob(NamedTuple):
    """The sampling passes of the latest press of Generate or API call, with all the cells of a grid."""

    id: object = None
    passes: tuple[Record, ...] = ()  # The running one is included.
    had_pass_switched_off: bool = False
    gains: tuple[Gain, ...] = ()  # of the passes that have ended


@dataclass
class _Job:
    """One of the host's processing objects while it runs. ADetailer's run within an `outer` one."""

    processing: Any
    outer: _Job | None = None
    infotext: Infotext = field(default_factory=Infotext)
    choice: tuple[StepCaching, bool] | None = None  # These are step caching and FP8 as of its first pass.

    def with_outer_ones(self) -> list[_Job]:
        return [self, *self.outer.with_outer_ones()] if self.outer else [self]

    def overrides(self, keys: Iterable[str]) -> bool:
        return any(key in (getattr(self.processing, "override_settings", None) or ()) for key in keys)

    def write_infotext(self) -> None:
        self.infotext.write(_parameters(self.processing))


class Extension:
    def __init__(self, host: Host) -> None:
        Store(host.cache_folder()).sweep()
        self.host = host
        self.latest_job = LatestJob()
        self.checks = 0  # So many times has an engine been compared with PyTorch since the start.
        self.saved_ms: float | None = None  # It is the sum over the timed calls since the start, once there is one.
        self._lock = threading.RLock()
        self._diagnosis: Diagnosis | None = None
        self._controller: Controller | None = None
        self._logged: Reason | str | None = None
        self._job: _Job | None = None  # This is the innermost running one. The Extras tab has none.
        self._loose_job: _Job | None = None  # This is the latest that a script has sampled outside `processing`.
        self._keeps_engines = False

    def diagnosis(self, again: bool = False) -> Diagnosis:
        """The first call takes about a second, and later ones return its result unless `again` is set."""
        with self._lock:
            if self._diagnosis is None or again:
                self._diagnosis = diagnose()
            return self._diagnosis

    def repair(self, log: Callable[[str], None]) -> Diagnosis:
        self._diagnosis = installer.repair(log)
        return self._diagnosis

    def obstacle(self, building: bool = False) -> Reason | None:
        """Why no engine can run on this machine or, with `building`, be built on it."""
        # A full card may have room later, and the diagnosis tries only the first card.
        passing = ("gpu_full", "old_gpu", "gpu_refused") if self.host.device_index() else ("gpu_full",)
        problems = tuple(problem for problem in self.diagnosis().problems if problem.code not in passing)
        if os.environ.get("TRT_EXT_RUNNER", "").strip().lower() == "onnxruntime":
            problems = tuple(problem for problem in problems if problem.code.endswith("onnx"))
        elif building:
            problems = tuple(problem for problem in problems if problem.code != "no_gpu")
        return Reason(Why.UNAVAILABLE, problems[0].summary) if problems else None

    def controller(self) -> Controller:
        """Raises `UnavailableError` where not even a build is possible."""
        if reason := self.obstacle(building=True):
            raise UnavailableError(f"{reason} See the diagnosis in the TensorRT tab.")
        with self._lock:
            if self._controller is None:
                try:
                    from .controller import Controller

                    self._controller = Controller(self.host)
                except (ImportError, AttributeError) as error:  # a host that has changed its insides, say
                    raise UnavailableError(f"The extension cannot start ({error}). Restart, or update it.") from error
            return self._controller

    @contextmanager
    def processing(self, processing: Any) -> Iterator[None]:
        """Encloses the whole job of one of the host's processing objects."""
        self._inherit(processing)
        self._job = job = _Job(processing, self._job)
        job.write_infotext()  # The dictionary may hold the keys of a grid's previous cell.
        try:
            yield
        finally:
            self._job = job.outer
            if job.outer:
                job.outer.write_infotext()

    @contextmanager
    def sampling(self, processing: Any) -> Iterator[None]:
        """Encloses one sampling pass, runs it on engines where it can, and records what ran."""
        self._inherit(processing)
        job = self._job or self._loose_job_of(processing)
        if _stage(processing) == infotext.FIRST:
            job.infotext.begin_batch(getattr(processing, "iteration", 0))
        if self.latest_job.id != (job_id := self.host.job()):
            self.latest_job = LatestJob(job_id)
        if not getattr(processing, JOB_ENABLED, self.host.option(settings.ENABLED)):
            self.latest_job = self.latest_job._replace(had_pass_switched_off=True)
            self.apply_switch(keep_builds=True)  # It may be off for this job alone.
            _record(job, processing, None)
            yield
            return
        controller = self._usable_controller()
        if controller is None:
            _record(job, processing, None, unavailable=True)
            yield
            return
        preparation = getattr(processing, JOB_PREPARATION, self.host.option(settings.PREPARATION))
        caching, fp8 = self._choice(job, processing)
        try:
            with controller.sampling(preparation, caching, fp8) as ran:
                is_inner = any(ran is other for other in self.latest_job.passes)  # a sampler within a sampler
                self.latest_job = self.latest_job._replace(passes=(*self.latest_job.passes, ran))
                yield
        finally:
            self.apply_switch(keep_builds=hasattr(processing, JOB_ENABLED))  # It may have been turned off meanwhile.
        self.checks += ran.checks
        if not is_inner:
            self._add_gain(controller, ran)
        _record(job, processing, ran, caching)

    @contextmanager
    def picturing(self, network: str, upscaler: Any = None) -> Iterator[None]:
        """Encloses the host's decoding, encoding or upscaling of one picture or batch."""
        job, setting = self._job, settings.UPSCALERS if network == "upscaler" else settings.VAE
        processing = job.processing if job else None
        enabled = getattr(processing, JOB_ENABLED, self.host.option(settings.ENABLED)) and self.host.option(setting)
        controller = self._usable_controller() if enabled else None
        module: Any = controller and (upscaler if network == "upscaler" else controller.adapter.vae_half(network))
        if controller is None or not hasattr(module, "named_modules"):
            yield
            return
        preparation = getattr(processing, JOB_PREPARATION, self.host.option(settings.PREPARATION))
        try:
            with controller.picturing(network, module, preparation) as ran:
                yield
        finally:
            self.apply_switch(keep_builds=hasattr(processing, JOB_ENABLED))
        self.checks += ran.checks
        if job:
            job.infotext.add(network, ran)
            job.write_infotext()

    @contextmanager
    def retouching(self, processing: Any) -> Iterator[None]:
        """Encloses what scripts such as ADetailer do to one finished picture of a batch."""
        if self._job and self._job.processing is processing:
            self._job.infotext.begin_picture()
            self._job.write_infotext()
        yield

    @contextmanager
    def keeping_engines(self) -> Iterator[None]:
        """Leaves the engines loaded between jobs, even while the switch in Settings is off."""
        self._keeps_engines = True
        try:
            yield
        finally:
            self._keeps_engines = False
            self.apply_switch()

    def is_overridden(self, keys: Iterable[str]) -> bool:
        """Whether the running job has its own value for one of these settings."""
        job = self._job
        return job is not None and any(each.overrides(keys) for each in job.with_outer_ones())

    def step_caching(self) -> StepCaching:
        """Returns the settings' choice, which counts as off where they make no sense."""
        try:
            return StepCaching(*map(self.host.option, settings.STEP_CACHING))
        except SettingError as error:
            if self._logged != str(error):
                self._logged = str(error)
                _log.warning("Step caching is off. %s", error)
            return StepCaching()

    def wants_fp8(self) -> bool:
        """`override_settings` lets any value through, such as the text "False"."""
        return self.host.option(settings.FP8) is True

    def complete_pasted(self, parameters: dict[str, Any]) -> None:
        """A picture whose infotext does not name step caching or FP8 was made without it."""
        if "Steps" not in parameters:
            return
        if self.step_caching().interval > 1:
            parameters.setdefault(settings.STEP_CACHING_KEYS[0], "1")
        if self.wants_fp8():
            parameters.setdefault(settings.FP8_KEY, "False")  # The hosts read any other text as true.
        for setting, key in (
            (settings.WITHOUT_STEP_CACHING, settings.WITHOUT_STEP_CACHING_KEY),
            (settings.WITHOUT_FP8, settings.WITHOUT_FP8_KEY),
        ):
            if self.host.option(setting):
                parameters.setdefault(key, "")

    def step(self) -> None:
        if self._controller:
            self._controller.step()

    def apply_switch(self, keep_builds: bool = False) -> None:
        if self._controller and not self.host.option(settings.ENABLED) and not self._keeps_engines:
            self._controller.switch_off()
            if not keep_builds:
                self._controller.preparer.queue.drop_automatic()

    def _add_gain(self, controller: Controller, ran: Record) -> None:
        from .gain import gain_of

        gain = gain_of(ran, self.host.device_index(), controller.adapter.attention().name)
        self.latest_job = self.latest_job._replace(gains=(*self.latest_job.gains, gain))
        if gain.engine_ms and not self._keeps_engines:  # Measure's pictures save nobody any time.
            self.saved_ms = (self.saved_ms or 0) + gain.pytorch_ms - gain.engine_ms

    def _inherit(self, processing: Any) -> None:
        """ADetailer's job is a new object, but belongs to the same cell of a grid."""
        for name in (JOB_ENABLED, JOB_PREPARATION):
            if self._job and hasattr(self._job.processing, name) and not hasattr(processing, name):
                setattr(processing, name, getattr(self._job.processing, name))

    def _loose_job_of(self, processing: Any) -> _Job:
        """Finds the picture of a pass that a script samples outside `processing`. A first pass begins a new one."""
        job, stage = self._loose_job, _stage(processing)
        shares_dictionary = job is not None and _parameters(job.processing) is _parameters(processing)
        if job is None or not (stage == infotext.ADETAILER or (stage == infotext.HIRES and shares_dictionary)):
            # The processing object itself would keep its tensors and its model alive.
            job = self._loose_job = _Job(SimpleNamespace(extra_generation_params=_parameters(processing)))
        job.choice = None
        return job

    def _choice(self, job: _Job, processing: Any) -> tuple[StepCaching, bool]:
        """Returns step caching and FP8 for a pass. An infotext has one value of each, so a job keeps its first."""
        stage = _stages(job, processing)[-1][1]
        chooser = job if job.overrides((*settings.STEP_CACHING, settings.FP8)) else job.with_outer_ones()[-1]
        caching, fp8 = chooser.choice = chooser.choice or (self.step_caching(), self.wants_fp8())

        def is_named_in(setting: str) -> bool:
            return stage.lower() in re.findall(r"\w+", str(self.host.option(setting)).lower())

        if is_named_in(settings.WITHOUT_STEP_CACHING):
            caching = StepCaching()
        return caching, fp8 and not is_named_in(settings.WITHOUT_FP8)

    def _usable_controller(self) -> Controller | None:
        reason = self.obstacle()
        try:
            if reason is None:
                return self.controller()
        except UnavailableError as error:
            reason = Reason(Why.UNAVAILABLE, str(error))
        if reason != self._logged:
            self._logged = reason
            _log.warning("Running on PyTorch. %s The TensorRT tab says how to mend it.", reason)
        return None


def _parameters(processing: Any) -> dict[str, Any]:
    return getattr(processing, "extra_generation_params", {})


def _stage(processing: Any) -> str:
    if getattr(processing, "_ad_inner", False):
        return infotext.ADETAILER
    return infotext.HIRES if getattr(processing, "is_hr_pass", False) else infotext.FIRST


def _stages(job: _Job, processing: Any) -> list[tuple[_Job, str]]:
    """Returns each job whose picture the pass shapes, the outermost last, with the stage that it is for that job."""
    stage = _stage(processing)
    for_outer = infotext.ADETAILER if stage == infotext.ADETAILER else infotext.INNER
    return [(each, stage if each is job else for_outer) for each in job.with_outer_ones()]


def _record(
    job: _Job, processing: Any, ran: Record | None, caching: StepCaching | None = None, unavailable: bool = False
) -> None:
    for each, stage in reversed(_stages(job, processing)):
        each.infotext.add(stage, ran, caching, unavailable)
        each.write_infotext()
