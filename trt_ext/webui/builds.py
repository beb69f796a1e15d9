"""The queue of builds: one at a time, in the background, at low priority."""

from __future__ import annotations

import itertools
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum
from typing import Literal

from ..engines.cache import EngineCache, Entry, Weights
from ..engines.jobs import Control
from ..engines.profile import Profile
from ..engines.toolchain import Toolchain
from ..errors import BuildCancelled, TrtExtError
from ..models.architecture import Design

_POLL_SECONDS = 1.0
_KEPT = 20  # The tab shows so many failed builds, and as many that have ended otherwise.
_log = logging.getLogger("trt_ext")

State = Literal["queued", "running", "done", "failed", "cancelled"]


class Urgency(IntEnum):
    COVERAGE = 1  # a model's first engine
    ASKED = 2
    AWAITED = 3  # a job stands still for it, so it is neither paused nor held for memory


@dataclass(eq=False)
class Build(Control):
    architecture: Design
    profile: Profile
    toolchain: Toolchain
    urgency: Urgency
    bake: Weights | None = None
    device: int = 0
    replaces: Entry | None = None  # It is deleted once this build has succeeded.
    id: int = field(default_factory=itertools.count(1).__next__)
    state: State = "queued"
    phase: str = ""
    done: float = 0
    started: float | None = None
    ended: float | None = None
    entry: Entry | None = None
    error: str = ""
    _stop: State | None = None  # what it becomes once its process has stopped

    def __post_init__(self) -> None:
        self.checkpoint = self.bake.name if self.bake else None  # the one that is baked
        self.asked = self.urgency == Urgency.ASKED  # It stays true when a waiting job raises the urgency.

    @property
    def open(self) -> bool:
        return self.state in ("queued", "running")

    def progress(self, phase: str, done: float) -> None:
        self.phase, self.done = phase, done

    def cancelled(self) -> bool:
        return self._stop is not None

    def _key(self) -> object:
        return self.architecture.id, self.profile, self.toolchain, self.checkpoint, self.replaces


class BuildQueue:
    """`short_of_memory` holds builds back."""

    def __init__(self, cache: EngineCache, short_of_memory: Callable[[], bool]) -> None:
        self.paused = False
        self.waiting_for_memory = False
        self._cache, self._short_of_memory = cache, short_of_memory
        self._builds: list[Build] = []
        self._given_up: dict[object, Build] = {}
        self._changed = threading.Condition()
        self._worker: threading.Thread | None = None

    def builds(self) -> list[Build]:
        """Lists the builds, oldest first."""
        with self._changed:
            return list(self._builds)

    def add(self, build: Build) -> Build:
        """Queues a build and returns it, or returns an equal one that is there.

        One that was cancelled is tried again only when a job or a user needs it, and a failed one only when asked.
        """
        with self._changed:
            if same := next((b for b in self._builds if b.open and not b._stop and b._key() == build._key()), None):
                same.urgency = max(same.urgency, build.urgency)
                same.asked |= build.asked
                self._changed.notify_all()
                return same
            earlier = self._given_up.get(build._key())
            if earlier and (build.urgency < Urgency.ASKED or (build.urgency == Urgency.AWAITED and earlier.error)):
                return earlier
            self._given_up.pop(build._key(), None)
            failed = [b for b in self._builds if b.state == "failed" and b._key() != build._key()][-_KEPT:]
            ended = [b for b in self._builds if b.state in ("done", "cancelled")][-_KEPT:]
            self._builds = [*(b for b in self._builds if b.open or b in failed or b in ended), build]
            if self._worker is None:
                self._worker = threading.Thread(target=self._work, name="trt-ext builds", daemon=True)
                self._worker.start()
            self._changed.notify_all()
            return build

    def cancel(self, build_id: int) -> bool:
        """Returns False if there is no such build, or it has ended."""
        with self._changed:
            build = next((build for build in self._builds if build.id == build_id and build.open), None)
            if build:
                self._given_up[build._key()] = build
                build._stop = "cancelled"
                if build.state == "queued":
                    build.state, build.bake = "cancelled", None
                self._changed.notify_all()
            return build is not None

    def dismiss(self, build_id: int) -> bool:
        """A failed build is listed until this, or until it is tried again. Returns False if there is no such one."""
        with self._changed:
            before = len(self._builds)
            self._builds = [build for build in self._builds if (build.id, build.state) != (build_id, "failed")]
            return len(self._builds) < before

    def pause(self, paused: bool) -> None:
        """A running build stops, and starts again later."""
        with self._changed:
            self.paused = paused
            for build in self._builds:
                if paused and build.state == "running" and not build._stop and build.urgency != Urgency.AWAITED:
                    build._stop = "queued"
            self._changed.notify_all()

    def drop_automatic(self) -> None:
        """Cancels the builds that nobody waits or asked for. They are queued again when they are next of use."""
        with self._changed:
            for build in self.builds():
                if build.urgency < Urgency.ASKED and self.cancel(build.id):
                    self._given_up.pop(build._key(), None)

    def wait(self, build: Build, give_up: Callable[[], bool]) -> None:
        with self._changed:
            while build.open and not give_up():
                self._changed.wait(0.2)
            if build.open and build.urgency == Urgency.AWAITED:
                build.urgency = Urgency.ASKED if build.asked else Urgency.COVERAGE

    def _work(self) -> None:
        while build := self._next():
            build.low_priority = build.urgency != Urgency.AWAITED
            state: State = "failed"
            try:
                build.entry = self._cache.build(
                    *(build.architecture, build.profile, build.toolchain, build.bake, build, build.device),
                    replaces=build.replaces,
                )
                state = "done"
            except BuildCancelled:
                state = "cancelled"
            except Exception as error:  # this thread must outlive any one build
                build.error = str(error)
                _log.warning("An engine could not be built. %s", error, exc_info=not isinstance(error, TrtExtError))
            with self._changed:
                if state == "failed":
                    self._given_up[build._key()] = build
                build.state = (build._stop or state) if state == "cancelled" else state
                build._stop, build.ended = None, time.time()
                if not build.open:
                    build.bake = None  # it keeps the checkpoint's file open
                self._changed.notify_all()

    def _next(self) -> Build | None:
        """Waits for a build that may start. When none is queued it returns None, and the worker ends."""
        with self._changed:
            while queued := [build for build in self._builds if build.state == "queued"]:
                build = max(queued, key=lambda build: build.urgency)
                awaited = build.urgency == Urgency.AWAITED
                self.waiting_for_memory = not awaited and not self.paused and self._short_of_memory()
                if awaited or not (self.paused or self.waiting_for_memory):
                    build.state, build.started, build.ended, build.phase, build.done = (
                        "running",
                        time.time(),
                        None,
                        "",
                        0,
                    )
                    return build
                self._changed.wait(_POLL_SECONDS)
            self._worker, self.waiting_for_memory = None, False
            return None
