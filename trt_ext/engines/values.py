"""Turns what a caller gives into tensors, and refuses values that a cast to an engine's type would falsify."""

from __future__ import annotations

from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import BindError


def as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    try:
        array = np.asarray(value)  # torch takes no array that is flipped, read-only or big-endian.
        return torch.from_numpy(np.require(array, array.dtype.newbyteorder("="), ["C", "W"]))
    except (TypeError, ValueError) as error:
        raise BindError(f"The value of {name} is no array of numbers. Give a tensor or a NumPy array.") from error


def check_fits(subject: str, value: Tensor, dtype: torch.dtype) -> None:
    """Raises `BindError` if a cast to `dtype` would do more than round to the nearest float.

    The values are read, and the GPU is waited for, only where their type has a wider range than `dtype`.
    """
    if _always_fits(value.dtype, dtype):
        return
    wanted = str(dtype).removeprefix("torch.")
    if value.is_complex():
        raise BindError(f"{subject} takes {wanted}, not complex numbers. Give real ones.")
    given, cast = value.detach().double(), value.detach().to(dtype).double()
    low, high = _limits(dtype)
    changed = cast != given
    if dtype.is_floating_point:
        changed &= given.abs() > high
    if changed.any():
        first = value.flatten()[int(changed.flatten().nonzero()[0])].item()
        raise BindError(
            f"{subject} takes {wanted}, which cannot hold {first}. "
            f"Give {'numbers' if dtype.is_floating_point else 'whole numbers'} from {low} to {high}, "
            "or build the engine with a wider type."
        )


@cache
def _always_fits(given: torch.dtype, wanted: torch.dtype) -> bool:
    if given.is_complex or (given.is_floating_point and not wanted.is_floating_point):
        return False
    (low, high), (least, most) = _limits(given), _limits(wanted)
    return least <= low and high <= most


def _limits(dtype: torch.dtype) -> tuple[float, float]:
    if dtype == torch.bool:
        return 0, 1
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    return info.min, info.max
