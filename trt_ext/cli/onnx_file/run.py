"""`run FILE.onnx`: arrays in, arrays out."""

from __future__ import annotations

import argparse
import zipfile
from pathlib import Path

import numpy as np

from ...errors import BindError, SaveError
from ...files import remedy, replacing
from ...onnx_import.source import read_source
from .. import options
from ..report import Report
from . import arguments, engines


def add_arguments(parser: argparse.ArgumentParser) -> None:
    arguments.add_engine(parser)
    arguments.add_inputs(parser, "one for each input")
    parser.add_argument("-o", "--output", type=options.path, required=True, metavar="OUT.npz")


def run(args: argparse.Namespace) -> Report:
    source, feed = read_source(args.model), arguments.arrays(args)
    if args.output.suffix.lower() != ".npz" or args.output.is_dir() or not args.output.parent.is_dir():
        raise SaveError(f"The outputs cannot be saved as {args.output}. Name a .npz file in a folder that exists.")
    if source.inputs and not feed:
        raise BindError(f"No input is given. Give --input NAME=FILE.npy for each of {', '.join(source.inputs)}.")
    entry = engines.find(args, source, feed)[0]
    outputs = engines.open_engine(args, entry)(feed)
    _save(outputs, args.output)
    data = {
        "path": str(args.output),
        "engine": entry.id,
        "runner": entry.toolchain.runner,
        "outputs": [{"name": name, "dtype": value.dtype.name, "shape": value.shape} for name, value in outputs.items()],
    }
    return Report(data, f"{entry.toolchain.label} engine {entry.id} wrote {engines.shown(outputs)} to {args.output}.")


def _save(outputs: engines.Feed, path: Path) -> None:
    """Not by numpy.savez, which takes an output named `file` for its own argument."""
    try:
        with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
            for name, value in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as file:
                    np.lib.format.write_array(file, value)
    except OSError as error:
        raise SaveError(f"{path} cannot be written ({error.strerror}). {remedy(error)}") from error
