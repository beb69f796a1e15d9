"""The profiles that a user gives, checked against the model's inputs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from operator import index
from typing import NamedTuple

from ..engines.program import Corners, Ranges, Sizes, TensorSpec
from ..errors import ProfileError

_LARGEST = 2**31 - 1
_MOST_PROFILES = 64  # TensorRT builds the model once for each


class InputProfile(NamedTuple):
    shapes: dict[str, Corners]  # of every input
    values: dict[str, Corners]  # of the inputs that hold a shape


def check_profiles(given: Ranges | Sequence[Ranges] | None, inputs: Mapping[str, TensorSpec]) -> list[InputProfile]:
    listed = [given] if isinstance(given, Mapping) else given or [{}]
    if not isinstance(listed, Sequence) or not all(isinstance(ranges, Mapping) for ranges in listed):
        raise ProfileError(f"{given!r} is no profile. Give {{name: [min, opt, max]}}, or a list of those.")
    if len(listed) > _MOST_PROFILES:
        raise ProfileError(f"{len(listed)} profiles are past the limit of {_MOST_PROFILES}. Give fewer, wider ones.")
    return [_profile(ranges, inputs) for ranges in listed]


def may_hold_a_shape(spec: TensorSpec) -> bool:
    return spec.dtype in ("int32", "int64") and len(spec.opt) <= 1 and -1 not in spec.opt


def _profile(ranges: Ranges, inputs: Mapping[str, TensorSpec]) -> InputProfile:
    if unknown := [name for name in ranges if name not in inputs]:
        raise ProfileError(f"The model has no input {unknown[0]!r}. Its inputs are {', '.join(inputs)}.")
    profile = InputProfile({}, {})
    for name, spec in inputs.items():
        profile.shapes[name] = fixed = (spec.opt, spec.opt, spec.opt)
        if name not in ranges:
            if -1 in spec.opt:
                raise ProfileError(
                    f"The input {name} {spec.opt} is dynamic. Give its minimum, optimum and maximum shape."
                )
        elif (corners := _corners(name, ranges[name])) != fixed and may_hold_a_shape(spec):
            if len(corners[0]) != (count := spec.opt[0] if spec.opt else 1):
                raise _refused(name, corners, f"it is a shape of {count} numbers")
            profile.values[name] = corners
        elif all(_fits(shape, spec.opt) for shape in corners):
            profile.shapes[name] = corners
        else:
            raise _refused(name, corners, f"the model declares {spec.opt}, where only -1 may vary")
    return profile


def _corners(name: str, shapes: Sequence[Sequence[int]]) -> Corners:
    try:
        low, best, high = (tuple(map(index, shape)) for shape in shapes)
    except (TypeError, ValueError):
        raise _refused(name, shapes, "they are not three shapes of whole numbers") from None
    if not len(low) == len(best) == len(high):
        raise _refused(name, shapes, "they differ in their number of axes")
    for axis, sizes in enumerate(zip(low, best, high, strict=True)):
        if not 0 <= sizes[0] <= sizes[1] <= sizes[2] <= _LARGEST:
            raise _refused(name, shapes, f"axis {axis} has {sizes}, which must rise, from 0 to at most {_LARGEST}")
    return low, best, high


def _fits(shape: Sizes, declared: Sizes) -> bool:
    return len(shape) == len(declared) and all(fixed in (-1, size) for size, fixed in zip(shape, declared, strict=True))


def _refused(name: str, shapes: object, cause: str) -> ProfileError:
    return ProfileError(f"trt-ext refused the ranges {shapes} of {name}: {cause}. Give min, opt and max, in order.")
