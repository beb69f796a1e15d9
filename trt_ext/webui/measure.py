"""Makes one picture on PyTorch and on an engine, as real jobs of the host, and compares the two."""

from __future__ import annotations

import base64
import io
import math
import time
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from PIL.Image import Image

from ..swap.reasons import Reason
from . import infotext, settings
from .extension import JOB_ENABLED, JOB_PREPARATION, Extension
from .schemas import Measurement, MeasureRequest, Run
from .tasks import Cancelled, Task

if TYPE_CHECKING:
    from ..swap.outcome import Record
    from .builds import BuildQueue

WAITING, WARMING, TIMING = "Waiting for the running job", "Building the engine and warming up", "Timing"
BUILDING = "Waiting for the running builds"
DISTURBED = "A build, a check or a change of settings fell into the timing, so there is no speed-up. Measure again."
_JOB = {"prompt": "a lighthouse on a cliff at sunset, detailed", "seed": 1, "cfg_scale": 7.0, "sampler_name": "Euler"}
_WARM_UP_STEPS = 2
_ATTEMPTS = 2


class _Made(NamedTuple):
    picture: Image
    recorded: dict[str, Any]  # These are our keys of its infotext.
    passes: tuple[Record, ...]
    seconds: float

    @property
    def fallback(self) -> Reason | None:
        return next(filter(None, (ran.first_reason for ran in self.passes)), None)

    @property
    def reached_engines(self) -> bool:
        """Whether each call of the UNet ran on one, whole or block by block."""
        outcomes = [outcome for ran in self.passes for outcome in ran.outcomes]
        return bool(outcomes) and not any(isinstance(outcome, Reason) for outcome in outcomes)

    def run(self) -> Run:
        self.picture.save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        runner, cached = self.recorded.get(infotext.UNET_KEY, "PyTorch"), self.recorded.get(infotext.CACHED_KEY, 0)
        return Run(runner=runner, cached_calls=cached, seconds=self.seconds, picture=url)


class _Timing(NamedTuple):
    checkpoint: str
    pytorch: _Made
    engine: _Made
    is_steady: bool  # It is true if the two timed jobs had the machine to themselves and repeated their warm-up.


def measure(extension: Extension, request: MeasureRequest, task: Task) -> Measurement:
    task.progress(0, WAITING)
    with extension.host.queue_lock(), extension.keeping_engines():
        task.on_cancel = extension.host.interrupt  # Only now is the running job our own.
        try:
            for _ in range(_ATTEMPTS):
                checkpoint, pytorch, engine, is_steady = _time(extension, request, task)
                if is_steady:
                    break
        finally:
            task.on_cancel = None
    reason, pytorch_run, engine_run = engine.fallback, pytorch.run(), engine.run()
    without_fp8 = next((why for ran in engine.passes for why in ran.without_fp8), None)
    difference = np.asarray(pytorch.picture, float) - np.asarray(engine.picture, float)
    return Measurement(
        checkpoint=checkpoint,
        request=request,
        pytorch=pytorch_run,
        engine=engine_run,
        speedup=pytorch.seconds / engine.seconds if is_steady and engine.reached_engines else None,
        reason=reason.why.value if reason else "" if is_steady else DISTURBED,
        detail=reason.detail if reason else "",
        fp8_reason=without_fp8.why.value if without_fp8 else "",
        fp8_detail=without_fp8.detail if without_fp8 else "",
        difference=float(np.abs(difference).mean()),
        psnr=10 * math.log10(255**2 / np.square(difference).mean()) if difference.any() else None,
    )


def _time(extension: Extension, request: MeasureRequest, task: Task) -> _Timing:
    queue = extension.controller().preparer.queue

    def make(enabled: bool, steps: int, done: float, phase: str) -> _Made:
        task.progress(done, phase)
        job = {**_JOB, "width": request.width, "height": request.height, "steps": steps}
        given_up, started = _cancelled_waits(queue), time.perf_counter()
        made = extension.host.generate(job, {JOB_ENABLED: enabled, JOB_PREPARATION: settings.WAIT})
        seconds = time.perf_counter() - started
        # The next job would start the build again that the user has just cancelled.
        if made is None or task.cancelled or _cancelled_waits(queue) - given_up:
            raise Cancelled
        recorded = {key: value for key, value in made[1].items() if key in infotext.KEYS}
        return _Made(made[0], recorded, extension.latest_job.passes, seconds)

    def background() -> tuple[int, list[tuple[int, str, float | None]]]:
        return extension.checks, [(build.id, build.state, build.started) for build in queue.builds()]

    checkpoint = extension.host.selected_checkpoint()
    make(False, _WARM_UP_STEPS, 0.1, WARMING)
    # With fewer steps, step caching might reach its first cached step only in the timed job.
    warm_up = make(True, request.steps, 0.2, WARMING)
    while not _is_idle(queue):
        task.progress(0.4, BUILDING)
        time.sleep(0.2)
    before = background()
    pytorch, engine = make(False, request.steps, 0.5, TIMING), make(True, request.steps, 0.8, TIMING)
    was_alone = background() == before and _is_idle(queue)
    is_repeat = engine.recorded == warm_up.recorded and extension.host.selected_checkpoint() == checkpoint
    return _Timing(checkpoint or "", pytorch, engine, was_alone and is_repeat)


def _is_idle(queue: BuildQueue) -> bool:
    """Whether no build is running or about to start. One would take processor time from the timed jobs."""
    states = {build.state for build in queue.builds()}
    return "running" not in states and ("queued" not in states or queue.paused or queue.waiting_for_memory)


def _cancelled_waits(queue: BuildQueue) -> set[int]:
    """Returns the ids of the builds that were cancelled while a job waited for them."""
    from .builds import Urgency  # It imports onnx.

    return {build.id for build in queue.builds() if (build.state, build.urgency) == ("cancelled", Urgency.AWAITED)}
