"""Packages that only some commands need."""

from __future__ import annotations

import importlib
from types import ModuleType

from ..errors import UnavailableError


def require(package: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise UnavailableError(
            f"{purpose} needs the package {package}, which cannot be imported ({error}). "
            f"Install it (pip install {package}), or install this project with its [standalone] extra."
        ) from error
