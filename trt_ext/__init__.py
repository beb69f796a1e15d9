"""Stable Diffusion on TensorRT. The public names are listed in docs/python.md; all else is private."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .errors import TrtExtError

if TYPE_CHECKING:
    from .hosts.diffusers import Acceleration, accelerate

__version__ = "0.1.0"
__all__ = ["Acceleration", "TrtExtError", "accelerate"]


def __getattr__(name: str) -> Any:
    """Imported on first use: the installer imports this package, and must not wait for torch."""
    if name not in ("Acceleration", "accelerate"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(".hosts.diffusers", __name__), name)
