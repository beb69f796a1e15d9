"""`bench`: our engines and their PyTorch peers, in one run and on the same weights."""

from __future__ import annotations

import argparse
import gc
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ..engines.cache import EngineCache
from ..engines.choices import winners
from ..engines.profile import Profile, Shape
from ..engines.toolchain import REFERENCE, Toolchain
from ..errors import EngineError
from ..models.architecture import in_fp8
from ..models.unet.checkpoint import Checkpoint, open_checkpoint
from ..models.unet.recognise import family
from ..runtime.gpu import gpu
from ..swap import fp8
from ..swap.call import relative_error
from . import contenders, options
from .build import build
from .contenders import Step
from .pytorch import Inputs, fp32_result, load_unet, placement
from .report import Report, table

_OURS = ("dynamic", "tensorrt-only", "fixed", "any-prompt", "baked", "baked-dynamic", "fp8")
_PEERS = ("eager", "cuda-graph", "compile")
_WARM_UP = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    options.add_shape(parser)
    parser.add_argument("--steps", type=options.positive, default=30, help="timed steps of each contender")
    parser.add_argument("--engines", nargs="+", choices=_OURS, default=["dynamic"], help="ours; by default, dynamic")
    parser.add_argument("--peers", nargs="*", choices=_PEERS, default=_PEERS, help="eager is always timed")


def run(args: argparse.Namespace) -> Report:
    checkpoint = open_checkpoint(args.model)
    kind, toolchain = family(checkpoint.architecture), Toolchain.current()
    shape = options.shape(args, kind)
    device, dtype = placement(toolchain.runner, "The benchmark")
    unet = load_unet(checkpoint, device, dtype)
    inputs = Inputs.random(unet, shape)
    peers = [] if toolchain.runner == REFERENCE else [peer for peer in _PEERS[1:] if peer in args.peers]
    rows, results = [], {}
    with tempfile.TemporaryDirectory(prefix="trt-ext-bench-") as folder:  # empty, so that every start is cold
        starts = {
            "eager": partial(contenders.eager, unet),
            "cuda-graph": partial(contenders.cuda_graph, unet, inputs),
            "compile": partial(contenders.compiled, unet, Path(folder)),
        }
        for name in dict.fromkeys(["eager", *args.engines, *peers]):
            print(f"Timing {name}", file=sys.stderr)
            row: dict[str, Any] = {"name": name, "runner": "pytorch", "build_seconds": None}
            try:
                if name in _OURS:
                    cache = EngineCache(Path(folder) / name)
                    profile = _profile(name, kind, shape)
                    row["runner"], started = toolchain.runner, time.perf_counter()
                    model = _for_fp8(checkpoint, toolchain.runner, device) if name == "fp8" else checkpoint
                    row["bytes"] = build(cache, model, profile, baked=name.startswith("baked")).bytes
                    row["build_seconds"] = time.perf_counter() - started
                    starts[name] = partial(contenders.swapped, unet, cache, toolchain.runner, name)
                results[name] = _measure(starts[name], inputs, args.steps, row)
                row["kernels"] = dict(winners(Path(folder) / name))
            except Exception as error:  # torch.compile has no compiler on most Windows machines
                row["failure"] = f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"
            rows.append(row)
    expected = fp32_result(unet, inputs)
    for row in rows:
        if row["name"] in results:
            row["error"] = relative_error(results[row["name"]], expected)
            row["speedup"] = rows[0].get("step_ms", 0) / row["step_ms"]
    card = gpu(device.index) if device.type == "cuda" else None
    data = {
        "family": kind,
        "shape": str(shape),
        "gpu": card and card.name,
        "driver": card and card.driver,
        "torch": torch.__version__,
        "library": toolchain.library or toolchain.label,
        "steps": args.steps,
        "rows": rows,
    }
    return Report(data, _text(data), ok=all(name in results for name in ("eager", *args.engines)))


def _for_fp8(checkpoint: Checkpoint, runner: str, device: torch.device) -> Checkpoint:
    if reason := fp8.refusal(runner, device.index or 0):
        raise EngineError(str(reason))
    return replace(checkpoint, architecture=in_fp8(checkpoint.architecture))


def _profile(name: str, kind: str, shape: Shape) -> Profile:
    """A dynamic one has the ranges that a WebUI would build for this shape."""
    if name == "any-prompt":
        return Profile.any_prompt(shape)
    return Profile.fixed(shape) if name in ("fixed", "baked") else Profile.for_call(kind, shape) or Profile.fixed(shape)


def _measure(
    start: Callable[[], AbstractContextManager[Step]], inputs: Inputs, steps: int, row: dict[str, Any]
) -> Tensor:
    """Starts twice: with empty caches, then with what the first start left on disk. Fills `row`."""
    on_gpu = inputs.sample.is_cuda

    def first_step(step: Step, started: float) -> float:
        step(inputs).cpu()
        return time.perf_counter() - started

    started = time.perf_counter()
    with start() as step:
        row["cold_seconds"] = (row["build_seconds"] or 0) + first_step(step, started)
    del step
    gc.collect()
    if on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        outside = _outside_torch()
    started = time.perf_counter()
    with start() as step:
        row["warm_seconds"] = first_step(step, started)
        times = _step_times(step, inputs, _WARM_UP + steps)[_WARM_UP:]
        row.update(step_ms=statistics.median(times), fastest_ms=min(times), slowest_ms=max(times))
        row["peak_bytes"] = torch.cuda.max_memory_reserved() + max(_outside_torch() - outside, 0) if on_gpu else None
        return step(inputs).cpu()


def _step_times(step: Step, inputs: Inputs, count: int) -> list[float]:
    """Like a sampler, it lowers the timestep at each step and does not wait for the GPU in between."""
    calls = [inputs._replace(timesteps=inputs.timesteps * (1 - index / count)) for index in range(count)]
    on_gpu = inputs.sample.is_cuda

    def mark() -> Any:
        return torch.cuda.current_stream().record_event(torch.cuda.Event(True)) if on_gpu else time.perf_counter()

    marks = [mark()]
    for call in calls:
        step(call)
        marks.append(mark())
    if on_gpu:
        torch.cuda.synchronize()
    return [start.elapsed_time(end) if on_gpu else 1000 * (end - start) for start, end in pairwise(marks)]


def _outside_torch() -> int:
    """VRAM that libraries took for themselves."""
    free, total = torch.cuda.mem_get_info()
    return total - free - torch.cuda.memory_reserved()


def _text(data: dict[str, Any]) -> str:
    rows = [
        [
            row["name"],
            f"{row['step_ms']:.2f} ({row['fastest_ms']:.2f}-{row['slowest_ms']:.2f})",
            f"{row['speedup']:.2f}",
            f"{row['error']:.2g}",
            f"{row['peak_bytes'] / 2**30:.2f}" if row["peak_bytes"] else "",
            *(f"{row[name]:.1f}" if row[name] else "" for name in ("build_seconds", "cold_seconds", "warm_seconds")),
        ]
        for row in data["rows"]
        if "failure" not in row
    ]
    header = ["", "step, ms", "x eager", "error", "peak GiB", "build, s", "cold, s", "warm, s"]
    heading = f"{data['family']} at {data['shape']}; {data['gpu'] or 'CPU'}, torch {data['torch']}, {data['library']}"
    failures = [f"{row['name']} did not run. {row['failure']}" for row in data["rows"] if "failure" in row]
    won = [f"{row['name']}. {kind}: {who}" for row in data["rows"] for kind, who in row.get("kernels", {}).items()]
    return "\n".join([heading, table(header, rows), *won, *failures])
