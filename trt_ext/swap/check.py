"""Compares an engine with the host's PyTorch module, in result and in speed."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from .call import TOLERANCE, Call, Result, tensors_of
from .picture_call import PictureCall

AnyCall = Call | PictureCall
_TIMED_RUNS = 5
_TIMING_SECONDS = 0.4


class Verdict(NamedTuple):
    error: float
    engine_ms: float
    pytorch_ms: float
    tolerance: float = TOLERANCE

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def is_finite(result: Result) -> bool:
    """Waits for the GPU once."""
    sums = torch.stack([tensor.sum(dtype=torch.float32) for tensor in tensors_of(result)])
    return all(map(math.isfinite, sums.tolist()))


def check(engine: Callable[[AnyCall], Result], call: AnyCall) -> Verdict | None:
    """None where PyTorch's own result is not finite."""
    probe, sample = call.probe(), call.sample
    expected = probe.on_pytorch()
    if not is_finite(expected):
        return None
    pytorch_ms = _milliseconds(probe.on_pytorch, sample.device)
    engine(probe)  # the second run is the CUDA graph's, which is what real steps use
    error = max(map(call.error, tensors_of(engine(probe)), tensors_of(expected)))
    return Verdict(error, _milliseconds(lambda: engine(probe), sample.device), pytorch_ms, call.tolerance)


def _milliseconds(step: Callable[[], object], device: torch.device) -> float:
    def now() -> float:
        if device.type == "cuda":
            torch.cuda.current_stream(device).synchronize()
        return time.perf_counter()

    times: list[float] = []
    while len(times) < _TIMED_RUNS and sum(times) < _TIMING_SECONDS:
        start = now()
        step()
        times.append(now() - start)
    return round(1000 * statistics.median(times), 3)
