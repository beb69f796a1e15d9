"""Stable Diffusion on TensorRT. The public names are listed in docs/python.md; all else is private."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from .errors import TrtExtError

if TYPE_CHECKING:
    from .engines.profile import Profile
    from .hosts.diffusers import Acceleration, accelerate

__version__ = "0.1.0"
__all__ = ["Acceleration", "Profile", "TrtExtError", "accelerate"]

# Imported on first use: the installer imports this package before torch may be touched.
_HOMES = {"Acceleration": ".hosts.diffusers", "accelerate": ".hosts.diffusers", "Profile": ".engines.profile"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name], __name__), name)
