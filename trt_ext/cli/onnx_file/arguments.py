"""The arguments that the commands for FILE.onnx share."""

from __future__ import annotations

import argparse
import re
import unicodedata
from collections import defaultdict
from pathlib import Path

import numpy as np

from ...engines.program import Corners, Ranges
from ...errors import BindError, ReadError
from .. import options
from ..report import UsageError

_COLON = "[:\uff1a]"  # a Chinese keyboard types a full-width one
_SHAPE = r"\s*(\d+(?:\s*[xX\u00d7]\s*\d+)*)\s*"
# A name may hold colons too, as TensorFlow's input:0 does.
_RANGE = re.compile(f"(.+){_COLON}{_SHAPE}{_COLON}{_SHAPE}{_COLON}{_SHAPE}")
_FIXED = re.compile(rf"(?!.*{_COLON}\d+[xX\u00d7].*{_COLON})(.+){_COLON}{_SHAPE}")  # and not MIN:MAX


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=options.path, metavar="FILE.onnx")
    parser.add_argument(
        "--shape",
        type=_shape,
        action="append",
        default=[],
        metavar="NAME:MIN:OPT:MAX",
        help="the range of an axis, as in batch:1:2:8, or of an input, as in x:1x3x8:2x3x8:8x3x8; "
        "NAME:SHAPE gives one size, and a name given again starts a profile",
    )


def add_engine(parser: argparse.ArgumentParser) -> None:
    add_model(parser)
    parser.add_argument("--fp16", action="store_true", help="compute in fp16; inputs and outputs keep their types")
    parser.add_argument("--workspace", type=options.positive, metavar="MiB", help="limit TensorRT's scratch memory")
    parser.add_argument("--refit", action="store_true", help="let Engine.refit_from_dict replace the weights")
    parser.add_argument("--plugins", type=options.path, metavar="DIR", help="a folder of plugin libraries")
    parser.add_argument("--log", choices=("error", "warning", "info", "debug"), help="show TensorRT's own messages")


def add_inputs(parser: argparse.ArgumentParser, otherwise: str) -> None:
    parser.add_argument("--input", type=_input, action="append", default=[], metavar="NAME=FILE.npy", help=otherwise)


def ranges(args: argparse.Namespace) -> list[Ranges]:
    """A name's second range belongs to the second profile. A name given once holds for all."""
    given: dict[str, list[Corners]] = defaultdict(list)
    for name, corners in args.shape:
        given[name].append(corners)
    count = max(map(len, given.values()), default=1)
    if uneven := [name for name in given if len(given[name]) not in (1, count)]:
        raise UsageError(f"There are {count} profiles. Give --shape {uneven[0]} once, or {count} times.")
    return [{name: each[index % len(each)] for name, each in given.items()} for index in range(count)]


def arrays(args: argparse.Namespace) -> dict[str, np.ndarray]:
    loaded = {}
    for name, path in args.input:
        if name in loaded:
            raise BindError(f"The input {name} is given twice. Give it once.")
        try:
            with path.open("rb") as file:
                loaded[name] = np.lib.format.read_array(file, allow_pickle=False)
        except OSError as error:
            raise ReadError(f"The input {path} cannot be read ({error.strerror}). Check the path.") from error
        except ValueError as error:
            raise ReadError(f"{path} is not a .npy file of numbers ({error}). Save it with numpy.save.") from error
    return loaded


def _shape(text: str) -> tuple[str, Corners]:
    if not (match := _RANGE.fullmatch(text) or _FIXED.fullmatch(text)):
        raise argparse.ArgumentTypeError(f"{text!r} is neither NAME:MIN:OPT:MAX nor NAME:SHAPE, with shapes like 1x3x8")
    name, *parts = match.groups()
    shapes = [tuple(map(int, re.findall(r"\d+", unicodedata.normalize("NFKC", part)))) for part in parts]
    low, best, high = shapes * (3 // len(shapes))
    return name, (low, best, high)


def _input(text: str) -> tuple[str, Path]:
    name, _, file = text.partition("=")
    if not (name and file):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=FILE.npy")
    return name, options.path(file)
