"""Compares an engine with the host's PyTorch module, in result and in speed."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from ..engines.cache import Entry
from . import verdicts
from .call import SAMPLE, TIMESTEPS, Call, Result, is_finite, relative_error, tensors_of
from .reasons import Reason, Refused, Why
from .verdicts import Verdict

# Rounding to three bits moves the result of an SDXL with random weights by 0.15. A lost scale moves it by 1 or more.
_FP8_TOLERANCE = 0.25
_TIMED_RUNS = 5
_TIMING_SECONDS = 0.4

Run = Callable[[Call], Result]


@dataclass
class Comparisons:
    """Those that were made since the start. A result on the disk is from another day, and is never believed."""

    passed: set[object] = field(default_factory=set)
    failed: dict[tuple[object, object], Reason] = field(default_factory=dict)
    count: int = 0


class Check:
    """For one call. An engine may run it once it has passed, under today's code, at this shape and with these weights.

    The two may have been different comparisons, so a new checkpoint costs one, however many sizes are in use. Weights
    that have failed once are compared at every shape.
    """

    def __init__(
        self, done: Comparisons, call: Call, checkpoint: str, conditions: str, runner_of: Callable[[Entry], Run]
    ) -> None:
        """`conditions` are all that speed depends on. `runner_of` raises where an engine cannot have its weights."""
        self.has_timed = False
        self._done, self._call, self._checkpoint = done, call, checkpoint
        self._conditions, self._runner_of = conditions, runner_of

    def speed(self, entry: Entry, again: bool) -> Verdict:
        """The stored times, or new ones. Raises `Refused` for an engine that is known to fail this call."""
        self._refuse_if_failed(entry)
        verdict = self._stored(entry)
        if verdict is None or again:
            verdict, self.has_timed = self._compare(entry, None), True
        return verdict

    def require_pass(self, entry: Entry) -> None:
        """Raises `Refused`. A comparison, where one is due, costs one call of PyTorch's and two of the engine's."""
        self._refuse_if_failed(entry)
        keys = self._keys(entry)
        has_failed_elsewhere = any(weights == keys[1] for _, weights in self._done.failed)
        if not self._done.passed.issuperset([keys] if has_failed_elsewhere else keys):
            self._compare(entry, self._stored(entry))

    def _keys(self, entry: Entry) -> tuple[object, object]:
        common = entry, self._call.network.inspection.revision, self._call.dtype
        return (common, self._call.shape), (common, self._checkpoint)

    def _stored(self, entry: Entry) -> Verdict | None:
        return verdicts.load(entry).get(self._conditions, {}).get(self._call.shape)

    def _refuse_if_failed(self, entry: Entry) -> None:
        if reason := self._done.failed.get(self._keys(entry)):
            raise Refused(reason)

    def _compare(self, entry: Entry, times: Verdict | None) -> Verdict:
        with torch.no_grad():
            verdict = compare(self._runner_of(entry), self._call, times)
        self._done.count += 1
        if times is None or times.passed != verdict.passed:
            verdicts.store(entry, self._conditions, self._call.shape, verdict)
        if not verdict.passed:
            detail = f"Engine {entry.id} is off by {verdict.error:.3g}, where {verdict.tolerance:.2g} is allowed."
            self._done.failed[self._keys(entry)] = Reason(Why.WRONG, detail)
            self._refuse_if_failed(entry)
        self._done.passed.update((*self._keys(entry), self._keys(entry)))
        return verdict


def compare(engine: Run, call: Call, times: Verdict | None) -> Verdict:
    """Both are timed too, unless `times` has that. Raises `Refused` where PyTorch's own result is not finite."""
    probe = _probe(call)
    expected = probe.on_pytorch()
    if not is_finite(expected):
        raise Refused(Reason(Why.UNCHECKED))
    pytorch_ms = times.pytorch_ms if times else _milliseconds(probe.on_pytorch, call.device)
    engine(probe)  # the second run is the CUDA graph's, which is what real steps use
    pairs = zip(tensors_of(engine(probe)), tensors_of(expected), strict=True)
    error = max(error_of(call, *pair) for pair in pairs)
    engine_ms = times.engine_ms if times else _milliseconds(lambda: engine(probe), call.device)
    return Verdict(error, engine_ms, pytorch_ms, tolerance_of(call))


def tolerance_of(call: Call) -> float:
    if call.design.features.fp8:
        return _FP8_TOLERANCE
    return call.model.wider_tolerances.get(call.precision, call.model.tolerance)


def error_of(call: Call, result: Tensor, expected: Tensor) -> float:
    if not (call.model.compares_pixels and result.isfinite().all()):
        return relative_error(result, expected)
    return float((result.float().clamp(0, 1) - expected.float().clamp(0, 1)).abs().max())


def _probe(call: Call) -> Call:
    """The call to check an engine with.

    Its sample is noise, or a picture of soft spots: a real one may be blank, or the same in every row. Its timesteps
    are lower: at the highest, a trained denoiser returns little but its input.
    """
    inputs, unit = dict(call.inputs), call.model.axes["height"].unit
    rows, channels, *sides = inputs[SAMPLE].shape
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn((rows, channels, *(side // unit for side in sides)), generator=generator, device="cpu")
    if unit > 1:
        noise = torch.nn.functional.interpolate(noise.sigmoid(), scale_factor=unit, mode="bilinear")
    inputs[SAMPLE] = noise.to(inputs[SAMPLE])
    if TIMESTEPS in inputs:
        inputs[TIMESTEPS] = torch.linspace(400, 200, rows, device="cpu").round().to(call.device)
    return replace(call, inputs=inputs)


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
