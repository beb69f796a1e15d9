"""The shapes that an engine covers.

Everything here is in the UNet's own units: rows of a call (guidance makes two of one image),
latent pixels (8 pixels each), and the length of the encoded prompt (77 for each 75 tokens typed; 1 for a network
that takes none).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ..errors import ProfileError
from ..models.table import TRANSFORMERS

PIXELS_PER_LATENT = 8
_SIDES = ("height", "width")


class Shape(NamedTuple):
    """The sizes of one call."""

    batch: int
    height: int
    width: int
    tokens: int

    def __str__(self) -> str:
        return f"{shown('width', self.width)}x{shown('height', self.height)}, batch {self.batch}, {self.tokens} tokens"

    @property
    def is_within_limits(self) -> bool:
        return all(size <= limit for size, limit in zip(self, LIMITS, strict=True))


LIMITS = Shape(batch=128, height=1024, width=1024, tokens=7700)


class Range(NamedTuple):
    min: int
    opt: int
    max: int


_ONE, _PROMPTS = Range(1, 1, 1), Range(77, 77, 1540)
_PICTURE_FAMILIES = ("vae", "upscaler")  # They take one picture at a time, and no prompt.
_USUAL_SIDES = {
    "sd2": Range(8, 96, 256),
    **dict.fromkeys(("sdxl", "sdxl-refiner"), Range(8, 128, 320)),
    "vae": Range(1, 128, 320),
    "upscaler": Range(1, 24, 80),  # of a tile
}


@dataclass(frozen=True)
class Profile:
    batch: Range
    height: Range
    width: Range
    tokens: Range

    def __post_init__(self) -> None:
        for axis, limit in LIMITS._asdict().items():
            low, best, high = getattr(self, axis)
            given = f"{axis} {shown(axis, low)}:{shown(axis, best)}:{shown(axis, high)}"
            if low > high:
                raise ProfileError(f"In {given}, the minimum is above the maximum. Give MIN:OPT:MAX in rising order.")
            if not low <= best <= high:
                raise ProfileError(f"In {given}, the optimum is outside the range. Give MIN:OPT:MAX in rising order.")
            if low < 1 or high > limit:
                raise ProfileError(
                    f"The {given} is out of bounds. Keep it from {shown(axis, 1)} to {shown(axis, limit)}."
                )

    @classmethod
    def fixed(cls, shape: Shape) -> Profile:
        return cls(*(Range(size, size, size) for size in shape))

    @classmethod
    def any_prompt(cls, shape: Shape) -> Profile:
        """Fixed, but for the prompt's length."""
        tokens = Range(min(_PROMPTS.min, shape.tokens), _PROMPTS.opt, max(_PROMPTS.max, shape.tokens))
        return replace(cls.fixed(shape), tokens=tokens)

    @classmethod
    def default(cls, family: str) -> Profile:
        """Reaches a 2x hires pass of the family's usual sizes, and 20 chunks of prompt. A transformer's has no ends."""
        if family in TRANSFORMERS:
            return cls(*(Range(1, usual, most) for usual, most in zip((2, 128, 128, 77), LIMITS, strict=True)))
        side = _USUAL_SIDES.get(family, Range(8, 64, 256))
        if family in _PICTURE_FAMILIES:
            return cls(_ONE, side, side, _ONE)
        return cls(Range(1, 2, 8), side, side, _PROMPTS)

    @classmethod
    def for_call(cls, family: str, shape: Shape) -> Profile | None:
        """The default one if it takes `shape`, else one for every size up to the limits. None past those."""
        default = cls.default(family)
        height, width = Range(1, default.height.max, LIMITS.height), Range(1, default.width.max, LIMITS.width)
        widest = replace(default, height=height, width=width)
        if family not in _PICTURE_FAMILIES:
            widest = replace(widest, batch=Range(1, 2, 2), tokens=Range(1, default.tokens.opt, LIMITS.tokens))
        return next((profile for profile in (default, widest) if not profile.gaps(shape)), None)

    @cached_property
    def corners(self) -> tuple[Shape, Shape, Shape]:
        """The smallest, the optimal and the largest shape."""
        low, best, high = map(Shape, self.batch, self.height, self.width, self.tokens)
        return low, best, high

    @property
    def is_fixed(self) -> bool:
        return len(set(self.corners)) == 1

    @cached_property
    def has_one_size(self) -> bool:
        """Whether at most the prompt's length varies."""
        return all(sizes.min == sizes.max for sizes in (self.batch, self.height, self.width))

    def misses(self, shape: Shape) -> list[str]:
        """The axes along which `shape` lies outside."""
        low, _, high = self.corners
        return [axis for i, axis in enumerate(Shape._fields) if not low[i] <= shape[i] <= high[i]]

    def gaps(self, shape: Shape) -> list[str]:
        """As `misses`, but a batch above a dynamic range is run in parts."""
        splits = self.batch.min == 1 < self.batch.max < shape.batch
        return [axis for axis in self.misses(shape) if not (axis == "batch" and splits)]

    def span(self, axis: str) -> str:
        low, _, high = (shown(axis, size) for size in getattr(self, axis))
        return str(low) if low == high else f"{low}-{high}"

    def __str__(self) -> str:
        sides = f"{self.span('width')} x {self.span('height')}"
        return f"{sides}, batch {self.span('batch')}, {self.span('tokens')} tokens" if self.tokens.max > 1 else sides


def shown(axis: str, size: int) -> int:
    """A size as users know it: sides in pixels."""
    return size * PIXELS_PER_LATENT if axis in _SIDES else size


def typed_range(axis: str, sizes: Sequence[int]) -> Range:
    """The range for a minimum, optimum and maximum as users give them: sides in pixels."""
    if axis not in _SIDES:
        return Range(*sizes)
    for pixels in sizes:
        if pixels % PIXELS_PER_LATENT:
            nearest = max((pixels + PIXELS_PER_LATENT // 2) // PIXELS_PER_LATENT, 1) * PIXELS_PER_LATENT
            raise ProfileError(f"The {axis} {pixels} is not a multiple of {PIXELS_PER_LATENT}. Try {nearest}.")
    return Range(*(pixels // PIXELS_PER_LATENT for pixels in sizes))
