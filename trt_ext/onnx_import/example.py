"""A profile for one model, written out for a user to paste and adjust."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from ..engines.program import TensorSpec
from ..runtime.commands import quoted
from ..runtime.copies import WINDOWS
from .axes import derived, names_of

_BATCH, _CHANNELS, _SIDE, _LENGTH = (1, 1, 8), (3, 3, 3), (64, 256, 512), (1, 64, 256)
_PICTURE = (-1, 3, -1, -1)  # It stands for an input that declares no shape.


def example(inputs: Mapping[str, TensorSpec], shapeless: Collection[str] = ()) -> str:
    """Returns sentences that show the profile both in Python and on the command line."""
    profile = example_profile(inputs, shapeless)
    return (
        f"Give the smallest, usual and largest sizes that you need, as in input_profile={profile} or "
        f"{as_options(profile)}. Sample inputs serve too: samples=[...] or --input."
    )


def example_of_values(name: str, shape: Sequence[int]) -> str:
    """Returns the same for an input that holds a shape."""
    profile = {name: [(size,) * math.prod(shape) for size in (1, 2, 8)]}
    return f"Give its smallest, usual and largest values, as in input_profile={profile} or {as_options(profile)}."


def example_profile(inputs: Mapping[str, TensorSpec], shapeless: Collection[str] = ()) -> dict[str, Any]:
    """Goes by axis name where the names are telling, and by input elsewhere."""
    profile: dict[str, Any] = {}
    for key, spec in inputs.items():
        shape = _PICTURE if key in shapeless else spec.opt
        names = ("",) * len(shape) if key in shapeless else names_of(spec)
        sizes = [
            _typical(names[axis], axis, len(shape)) if size < 0 else (size,) * 3 for axis, size in enumerate(shape)
        ]
        dynamic = [name for name, size in zip(names, shape, strict=True) if size < 0]
        if all(name and name not in inputs and dynamic.count(name) == 1 for name in dynamic):
            profile |= {name: each for name, each in zip(names, sizes, strict=True) if name and name not in profile}
        else:
            profile[key] = list(zip(*sizes, strict=True))
    plain = {name: 1 for name in profile if name.isidentifier() or name in inputs}
    return {name: each for name, each in profile.items() if name in plain or derived(name, plain) is None}


def as_options(profile: Mapping[str, Any]) -> str:
    texts = (":".join([name, *("x".join(map(str, np.ravel(each))) for each in profile[name])]) for name in profile)
    return quoted([word for text in texts for word in ("--shape", text)], WINDOWS)


def _typical(name: str, axis: int, rank: int) -> tuple[int, int, int]:
    if "batch" in name.lower() or (axis == 0 and rank > 1):
        return _BATCH
    if rank < 4 or "seq" in name.lower():
        return _LENGTH
    return _CHANNELS if axis == 1 and not name.lower().startswith("h") else _SIDE
