"""Runs one real call on PyTorch and on an engine, and judges the difference."""

from __future__ import annotations

import functools
import logging
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..engines import memory
from .call import SAMPLE, TIMESTEPS, Call, Result, is_finite, relative_error, tensors_of
from .faults import OUT_OF_MEMORY
from .reasons import Reason, Refused, Why

# Rounding to three bits moves the result of an SDXL with random weights by 0.15. A lost scale moves it by 1 or more.
_FP8_TOLERANCE = 0.25
_MOST_FORGIVEN = 0.15  # However far the host is from fp32. SDXL's trained encoder in bf16 is off by half of this.
_TELLING_TIMESTEP = 400
_CLEAR_LEAD = 0.9  # Of PyTorch's time. An engine that is no faster than this is timed several times.
_TIMED_RUNS, _TIMING_SECONDS = 5, 0.4
_LONG_MS, _IN_A_ROW, _TURNS = 8, 6, 3
_READ_WEIGHTS = ("conv2d", "conv3d", "linear", "group_norm", "layer_norm", "prelu")
_log = logging.getLogger("trt_ext")

Run = Callable[[Call, bool], Result]  # With True it uses only kernels that accumulate in fp32.


class Comparison(NamedTuple):
    error: float
    tolerance: float
    precise: bool  # whether the engine was held to kernels that accumulate in fp32
    on_engine: Result
    on_pytorch: Result

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def compare(engine: Run, call: Call, only_precise: bool) -> Comparison:
    """A sound engine costs one call of PyTorch's. Raises `Refused` where no verdict can be had.

    An engine that is too far from the host still passes if it is no further from fp32 than the host itself is.
    Failing that, it gets a second try with precise kernels.
    """
    expected = call.on_pytorch()
    if not is_finite(expected):
        raise Refused(Reason(Why.UNCHECKED))
    in_fp32, lacked_memory = functools.cache(lambda: _in_fp32(call)), False
    for precise in (True,) if only_precise else (False, True):
        result = engine(call, precise)
        error, tolerance = _worst_error(call, result, expected), tolerance_of(call)
        try:
            if error > tolerance and not lacked_memory and (exact := in_fp32()) is not None:
                forgiven = min(_worst_error(call, expected, exact), _MOST_FORGIVEN)
                error, tolerance = _worst_error(call, result, exact), max(tolerance, forgiven)
        except torch.cuda.OutOfMemoryError:
            lacked_memory = True
        if error <= tolerance:
            break
    if error > tolerance and lacked_memory:
        raise Refused(OUT_OF_MEMORY)
    return Comparison(error, tolerance, precise, result, expected)


