"""Checks TensorRT, onnx, the GPU and its driver, and says how to mend each fault."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from contextlib import suppress
from pathlib import Path

from ..runtime.diagnosis import diagnose
from ..runtime.installer import repair
from .report import Report


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repair", action="store_true", help="first install what is missing or damaged")
    parser.add_argument("--bug-report", action="store_true", help="leave out commands and the home folder's name")


def run(args: argparse.Namespace) -> Report:
    diagnosis = repair(lambda line: print(line, file=sys.stderr)) if args.repair else diagnose()
    text = diagnosis.bug_report() if args.bug_report else str(diagnosis)
    kernels = _winners(getattr(args, "cache", None))
    text = "\n".join([text, "", *map(": ".join, kernels)]).strip()
    return Report(dataclasses.asdict(diagnosis) | {"kernels": dict(kernels)}, text, diagnosis.ok)


def _winners(cache: Path | None) -> list[tuple[str, str]]:
    """The diagnosis must come even where numpy is broken, or the folder is closed or malformed."""
    with suppress(ImportError, OSError, ValueError):
        from ..engines.choices import winners
        from ..engines.store import Store

        return winners(Store(cache).folder)
    return []
