"""`verify FILE.onnx`: its engines against ONNX Runtime, judged by Polygraphy's comparator."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import Any

import numpy as np
from onnx import TensorProto

from ...engines.toolchain import REFERENCE, Toolchain
from ...onnx_import.cache import OnnxEntry
from ...onnx_import.source import Source, graphs, read_source
from ...runtime.extras import require
from ..report import Report, table
from . import arguments, engines
from .engines import Feed
from .peer import onnx_runtime

_HALVES = {TensorProto.FLOAT16, TensorProto.BFLOAT16}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_engine(parser)
    arguments.add_inputs(parser, "in place of random values at each profile's three shapes")
    parser.add_argument("--tolerance", type=_fraction, metavar="X", help="as a fraction of an output's largest value")


def run(args: argparse.Namespace) -> Report:
    source, given, toolchain = read_source(args.model), arguments.arrays(args), Toolchain.current()
    require("polygraphy", "Verifying an engine")
    entries = engines.find(args, source, given)
    tolerance, expect = args.tolerance or _tolerance(source, args.fp16, toolchain.runner), onnx_runtime(source)
    checks: list[dict[str, Any]] = []
    for entry in entries:
        engine = engines.open_engine(args, entry)
        for feed in [given] if given else _feeds(source, entry):
            expected, results = expect(feed), engine(feed)
            for name in expected:
                error, ok = _compare(results[name], expected[name], tolerance)
                checks.append(
                    {"engine": entry.id, "shape": engines.shown(feed), "output": name, "error": error, "ok": ok}
                )
        engine.reset()
    ok = all(check["ok"] for check in checks)
    rows = [
        [c["engine"], c["shape"], c["output"], "" if c["error"] is None else f"{c['error']:.2g}", _verdict(c["ok"])]
        for c in checks
    ]
    heading = f"{toolchain.label} against ONNX Runtime; an error within {tolerance} of the largest value passes."
    advice = "" if ok else "\nDo not use a wrong engine. Build it in fp32; if it stays wrong, report `trt-ext doctor`."
    text = f"{heading}\n{table(['engine', 'inputs', 'output', 'error', ''], rows)}{advice}"
    return Report({"ok": ok, "runner": toolchain.runner, "tolerance": tolerance, "checks": checks}, text, ok)


def _verdict(ok: bool) -> str:
    return "ok" if ok else "WRONG"


def _fraction(text: str) -> float:
    if not 0 < (value := float(text)) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
    return value


def _tolerance(source: Source, fp16: bool, runner: str) -> float:
    stored = (tensor.data_type for graph in graphs(source.model.graph) for tensor in graph.initializer)
    if fp16 or any("float16" in spec.dtype for spec in source.inputs.values()) or set(stored) & _HALVES:
        return 0.02
    return 1e-4 if runner == REFERENCE else 0.005  # TensorRT multiplies fp32 as TF32, which has fp16's digits


def _feeds(source: Source, entry: OnnxEntry) -> Iterator[Feed]:
    for index, shapes in enumerate(entry.program.profiles):
        ranges = [*shapes.values(), *entry.values[index].values()]
        for corner in {str([each[corner] for each in ranges]): corner for corner in range(3)}.values():
            yield engines.random_feed(source, entry, index, corner)


def _compare(result: np.ndarray, expected: np.ndarray, tolerance: float) -> tuple[float | None, bool]:
    """The largest error, as a fraction of the largest value, and the verdict. Whole numbers must be equal."""
    from polygraphy.comparator import Comparator, RunResults, SimpleCompareFunc
    from polygraphy.logger import G_LOGGER

    if result.shape != expected.shape:
        return None, False
    limit = tolerance if expected.dtype.kind == "f" else 0
    result, expected = np.atleast_1d(result).astype(np.float64), np.atleast_1d(expected).astype(np.float64)
    alike = ~np.isfinite(expected) & np.isclose(result, expected, equal_nan=True)  # the same NaN or infinity
    result[alike] = expected[alike] = 0
    if not (np.isfinite(result).all() and np.isfinite(expected).all()):
        return None, False
    scale = np.abs(expected).max(initial=0) or 1
    runs = RunResults()
    runs.add([{"output": result}], runner_name="engine")
    runs.add([{"output": expected}], runner_name="onnxruntime")
    with G_LOGGER.verbosity(G_LOGGER.CRITICAL):
        verdict = Comparator.compare_accuracy(runs, compare_func=SimpleCompareFunc(atol=limit * scale, rtol=0))
    return float(np.abs(result - expected).max(initial=0) / scale), bool(verdict)
