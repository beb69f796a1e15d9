"""Long work other than builds. It runs in the background, so that it outlasts a reload of the page."""

from __future__ import annotations

import itertools
import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from ..errors import TrtExtError
from .refusals import Refusal, Refused
from .schemas import State, TaskInfo, TaskKind

SEE_CONSOLE = "The WebUI's console has the details."
_SHOWN_LINES = 40
_log = logging.getLogger("trt_ext")


class Cancelled(Exception):
    """Ends a task's work on request."""


@dataclass
class Task:
    kind: TaskKind
    checkpoint: str | None = None
    id: int = field(default_factory=itertools.count(1).__next__)
    state: State = "running"
    phase: str = ""
    done: float = 0
    lines: list[str] = field(default_factory=list)
    error: str = ""
    cancelled: bool = False
    on_cancel: Callable[[], None] | None = None

    def progress(self, done: float, phase: str = "") -> None:
        """Also where a cancelled task stops."""
        if self.cancelled:
            raise Cancelled
        self.done, self.phase = done, phase

    def info(self) -> TaskInfo:
        return TaskInfo(
            kind=self.kind,
            id=self.id,
            state=self.state,
            checkpoint=self.checkpoint,
            phase=self.phase,
            done=self.done,
            lines=self.lines[-_SHOWN_LINES:],
            error=self.error,
        )


class Tasks:
    """One of each kind at a time. The latest of each kind is kept."""

    def __init__(self) -> None:
        self._latest: dict[TaskKind, Task] = {}
        self._lock = threading.Lock()

    def infos(self) -> list[TaskInfo]:
        with self._lock:
            return [task.info() for task in self._latest.values()]

    def start(self, kind: TaskKind, work: Callable[[Task], object], checkpoint: str | None = None) -> TaskInfo:
        with self._lock:
            if kind in self._latest and self._latest[kind].state == "running":
                raise Refused(Refusal.BUSY)
            self._latest[kind] = task = Task(kind, checkpoint)
        threading.Thread(target=_run, args=(task, work), name=f"trt-ext {kind}", daemon=True).start()
        return task.info()

    def cancel(self, kind: TaskKind) -> TaskInfo:
        """Never a repair: stopping pip would leave half an install."""
        task = self._latest.get(kind)
        if task is None or task.state != "running" or kind == "repair":
            raise Refused(Refusal.NO_TASK)
        task.cancelled = True
        if on_cancel := task.on_cancel:
            on_cancel()
        return task.info()


def _run(task: Task, work: Callable[[Task], object]) -> None:
    try:
        work(task)
    except Cancelled:
        task.state = "cancelled"
    except TrtExtError as error:
        task.error, task.state = str(error), "failed"
    except Exception as error:  # the host's own, such as running out of memory
        _log.exception("The %s failed.", task.kind)
        first_line = str(error).partition("\n")[0]
        task.error, task.state = f"{type(error).__name__}: {first_line}\n{SEE_CONSOLE}", "failed"
    else:
        task.done, task.state = 1, "done"
