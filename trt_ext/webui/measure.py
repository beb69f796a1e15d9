"""Makes one picture on PyTorch and on an engine, as real jobs of the host, and compares the two."""

from __future__ import annotations

import base64
import io
import math
import time
from typing import NamedTuple

import numpy as np
from PIL.Image import Image

from ..swap.reasons import Reason
from . import settings
from .extension import CACHED_KEY, INFOTEXT_KEY, JOB_ENABLED, JOB_PREPARATION, Extension
from .schemas import Measurement, MeasureRequest, Run
from .tasks import Cancelled, Task

WAITING, WARMING, TIMING = "Waiting for the running job", "Building the engine and warming up", "Timing"
_JOB = {"prompt": "a lighthouse on a cliff at sunset, detailed", "seed": 1, "cfg_scale": 7.0, "sampler_name": "Euler"}
_WARM_UP_STEPS = 2


class _Made(NamedTuple):
    picture: Image
    runner: str
    cached_calls: int
    seconds: float

    def run(self) -> Run:
        self.picture.save(file := io.BytesIO(), "PNG")
        url = f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"
        return Run(runner=self.runner, cached_calls=self.cached_calls, seconds=self.seconds, picture=url)


def measure(extension: Extension, request: MeasureRequest, task: Task) -> Measurement:
    host = extension.host

    def make(enabled: bool, steps: int, done: float, phase: str) -> _Made:
        task.progress(done, phase)
        job = {**_JOB, "width": request.width, "height": request.height, "steps": steps}
        started = time.perf_counter()
        made = host.generate(job, {JOB_ENABLED: enabled, JOB_PREPARATION: settings.WAIT})
        if made is None or task.cancelled:
            raise Cancelled
        return _Made(
            made[0], made[1].get(INFOTEXT_KEY, "PyTorch"), made[1].get(CACHED_KEY, 0), time.perf_counter() - started
        )

    task.progress(0, WAITING)
    with host.queue_lock():
        task.on_cancel = host.interrupt  # only now is the running job our own
        try:
            checkpoint = host.selected_checkpoint() or ""
            make(False, _WARM_UP_STEPS, 0.1, WARMING)
            make(True, _WARM_UP_STEPS, 0.2, WARMING)
            pytorch, engine = make(False, request.steps, 0.5, TIMING), make(True, request.steps, 0.8, TIMING)
            outcomes = [outcome for ran in extension.controller().passes for outcome in ran.outcomes]
            without_fp8 = next((why for ran in extension.controller().passes for why in ran.without_fp8), None)
        finally:
            task.on_cancel = None
            extension.apply_switch()
    reason = next((outcome for outcome in outcomes if isinstance(outcome, Reason)), None)
    difference = np.asarray(pytorch.picture, float) - np.asarray(engine.picture, float)
    return Measurement(
        checkpoint=checkpoint,
        request=request,
        pytorch=pytorch.run(),
        engine=engine.run(),
        speedup=None if "PyTorch" in engine.runner else pytorch.seconds / engine.seconds,
        reason=reason.why.value if reason else "",
        detail=reason.detail if reason else "",
        fp8_reason=without_fp8.why.value if without_fp8 else "",
        fp8_detail=without_fp8.detail if without_fp8 else "",
        difference=float(np.abs(difference).mean()),
        psnr=10 * math.log10(255**2 / np.square(difference).mean()) if difference.any() else None,
    )
