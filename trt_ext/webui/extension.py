"""The extension's one instance. It exists, and says what is wrong, even where TensorRT or onnx is broken."""

from __future__ import annotations

import logging
import os
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import astuple
from typing import TYPE_CHECKING, Any

from ..errors import SettingError, UnavailableError
from ..runtime import installer
from ..runtime.diagnosis import Diagnosis, diagnose
from ..swap.reasons import Reason, Why
from ..swap.step_caching import StepCaching
from . import settings
from .host import Host

if TYPE_CHECKING:
    from ..swap.outcome import Outcomes, Record
    from .controller import Controller

# A job's own values for two settings, as attributes of its processing object.
JOB_ENABLED, JOB_PREPARATION = settings.ENABLED, settings.PREPARATION
INFOTEXT_KEY = "UNet runner"
CACHED_KEY = "Cached calls"
_CONTROL_KEY = "Control runner"  # the ControlNet extensions take a key that starts with their name for a unit
# The setting and the infotext's key for each network that is no UNet.
_PICTURE_NETWORKS = {
    "vae-decoder": (settings.VAE, "VAE decoder runner"),
    "vae-encoder": (settings.VAE, "VAE encoder runner"),
    "upscaler": (settings.UPSCALERS, "Upscaler runner"),
}
_log = logging.getLogger("trt_ext")