def telling(call: Call, for_new_weights: bool) -> Call:
    """The call itself, unless it would hide most faults.

    A blank sample does, and becomes soft spots. So does a high timestep, at which a trained denoiser returns little but
    its input: a fault then shows at a fourteenth of its size. New weights are therefore compared at a lower one.
    """
    if for_new_weights and TIMESTEPS in call.inputs and call.inputs[TIMESTEPS].max() > _TELLING_TIMESTEP:
        call = replace(call, inputs={**call.inputs, TIMESTEPS: call.inputs[TIMESTEPS].clamp(max=_TELLING_TIMESTEP)})
    sample, unit = call.inputs[SAMPLE], call.model.axes["height"].unit
    if not torch.equal(sample, sample[:, :, :1, :1].expand_as(sample)):
        return call
    rows, channels, *sides = sample.shape
    generator = torch.Generator().manual_seed(0)
    noise = torch.randn((rows, channels, *(side // unit for side in sides)), generator=generator, device="cpu")
    if unit > 1:
        noise = torch.nn.functional.interpolate(noise.sigmoid(), scale_factor=unit, mode="bilinear")
    return replace(call, inputs={**call.inputs, SAMPLE: noise.to(sample)})


def tolerance_of(call: Call) -> float:
    return _FP8_TOLERANCE if call.design.features.fp8 else call.model.tolerance


def error_of(call: Call, result: Tensor, expected: Tensor) -> float:
    if not (call.model.compares_pixels and result.isfinite().all()):
        return relative_error(result, expected)
    return float((result.float().clamp(0, 1) - expected.float().clamp(0, 1)).abs().max())


def race(on_engine: Callable[[], object], call: Call) -> tuple[float, float]:
    """The milliseconds that the engine and PyTorch take. Both have just run this call, so neither is cold."""
    engine_ms, pytorch_ms = (_milliseconds(step, call.device, 1) for step in (on_engine, call.on_pytorch))
    if engine_ms > _CLEAR_LEAD * pytorch_ms:
        engine_ms, pytorch_ms = (_milliseconds(step, call.device, _TIMED_RUNS) for step in (on_engine, call.on_pytorch))
    return engine_ms, pytorch_ms


def race_in_a_row(on_engine: Callable[[], object], call: Call) -> tuple[float, float]:
    """For a part of a network, whose Python runs while the GPU still works on the part before.

    Timed alone, a short one can lose by the wait for its first kernel, or win by one hiccup of the other side's. So
    the two take turns at several calls in a row, and each one's best turn counts.
    """
    if _milliseconds(call.on_pytorch, call.device, 1) > _LONG_MS:
        return race(on_engine, call)
    in_a_row = [functools.partial(_repeat, step) for step in (on_engine, call.on_pytorch)]
    turns = [[_milliseconds(steps, call.device, 1) for steps in in_a_row] for _ in range(_TURNS)]
    engine_ms, pytorch_ms = (min(times) / _IN_A_ROW for times in zip(*turns, strict=True))
    return engine_ms, pytorch_ms


def _repeat(step: Callable[[], object]) -> None:
    for _ in range(_IN_A_ROW):
        step()


def _worst_error(call: Call, result: Result, expected: Result) -> float:
    return max(error_of(call, *pair) for pair in zip(tensors_of(result), tensors_of(expected), strict=True))


class _Widening(TorchFunctionMode):
    """Has each layer compute in fp32. It holds for this thread alone, and copies one layer's weights at a time."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(func, "__name__", "") not in _READ_WEIGHTS:
            return func(*args, **kwargs or {})
        return func(*map(_widened, args), **{name: _widened(value) for name, value in (kwargs or {}).items()})


def _widened(value: Any) -> Any:
    return value.float() if isinstance(value, Tensor) and value.is_floating_point() else value


@contextmanager
def _without_tf32() -> Iterator[None]:
    """A host in fp32 mostly convolves in TF32, which keeps no more bits than fp16 does."""
    cudnn, cublas = torch.backends.cudnn, torch.backends.cuda.matmul
    before, (cudnn.allow_tf32, cublas.allow_tf32) = (cudnn.allow_tf32, cublas.allow_tf32), (False, False)
    try:
        yield
    finally:
        cudnn.allow_tf32, cublas.allow_tf32 = before


def _in_fp32(call: Call) -> Result | None:
    """None where the host's result is exact already, or cannot be had in fp32."""
    if call.dtype == torch.float32 and call.device.type != "cuda":
        return None
    if call.device.type == "cuda":
        memory.workspace(call.device).release()
    try:
        with torch.autocast(call.device.type, enabled=False), _without_tf32(), _Widening():
            exact = call.forward({name: _widened(value) for name, value in call.inputs.items()})
    except torch.cuda.OutOfMemoryError:
        raise
    except Exception:  # A host's attention may take only 16 bits.
        _log.debug("The host's network cannot be run in fp32.", exc_info=True)
        return None
    return exact if is_finite(exact) else None


def now(device: torch.device) -> float:
    """The time in seconds, once the device has done its work so far."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return time.perf_counter()


def _milliseconds(step: Callable[[], object], device: torch.device, runs: int) -> float:
    times: list[float] = []
    while len(times) < runs and sum(times) < _TIMING_SECONDS:
        start = now(device)
        step()
        times.append(now(device) - start)
    return round(1000 * statistics.median(times), 3)
