"""`export`: a model's UNet as ONNX."""

from __future__ import annotations

import argparse
from functools import partial

from ..engines.progress_bar import ProgressBar
from ..models.unet.checkpoint import open_checkpoint
from . import options
from .report import Report

_DTYPES = {"fp16": "float16", "fp32": "float32"}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("-o", "--output", type=options.path, required=True, metavar="FILE.onnx")
    parser.add_argument("--precision", choices=_DTYPES, default="fp16")


def run(args: argparse.Namespace) -> Report:
    checkpoint = open_checkpoint(args.model)
    from ..models.unet.export import export_onnx  # imports torch, which a bad model should not wait for

    with ProgressBar() as bar:
        files = export_onnx(checkpoint, args.output, _DTYPES[args.precision], partial(bar.progress, "export"))
    names = [str(file) for file in files]
    return Report({"path": names[0], "files": names, "precision": args.precision}, f"Wrote {' and '.join(names)}.")
