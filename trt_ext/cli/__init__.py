"""The command line. Each command is a module with `add_arguments` and `run`, imported only when it is used."""

from __future__ import annotations

import argparse
import importlib
import io
import json
import logging
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

from .. import __version__, errors
from ..errors import TrtExtError, UnavailableError
from .options import names_onnx
from .report import Report, UsageError

_COMMANDS = {
    "demo": "build and run a small UNet; needs no download",
    "doctor": "check the installation, and say how to mend it",
    "inspect": "say what network a model has, or what FILE.onnx takes and gives",
    "export": "save a model's UNet as ONNX",
    "build": "build an engine for a model or for FILE.onnx",
    "list": "list the engines in the cache",
    "remove": "remove an engine from the cache",
    "verify": "compare a model's engines with PyTorch, or those of FILE.onnx with ONNX Runtime",
    "bench": "time engines against PyTorch and torch.compile",
    "run": "run FILE.onnx on arrays",
    "generate": "make a picture through diffusers",
    "migrate": "replace the engines of NVIDIA's extension",
}
_TAKE_ONNX = ("inspect", "build", "verify", "bench")
_ONNX_HELP = "For an ONNX model the options are others, such as --shape: see `%(prog)s FILE.onnx --help`."
# The stage at which a command for FILE.onnx failed, and its exit status. A subclass stands before its base.
_STAGES: dict[type[TrtExtError], tuple[str, int]] = {
    errors.ReadError: ("read", 3),
    errors.ParseError: ("parse", 4),
    errors.ProfileError: ("profile", 5),
    errors.SaveError: ("save", 7),
    errors.BuildError: ("build", 6),
    errors.LoadError: ("load", 8),
    errors.BindError: ("bind", 9),
    errors.RunError: ("run", 10),
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 for a failure, 2 for a wrong command line, 130 when interrupted; see also `_STAGES`."""
    words = list(sys.argv[1:] if argv is None else argv)
    logging.basicConfig(format="%(message)s")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a Windows pipe cannot hold every file name
    try:
        report = _run(words)
    except KeyboardInterrupt:
        return _fail("Interrupted.", words, 130)
    except TrtExtError as error:
        if (stage := next((_STAGES[kind] for kind in _STAGES if isinstance(error, kind)), None)) and _is_for_onnx(
            words
        ):
            return _fail(str(error), words, stage[1], stage=stage[0])
        return _fail(str(error), words, 2 if isinstance(error, UsageError) else 1)
    except OSError as error:
        return _fail(f"{error.filename or 'A file'} cannot be used ({error.strerror}). Check the path.", words, 1)
    print(json.dumps(report.data, indent=1) if "--json" in words else report.text)
    return 0 if report.ok else 1


def _fail(message: str, words: Sequence[str], status: int, **details: str) -> int:
    print(f"error: {message}", file=sys.stderr)
    if "--json" in words:
        print(json.dumps({"error": message, **details}))
    return status


def _run(words: Sequence[str]) -> Report:
    parser = _Parser(prog="trt-ext", description="Stable Diffusion on TensorRT.", allow_abbrev=False)
    parser.add_argument("--version", action="version", version=__version__)
    _add_common(parser, default=None)
    name, for_onnx = _command_name(words), _is_for_onnx(words)
    module = f".onnx_file.{name}" if for_onnx else ".listing" if name == "list" else f".{name}"
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for each, summary in _COMMANDS.items():
        epilog = _ONNX_HELP if each in _TAKE_ONNX and not for_onnx else None
        subparser = commands.add_parser(each, help=summary, description=summary, epilog=epilog, allow_abbrev=False)
        _add_common(subparser, default=argparse.SUPPRESS)
        if each == name:
            try:
                command = importlib.import_module(module, __name__)
            except ImportError as error:
                raise UnavailableError(f"A package cannot be imported ({error}). Run `trt-ext doctor`.") from error
            command.add_arguments(subparser)
    args = parser.parse_args(words)
    with redirect_stdout(sys.stderr):  # stdout is for the report alone
        try:
            return command.run(args)
        except errors.ModelError:
            if not for_onnx and getattr(args, "model", None):
                from .inspect import refuse_transformer

                refuse_transformer(args.model)
            raise


def _command_name(words: Sequence[str]) -> str | None:
    parser = _Parser(prog="trt-ext", add_help=False, allow_abbrev=False)
    _add_common(parser, default=None)
    parser.add_argument("command", nargs="?")
    return parser.parse_known_args(words)[0].command


def _is_for_onnx(words: Sequence[str]) -> bool:
    files = (word for before, word in pairwise(words) if before != "--cache" and not word.startswith("--"))
    name = _command_name(words)
    return name == "run" or (name in _TAKE_ONNX and any(map(names_onnx, files)))


def _add_common(parser: argparse.ArgumentParser, default: object) -> None:
    parser.add_argument("--json", action="store_true", default=default, help="print one JSON document")
    parser.add_argument("--cache", type=Path, default=default, metavar="DIR", help="the folder of engines")
