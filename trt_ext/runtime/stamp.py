"""Remembers a good check, so that a start on which none of its files has changed can skip it."""

from __future__ import annotations

import contextlib
import json
import os
from pathlib import Path
from typing import Any

from .copies import OWN_WHEELS
from .overrides import FOLDER_VARIABLE, PRODUCT_VARIABLE
from .wheels import PRODUCTS

_FILE = OWN_WHEELS / "checked.json"


def is_current() -> bool:
    """Does not ask the driver, which can take seconds to wake a GPU."""
    try:
        saved = json.loads(_FILE.read_bytes())
        return bool(saved == _state(list(saved["files"])))
    except (OSError, ValueError, KeyError, TypeError):
        return False


def write(files: list[str]) -> None:
    with contextlib.suppress(OSError):  # a read-only environment is checked at every start
        OWN_WHEELS.mkdir(exist_ok=True)
        _FILE.write_text(json.dumps(_state(files)), encoding="ascii")


def clear() -> None:
    with contextlib.suppress(OSError):
        _FILE.unlink()


def _state(files: list[str]) -> dict[str, Any]:
    stats = {file: Path(file).stat() for file in files}
    return {
        "folder": str(OWN_WHEELS),  # portable bundles get copied
        "pins": repr(PRODUCTS),
        "overrides": [os.environ.get(name, "") for name in (PRODUCT_VARIABLE, FOLDER_VARIABLE)],
        "files": {file: [stat.st_size, stat.st_mtime_ns] for file, stat in stats.items()},
    }
