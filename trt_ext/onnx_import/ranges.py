"""The profiles that a user gives, by input, by axis or as sample inputs, checked against the model's inputs."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from operator import index
from typing import Any, NamedTuple

import numpy as np

from ..engines.program import Corners, Sizes, TensorSpec
from ..errors import ProfileError
from .axes import derived, names_of
from .example import example

_LARGEST = 2**31 - 1
_MOST_PROFILES = 64  # TensorRT builds the model once for each

# An input's name gives its three shapes, and an axis's name its size or its three sizes.
Given = Mapping[str, int | Sequence[int] | Sequence[Sequence[int]]]
Sample = Mapping[str, Any]  # A tensor or an array for each input.


class InputProfile(NamedTuple):
    shapes: dict[str, Corners]  # of every input
    values: dict[str, Corners]  # of the inputs that hold a shape


def check_profiles(
    given: Given | Sequence[Given] | None,
    inputs: Mapping[str, TensorSpec],
    samples: Sample | Sequence[Sample] | None = None,
    shapeless: Collection[str] = (),
    sizing: Collection[str] = (),
) -> list[InputProfile]:
    """An input's own range comes first, then those of its axes' names, and then what the samples span.

    The `shapeless` inputs do not declare their number of axes. The values of the `sizing` ones decide a shape.
    """
    listed = [given] if isinstance(given, Mapping) else given or [{}]
    if not isinstance(listed, Sequence) or not all(isinstance(ranges, Mapping) for ranges in listed):
        raise ProfileError(f"{given!r} is no profile. Give {{name: [min, opt, max]}}, or a list of those.")
    if len(listed) > _MOST_PROFILES:
        raise ProfileError(f"{len(listed)} profiles are past the limit of {_MOST_PROFILES}. Give fewer, wider ones.")
    sampled = _sampled(samples, inputs, shapeless, sizing)
    return [_profile(ranges, inputs, sampled, shapeless) for ranges in listed]


def may_hold_a_shape(spec: TensorSpec) -> bool:
    return spec.dtype in ("int32", "int64") and len(spec.opt) <= 1 and -1 not in spec.opt


def _profile(
    ranges: Given, inputs: Mapping[str, TensorSpec], sampled: InputProfile, shapeless: Collection[str]
) -> InputProfile:
    axes = _axes({name: sizes for name, sizes in ranges.items() if name not in inputs}, inputs)
    profile = InputProfile({}, dict(sampled.values))
    for name, spec in inputs.items():
        profile.shapes[name] = fixed = (spec.opt, spec.opt, spec.opt)
        if name not in ranges:
            sample = sampled.shapes.get(name)
            corners = sample if name in shapeless else _filled(spec, axes, sample or fixed)
            if corners is None or -1 in corners[0]:
                state = "declares no shape" if name in shapeless else f"{spec.opt} is dynamic"
                raise ProfileError(f"The input {name} {state}, and needs a range. {example(inputs, shapeless)}")
            profile.shapes[name] = _corners(name, corners)
        elif name in shapeless:
            profile.shapes[name] = _corners(name, ranges[name])
        elif (corners := _corners(name, ranges[name])) != fixed and may_hold_a_shape(spec):
            if len(corners[0]) != (count := spec.opt[0] if spec.opt else 1):
                raise _refused(name, corners, f"it is a shape of {count} numbers")
            profile.values[name] = corners
        elif all(fits(shape, spec.opt) for shape in corners):
            profile.shapes[name] = corners
        else:
            raise _refused(name, corners, f"the model declares {spec.opt}, where only -1 may vary")
    return profile


def _axes(ranges: Given, inputs: Mapping[str, TensorSpec]) -> list[dict[str, int]]:
    """Returns the smallest, the usual and the largest sizes of the axes that are given by name."""
    known = dict.fromkeys(name for spec in inputs.values() for name in names_of(spec) if name)
    corners: list[dict[str, int]] = [{}, {}, {}]
    for name, given in ranges.items():
        if name not in known:
            raise ProfileError(
                f"The model has no input {name!r}, and no axis of that name. Its inputs are {', '.join(inputs)}"
                + (f", and its axes {', '.join(known)}." if known else ".")
            )
        try:
            sizes = [index(size) for size in np.broadcast_to(np.ravel(given), 3)]
        except (TypeError, ValueError):
            raise _refused(name, given, "an axis takes one whole number, or three") from None
        if not 0 <= sizes[0] <= sizes[1] <= sizes[2] <= _LARGEST:
            raise _refused(name, tuple(sizes), f"they must rise, from 0 to at most {_LARGEST}")
        for corner, size in zip(corners, sizes, strict=True):
            corner[name] = size
    return corners


def _filled(spec: TensorSpec, axes: Sequence[Mapping[str, int]], otherwise: Corners) -> Corners:
    """Returns the shapes `otherwise`, with the sizes that follow from the input's axis names."""

    def size(name: str, sizes: Mapping[str, int], other: int) -> int:
        found = sizes.get(name, derived(name, sizes))
        return other if found is None else found

    low, best, high = (
        tuple(size(name, sizes, other) for name, other in zip(names_of(spec), shape, strict=True))
        for sizes, shape in zip(axes, otherwise, strict=True)
    )
    return low, best, high


def _sampled(
    samples: Sample | Sequence[Sample] | None,
    inputs: Mapping[str, TensorSpec],
    shapeless: Collection[str],
    sizing: Collection[str],
) -> InputProfile:
    """Returns the ranges that span the samples. The first sample is the optimum."""
    listed = [] if samples is None else [samples] if isinstance(samples, Mapping) else samples
    if not isinstance(listed, Sequence) or not all(isinstance(sample, Mapping) for sample in listed):
        raise ProfileError("The samples are not by name. Give {name: tensor}, or a list of those.")
    profile = InputProfile({}, {})
    for name in dict.fromkeys(name for sample in listed for name in sample):
        if name not in inputs:
            raise ProfileError(f"The model has no input {name!r}, as a sample has. Its inputs are {', '.join(inputs)}.")
        values = [_array(name, sample[name]) for sample in listed if name in sample]
        shapes = [tuple(value.shape) for value in values]
        declared = (-1,) * len(shapes[0]) if name in shapeless else inputs[name].opt
        if wrong := [shape for shape in shapes if not fits(shape, declared)]:
            raise ProfileError(f"A sample of {name} has shape {wrong[0]}. Give it {declared}, where only -1 may vary.")
        profile.shapes[name] = _span(shapes)
        if name in sizing and name not in shapeless and may_hold_a_shape(inputs[name]):
            profile.values[name] = _span([tuple(map(int, value.reshape(-1))) for value in values])
    return profile


def _array(name: str, value: Any) -> Any:
    """A tensor is left where it is, which may be on a GPU."""
    try:
        return value if hasattr(value, "shape") else np.asarray(value, float)
    except (TypeError, ValueError):
        raise ProfileError(f"A sample of {name} is no array of numbers. Give a tensor or a NumPy array.") from None


def _span(shapes: Sequence[Sizes]) -> Corners:
    return tuple(map(min, zip(*shapes, strict=True))), shapes[0], tuple(map(max, zip(*shapes, strict=True)))


def _corners(name: str, shapes: Any) -> Corners:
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


def fits(shape: Sizes, declared: Sizes) -> bool:
    return len(shape) == len(declared) and all(fixed in (-1, size) for size, fixed in zip(shape, declared, strict=True))


def _refused(name: str, shapes: object, cause: str) -> ProfileError:
    return ProfileError(f"trt-ext refused the ranges {shapes} of {name}: {cause}. Give min, opt and max, in order.")
