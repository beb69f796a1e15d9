"""Installs what the diagnosis finds missing or damaged, and nothing else."""

from __future__ import annotations

import base64
import collections
import csv
import hashlib
import importlib
import importlib.metadata
import os
import subprocess
import sys
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from . import stamp
from .commands import (
    Command,
    onnx_command,
    rewrite_onnx_command,
    shown,
    tensorrt_command,
    torch_version_file,
    wanted_wheels,
)
from .copies import find_copy
from .diagnosis import Diagnosis, diagnose, replaced_in_use
from .libraries import is_in_use
from .problems import Problem

Log = Callable[[str], None]

# Faults that an install may mend. With a named folder only its bindings are installed, and its libraries stay.
_MENDED_BY_BINDINGS = {"no_wheel", "mixed_versions", "unsupported_version", "load_failed", "load_crashed"}
# The last two come from another release, or from cu13 on a CUDA 12 driver.
_MENDED_BY_WHEELS = {*_MENDED_BY_BINDINGS, "no_libraries", "gpu_refused", "old_driver"}
_NO_USE_INSTALLING = {"old_gpu", "bad_choice", "bad_folder"}
_repairing = threading.Lock()


def repair(log: Log) -> Diagnosis:
    """Installs what is needed, passing pip's lines to `log`, and returns the diagnosis of the result.

    It has succeeded only if that has nothing `unmended`.
    """
    with _repairing:
        stamp.clear()
        diagnosis = diagnose()
        codes = {problem.code for problem in diagnosis.problems}
        tensorrt = _for_tensorrt(codes)
        if commands := [command for command in (tensorrt, _for_onnx(codes)) if command]:
            outcomes = [_run(command, log) for command in commands]
            if tensorrt and outcomes[0] is None and is_in_use((copy := find_copy()).product):
                replaced_in_use.add(copy.target)
            importlib.invalidate_caches()
            diagnosis = diagnose()
            if not diagnosis.ok:
                diagnosis = replace(diagnosis, problems=(*filter(None, outcomes), *diagnosis.problems))
        if not diagnosis.unmended:
            stamp.write(_checked_files(diagnosis))
        return diagnosis


def _checked_files(diagnosis: Diagnosis) -> list[str]:
    bindings = filter(Path.is_file, Path(diagnosis.bindings).iterdir())
    return [str(file) for file in (*bindings, *diagnosis.libraries, *diagnosis.files, torch_version_file()) if file]


def _for_tensorrt(codes: set[str]) -> Command:
    if not codes & _MENDED_BY_WHEELS or codes & _NO_USE_INSTALLING or sys.platform == "darwin":
        return []
    copy = find_copy()
    if copy.archive:
        return tensorrt_command(copy) if codes & _MENDED_BY_BINDINGS else []
    # Fetching the same bytes again would mend nothing, and would be repeated at every start.
    is_intact = all(_intact(name, [str(copy.target)], copy.product.pin) for name in wanted_wheels(copy))
    return [] if is_intact else tensorrt_command(copy)


def _for_onnx(codes: set[str]) -> Command:
    if "no_onnx" in codes:
        return onnx_command()
    return rewrite_onnx_command() if "broken_onnx" in codes and not _intact("onnx", sys.path) else []


def _intact(name: str, path: list[str], version: str | None = None) -> bool:
    """Whether a distribution is there with every file as its wheel had it."""
    return any(
        version in (None, distribution.version) and _matches_record(distribution)
        for distribution in importlib.metadata.distributions(name=name, path=path)
    )


def _matches_record(distribution: importlib.metadata.Distribution) -> bool:
    # Not distribution.files, which from Python 3.12 leaves out the files that are missing.
    rows = csv.reader((distribution.read_text("RECORD") or "").splitlines())
    hashes = {row[0]: row[1] for row in rows if len(row) == 3 and row[1].startswith("sha256=")}
    files = {Path(str(distribution.locate_file(name))): recorded for name, recorded in hashes.items()}
    return bool(files) and all(file.is_file() and _record_hash(file) == recorded for file, recorded in files.items())


def _record_hash(file: Path) -> str:
    digest = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(1 << 20):
            digest.update(block)
    return "sha256=" + base64.urlsafe_b64encode(digest.digest()).decode().rstrip("=")


def _run(command: Command, log: Log) -> Problem | None:
    log(shown(command))
    tail: collections.deque[str] = collections.deque(maxlen=8)
    # Popen, because Forge Neo replaces subprocess.run with one that rewrites pip commands.
    with subprocess.Popen(
        command,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        env={**os.environ, "PYTHONIOENCODING": "utf-8", "PYTHONUNBUFFERED": "1", "PIP_DISABLE_PIP_VERSION_CHECK": "1"},
        encoding="utf-8",
        errors="replace",
    ) as process:
        for line in filter(None, map(str.rstrip, process.stdout or ())):
            tail.append(line)
            log(line)
    return Problem.of("install_failed", "\n".join(tail), shown(command)) if process.returncode else None
