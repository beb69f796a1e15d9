"""The X/Y/Z plot's axis that switches TensorRT on or off for each cell."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from ..errors import SettingError
from .extension import JOB_ENABLED

LABEL = "[TensorRT] Enabled"
_ON = ("true", "t", "on", "yes", "y", "1", "enable", "enabled", "tensorrt", "开", "开启", "打开", "启用", "是", "真")
_OFF = ("false", "f", "off", "no", "n", "0", "disable", "disabled", "pytorch", "关", "关闭", "禁用", "停用", "否", "假")


def add_to(grid: Any) -> None:
    """Adds the axis to the host's `xyz_grid` module, unless it is there from before a Reload UI."""
    if all(axis.label != LABEL for axis in grid.axis_options):
        axis = grid.AxisOption(LABEL, str, _apply, confirm=_confirm, choices=lambda: ["True", "False"], prepare=_split)
        grid.axis_options.append(axis)


def _split(typed: str) -> list[str]:
    """Chinese input methods type full-width letters and commas, at which the host would not split."""
    return re.findall(r"[^\s,;、\"'“”]+", unicodedata.normalize("NFKC", typed))


def _confirm(job: Any, values: Sequence[str]) -> None:
    """The host calls this before the first cell. An error within a cell would only leave that cell blank."""
    if not values:
        raise SettingError(f"The axis {LABEL} has no values. Give True, False or both.")
    for value in values:
        _is_on(value)


def _apply(job: Any, value: str, values: Sequence[str]) -> None:
    setattr(job, JOB_ENABLED, _is_on(value))


def _is_on(value: str) -> bool:
    word = value.strip().lower()
    if word not in _ON + _OFF:
        raise SettingError(f"The axis {LABEL} does not know the value {value!r}. Give True or False.")
    return word in _ON