class Extension:
    def __init__(self, host: Host) -> None:
        self.host = host
        self._lock = threading.RLock()
        self._diagnosis: Diagnosis | None = None
        self._controller: Controller | None = None
        self._told: Reason | str | None = None
        self._parameters: dict[str, Any] = {}  # the infotext of the latest job that was not ADetailer's
        self._detailed: Outcomes = Counter()  # what ADetailer has run for it
        self._job: Any = None  # the running one; the Extras tab has none
        self._pictured: dict[str, Outcomes] = {}  # what has run for it, by network

    def diagnosis(self, again: bool = False) -> Diagnosis:
        """The first takes about a second."""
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
    def sampling(self, job: Any) -> Iterator[None]:
        """Around one sampling pass of `job`, the host's processing object."""
        self._inherit(job)
        if not _is_detailing(job):
            self._parameters, self._detailed = getattr(job, "extra_generation_params", {}), Counter()
            self._parameters.pop(f"ADetailer {INFOTEXT_KEY}", None)
            if not getattr(job, "is_hr_pass", False):  # a new picture; its later passes can only add the key
                self._parameters.pop(settings.FP8_KEY, None)
        if not getattr(job, JOB_ENABLED, self.host.option(settings.ENABLED)):
            self.apply_switch(keep_builds=True)  # it may be off for this job alone
            _write_infotext(job, None)
            yield
            return
        controller = self._usable_controller()
        if controller is None:
            _write_infotext(job, "PyTorch (unavailable)")
            yield
            return
        preparation = getattr(job, JOB_PREPARATION, self.host.option(settings.PREPARATION))
        try:
            with controller.sampling(preparation, caching := self.step_caching(), self.wants_fp8()) as ran:
                yield
        finally:
            self.apply_switch(keep_builds=hasattr(job, JOB_ENABLED))  # it may have been turned off meanwhile
        self._report(job, ran, caching)

    @contextmanager
    def processing(self, job: Any) -> Iterator[None]:
        """Around the whole of `job`. ADetailer's lie within another."""
        self._inherit(job)
        outer = self._job, self._pictured
        self._job, self._pictured = job, {}
        for _, key in _PICTURE_NETWORKS.values():  # the jobs of a grid share their dictionary
            getattr(job, "extra_generation_params", {}).pop(key, None)
        if not _is_detailing(job):  # a hires pass may come without a first pass
            getattr(job, "extra_generation_params", {}).pop(settings.FP8_KEY, None)
        try:
            yield
        finally:
            self._job, self._pictured = outer

    @contextmanager
    def picturing(self, network: str, upscaler: Any = None) -> Iterator[None]:
        """Around the host's decoding, encoding or upscaling of one picture or batch."""
        job, (setting, key) = self._job, _PICTURE_NETWORKS[network]
        enabled = getattr(job, JOB_ENABLED, self.host.option(settings.ENABLED)) and self.host.option(setting)
        controller = self._usable_controller() if enabled else None
        module: Any = controller and (upscaler if network == "upscaler" else controller.adapter.vae_half(network))
        if controller is None or not hasattr(module, "named_modules"):
            yield
            return
        from .summary import summary  # imports onnx

        preparation = getattr(job, JOB_PREPARATION, self.host.option(settings.PREPARATION))
        try:
            with controller.picturing(network, module, preparation) as ran:
                yield
        finally:
            self.apply_switch(keep_builds=hasattr(job, JOB_ENABLED))
        if job is not None and ran.outcomes:
            self._pictured[network] = self._pictured.get(network, Counter()) + ran.outcomes
            job.extra_generation_params[key] = summary(self._pictured[network])

    def step_caching(self) -> StepCaching:
        """Off where the settings make no sense."""
        try:
            return StepCaching(*map(self.host.option, settings.STEP_CACHING))
        except SettingError as error:
            if self._told != str(error):
                self._told = str(error)
                _log.warning("Step caching is off. %s", error)
            return StepCaching()

    def wants_fp8(self) -> bool:
        """`override_settings` lets any value through, such as the text "False"."""
        return self.host.option(settings.FP8) is True

    def complete_pasted(self, parameters: dict[str, Any]) -> None:
        """A picture whose infotext does not name step caching or FP8 was made without it."""
        if "Steps" in parameters and self.step_caching().interval > 1:
            parameters.setdefault(settings.STEP_CACHING_KEYS[0], "1")
        if "Steps" in parameters and self.wants_fp8():
            parameters.setdefault(settings.FP8_KEY, "False")  # the hosts read any other text as true

    def step(self) -> None:
        if self._controller:
            self._controller.step()

    def apply_switch(self, keep_builds: bool = False) -> None:
        if self._controller and not self.host.option(settings.ENABLED):
            self._controller.switch_off()
            if not keep_builds:
                self._controller.preparer.queue.drop_automatic()

    def _inherit(self, job: Any) -> None:
        """ADetailer's job is a new object, but belongs to the same cell of a grid."""
        for name in (JOB_ENABLED, JOB_PREPARATION):
            if hasattr(self._job, name) and not hasattr(job, name):
                setattr(job, name, getattr(self._job, name))

    def _report(self, job: Any, ran: Record, caching: StepCaching) -> None:
        from .summary import summary  # imports onnx

        if set(ran.outcomes) == {Reason(Why.UNSUPPORTED)}:
            _write_infotext(job, None)
            return
        _write_infotext(job, summary(ran.outcomes), summary(ran.control_outcomes), ran.cached_calls, caching)
        if _is_detailing(job):  # the finished picture gets the outer job's infotext
            self._detailed += ran.outcomes
            self._parameters[f"ADetailer {INFOTEXT_KEY}"] = summary(self._detailed)
        if ran.used_fp8:
            for parameters in (getattr(job, "extra_generation_params", {}), self._parameters):
                parameters[settings.FP8_KEY] = True

    def _usable_controller(self) -> Controller | None:
        reason = self.obstacle()
        try:
            if reason is None:
                return self.controller()
        except UnavailableError as error:
            reason = Reason(Why.UNAVAILABLE, str(error))
        if reason != self._told:
            self._told = reason
            _log.warning("Running on PyTorch. %s The TensorRT tab says how to mend it.", reason)
        return None


def _is_detailing(job: Any) -> bool:
    return getattr(job, "_ad_inner", False)


def _write_infotext(
    job: Any, unet: str | None, control: str | None = None, cached_calls: int = 0, caching: StepCaching | None = None
) -> None:
    """A job that is a copy of another, as in a grid, shares its dictionary, so an old value is removed too."""
    parameters, prefix = getattr(job, "extra_generation_params", {}), "Hires " * getattr(job, "is_hr_pass", False)
    values: dict[str, Any] = {prefix + INFOTEXT_KEY: unet or None, prefix + _CONTROL_KEY: control or None}
    values |= dict.fromkeys((*settings.STEP_CACHING_KEYS, prefix + CACHED_KEY))
    if caching and caching.interval > 1:
        values |= dict(zip(settings.STEP_CACHING_KEYS, astuple(caching), strict=True))
        values[prefix + CACHED_KEY] = cached_calls
    for key, value in values.items():
        if value is None:
            parameters.pop(key, None)
        else:
            parameters[key] = value
