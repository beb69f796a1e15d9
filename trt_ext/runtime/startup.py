"""What install.py does at each start of the host."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from . import stamp
from .overrides import apply_settings, saved_settings


def install(extension: Path, log: Callable[[str], None]) -> None:
    """Silent, and without a child process, if nothing has changed since the last good check."""
    apply_settings(saved_settings(extension))
    if stamp.is_current():
        return
    from .installer import repair  # importing it takes longer than all the rest

    diagnosis = repair(log)
    for problem in (*diagnosis.problems, *diagnosis.warnings):
        log(str(problem))
    if diagnosis.ok:
        log(f"{diagnosis.product} {diagnosis.tensorrt} is ready.")
