"""Finds and imports TensorRT."""

from __future__ import annotations

import functools
import importlib
from types import ModuleType

from ..errors import UnavailableError


@functools.cache
def import_tensorrt() -> ModuleType:
    """The bindings of TensorRT for RTX or, failing that, of classic TensorRT."""
    failures = []
    for name in ("tensorrt_rtx", "tensorrt"):
        try:
            return importlib.import_module(name)
        except (ImportError, OSError) as error:
            failures.append(f"{name}: {error}")
    raise UnavailableError(
        f"TensorRT cannot be loaded ({'; '.join(failures)}). Install it: pip install tensorrt-rtx-cu13==1.6.1.120"
    )
