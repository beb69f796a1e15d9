"""What the routes do, without FastAPI or Gradio. It imports, and diagnoses, where TensorRT or onnx is broken."""

from __future__ import annotations

import hashlib
import threading
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

from ..engines.choices import winners
from ..engines.store import Store
from ..errors import TrtExtError, UnavailableError
from ..runtime.commands import install_command
from ..swap.reasons import Why
from . import catalogue, inputs, settings
from .extension import Extension
from .measure import measure
from .refusals import Refusal, Refused
from .schemas import (
    BuildInfo,
    CheckpointName,
    DiagnosisInfo,
    Fp8Choice,
    Measurement,
    MeasureRequest,
    ProblemInfo,
    Rebuilds,
    Status,
    StepCachingChoice,
    TaskInfo,
)
from .tasks import Task, Tasks

if TYPE_CHECKING:
    from .library import Library
    from .migration import Migration
    from .status import Observer

OFF = "TensorRT is switched off in Settings."
NOT_MENDED = "After Install/Repair, TensorRT still cannot be used."


class Service:
    def __init__(self, extension: Extension) -> None:
        self.host, self.tasks = extension.host, Tasks()
        self._extension = extension
        self._parts: tuple[Library, Observer] | None = None
        self._measurement: Measurement | None = None
        self._lock = threading.Lock()

    def library(self) -> Library:
        """Raises `UnavailableError` where not even a build is possible."""
        return self._started()[0]

    def migration(self) -> Migration:
        library = self.library()  # first: it says so where onnx cannot be imported
        from .migration import Migration

        return Migration(self.host, library)

    def status(self) -> Status:
        checkpoint = catalogue.selected(self.host)
        try:
            status = self._activity(checkpoint)
        except TrtExtError as error:
            status = Status(state="unavailable", reason=Why.UNAVAILABLE.value, detail=str(error))
        status.checkpoint = CheckpointName(id=checkpoint.id, name=checkpoint.name) if checkpoint else None
        status.tasks = self.tasks.infos()
        status.step_caching = StepCachingChoice(**asdict(self._extension.step_caching()))
        status.step_caching_faults = list(inputs.in_step_caching(*map(self.host.option, settings.STEP_CACHING)))
        if (saved_ms := self._extension.saved_ms) is not None:
            status.gain.saved_seconds = saved_ms / 1000
        status.fp8.enabled = self._extension.wants_fp8()
        if self._parts:
            library = self._parts[0]
            if refusal := library.fp8_refusal():
                status.fp8.refusal = f"{refusal.why.value}\n{refusal.detail}"
            status.queue, status.calls = library.builds(), dict(library.controller.calls)
            shown = repr((library.revision(), list(self.host.checkpoints())))
            status.revision = hashlib.sha256(shown.encode()).hexdigest()[:12]
        return status

    def set_step_caching(self, choice: StepCachingChoice) -> StepCachingChoice:
        chosen = choice.interval, choice.start, choice.end
        inputs.refuse(inputs.in_step_caching(*chosen))
        values: dict[str, object] = dict(zip(settings.STEP_CACHING, chosen, strict=True))
        self._store(values | {settings.WITHOUT_STEP_CACHING: ""})
        return choice

    def set_fp8(self, choice: Fp8Choice) -> Fp8Choice:
        """Switching it off works on any machine."""
        if choice.enabled:
            self.library().require_fp8()
        changes = choice.enabled != self._extension.wants_fp8()
        self._store({settings.FP8: choice.enabled, settings.WITHOUT_FP8: ""})
        if changes and self._parts:
            self._parts[1].forget()
        return choice

    def cover_missed(self) -> BuildInfo:
        library, observer = self._started()
        if builds := [library.cover(need) for need in observer.missed(catalogue.find(self.host, None))]:
            return builds[-1]
        raise Refused(Refusal.NOTHING_MISSED)

    def rebuild_outdated(self, ids: list[str] | None) -> Rebuilds:
        library = self.library()  # first: it says so where onnx cannot be imported
        from .outdated import rebuild_outdated

        return rebuild_outdated(self.host, library, ids)

    def export(self, checkpoint_id: str | None) -> TaskInfo:
        library, checkpoint = self.library(), catalogue.find(self.host, checkpoint_id)
        library.exportable(checkpoint)  # refuses an unsupported one now, not in the background
        return self.tasks.start(
            "export", lambda task: task.lines.extend(map(str, library.export(checkpoint, task.progress))), checkpoint.id
        )

    def measure(self, request: MeasureRequest) -> TaskInfo:
        inputs.refuse(inputs.in_measure(request))
        if reason := self._extension.obstacle():
            raise UnavailableError(f"{reason.why.value}\n{reason.detail}")
        self.library().known(catalogue.find(self.host, None))

        def work(task: Task) -> None:
            self._measurement = measure(self._extension, request, task)

        return self.tasks.start("measure", work)

    def measurement(self) -> Measurement:
        if self._measurement is None:
            raise Refused(Refusal.NO_MEASUREMENT)
        return self._measurement

    def diagnosis(self, again: bool = False) -> DiagnosisInfo:
        diagnosis, kernels = self._extension.diagnosis(again), []
        with suppress(OSError, ValueError):  # The diagnosis must come even where the folder is closed or malformed.
            kernels = winners(Store(self.host.cache_folder()).folder)
        return DiagnosisInfo(
            ok=diagnosis.ok,
            problems=[ProblemInfo(**asdict(problem)) for problem in diagnosis.problems],
            warnings=[ProblemInfo(**asdict(warning)) for warning in diagnosis.warnings],
            facts=[list(fact) for fact in (*diagnosis.facts(), *kernels)],
            bug_report="\n".join([diagnosis.bug_report(), "", *map(": ".join, kernels)]).strip(),
            command=install_command(),
            may_install=self.host.allows_installing(),
        )

    def repair(self) -> TaskInfo:
        if not self.host.allows_installing():
            raise Refused(Refusal.NO_INSTALLING)

        def work(task: Task) -> None:
            if problems := self._extension.repair(task.lines.append).unmended:
                raise UnavailableError(f"{NOT_MENDED}\n{problems[0].summary}\n{problems[0].fix}")

        return self.tasks.start("repair", work)

    def _store(self, options: dict[str, object]) -> None:
        """When a job ends, the host puts back the values that its overrides have replaced."""
        if self._extension.is_overridden(options):
            raise Refused(Refusal.OVERRIDDEN)
        self.host.store(options)

    def _activity(self, checkpoint: catalogue.Listed | None) -> Status:
        if not self.host.option(settings.ENABLED):
            return Status(state="off", reason=OFF)
        if reason := self._extension.obstacle():
            return Status(state="unavailable", reason=reason.why.value, detail=reason.detail)
        if checkpoint is None:
            return Status(state="pytorch", reason=str(Refused(Refusal.NO_SELECTION)))
        return self._started()[1].status(checkpoint, self._extension.wants_fp8())

    def _started(self) -> tuple[Library, Observer]:
        controller = self._extension.controller()
        with self._lock:
            if self._parts is None:
                from .library import Library
                from .status import Observer

                library = Library(self.host, controller)
                self._parts = library, Observer(library, self._extension)
            return self._parts
