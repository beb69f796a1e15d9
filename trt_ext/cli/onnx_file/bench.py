"""`bench FILE.onnx`: its engine at the optimal shapes, beside ONNX Runtime on the CPU."""

from __future__ import annotations

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...engines.toolchain import REFERENCE
from ...errors import RunError, UnavailableError
from ...onnx_import.source import read_source
from ...runtime.gpu import gpu
from .. import options
from ..report import Report, table
from . import arguments, engines
from .peer import onnx_runtime

_WARM_UP = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_engine(parser)
    arguments.add_inputs(parser, "in place of random values at the first profile's optimum")
    parser.add_argument("--steps", type=options.positive, default=30, help="timed calls of each contender")


def run(args: argparse.Namespace) -> Report:
    source, given = read_source(args.model), arguments.arrays(args)
    entry = engines.find(args, source, given)[0]
    feed, engine = given or engines.random_feed(source, entry, 0, 1), engines.open_engine(args, entry)
    engine(feed)
    tensors = {name: engine.tensors[name].clone() for name in feed}  # in the engine's types, and on its device
    on_gpu = entry.toolchain.runner != REFERENCE

    def step() -> None:
        engine.infer(tensors)
        if on_gpu:
            torch.cuda.synchronize()

    rows = [{"name": "engine", "runner": entry.toolchain.runner, **_time(step, args.steps)}]
    peer: dict[str, Any] = {"name": "onnxruntime-cpu", "runner": "onnxruntime"}
    try:
        rows.append(peer | _time(partial(onnx_runtime(source), feed), args.steps))
    except (RunError, UnavailableError) as error:
        rows.append(peer | {"failure": str(error)})
    card = gpu() if on_gpu else None
    data = {
        "engine": entry.id,
        "shape": engines.shown(feed),
        "gpu": card and card.name,
        "library": entry.toolchain.library or entry.toolchain.label,
        "steps": args.steps,
        "rows": rows,
    }
    timed = [
        [row["name"], f"{row['step_ms']:.3f} ({row['fastest_ms']:.3f}-{row['slowest_ms']:.3f})"]
        for row in rows
        if "failure" not in row
    ]
    heading = f"Engine {entry.id} at {data['shape']}; {data['gpu'] or 'CPU'}, {data['library']}"
    failures = [f"{row['name']} did not run. {row['failure']}" for row in rows if "failure" in row]
    return Report(data, "\n".join([heading, table(["", "call, ms"], timed), *failures]))


def _time(step: Callable[[], object], steps: int) -> dict[str, Any]:
    times = []
    for _ in range(_WARM_UP + steps):
        started = time.perf_counter()
        step()
        times.append(1000 * (time.perf_counter() - started))
    del times[:_WARM_UP]
    return {"step_ms": statistics.median(times), "fastest_ms": min(times), "slowest_ms": max(times)}
