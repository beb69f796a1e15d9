"""Compares an engine with the host's PyTorch module, in result and in speed."""

from __future__ import annotations

import math
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .call import Call, Result, tensors_of

# In fp16, sound engines differ from PyTorch by about 0.01, and the wrong ones seen by 0.04 or more.
TOLERANCE = 0.02
_TIMED_RUNS = 5
_TIMING_SECONDS = 0.4


class Verdict(NamedTuple):
    error: float  # relative L2
    engine_ms: float
    pytorch_ms: float

    @property
    def passed(self) -> bool:
        return self.error <= TOLERANCE


def relative_error(result: Tensor, expected: Tensor) -> float:
    """A result that is not finite gets a huge error, so that it fails every comparison and fits into JSON."""
    expected = expected.double()
    error = float((result.to(expected) - expected).norm() / expected.norm().clamp_min(1e-30))
    return error if math.isfinite(error) else 1e9


def is_finite(result: Result) -> bool:
    """Waits for the GPU once."""
    return bool(sum(tensor.sum(dtype=torch.float32) for tensor in tensors_of(result)).isfinite())  # type: ignore[union-attr]


def check(engine: Callable[[Call], Result], call: Call) -> Verdict | None:
    """None where PyTorch's own result is not finite.

    The call's sample is replaced by noise: a real one may be blank, or the same in every row. Its
    timesteps are replaced too: at the highest, a trained UNet returns little but its input.
    """
    sample = call.sample
    noise = torch.randn(sample.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(sample)
    timesteps = torch.linspace(400, 200, len(sample), device="cpu").round().to(sample.device)
    probe = call._replace(sample=noise, timesteps=timesteps)
    expected = probe.on_pytorch()
    if not is_finite(expected):
        return None
    pytorch_ms = _milliseconds(probe.on_pytorch, sample.device)
    engine(probe)  # the second run is the CUDA graph's, which is what real steps use
    error = max(map(relative_error, tensors_of(engine(probe)), tensors_of(expected)))
    return Verdict(error, _milliseconds(lambda: engine(probe), sample.device), pytorch_ms)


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
