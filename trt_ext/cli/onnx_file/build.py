"""`build FILE.onnx`."""

from __future__ import annotations

import argparse

from ...onnx_import.source import read_source
from ..listing import describe_onnx
from ..report import Report
from . import arguments, engines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_engine(parser)
    arguments.add_inputs(parser, "a sample, whose sizes stand in for a missing --shape")


def run(args: argparse.Namespace) -> Report:
    entry, built = engines.build(args, read_source(args.model), arguments.arrays(args))
    outcome = f"built in {entry.build_seconds} s" if built else "already built"
    tensors = engines.tensor_table(entry.program.listed("input"), entry.program.listed("output"))
    text = f"{tensors}\n{entry.toolchain.label} engine {entry.id}: {outcome}.\n{entry.path}"
    return Report({**describe_onnx(entry), "built": built}, text)
