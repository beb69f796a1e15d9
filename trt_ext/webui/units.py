"""Profiles in users' units, and the presets."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from ..engines.profile import LIMITS, PIXELS_PER_LATENT, Profile, Range, Shape, shown, typed_range
from . import inputs
from .schemas import Fault, Ranges, Span

_TYPED, _ENCODED = 75, 77  # tokens in a chunk of prompt
_ROWS = 2  # guidance makes two of each image
# Widths and heights that get a preset, by the side that the family was trained at.
_SIZES = {
    512: ((512, 512), (512, 768), (768, 512), (768, 768), (1024, 1024)),
    768: ((768, 768), (512, 512), (768, 1024), (1024, 768)),
    1024: ((1024, 1024), (832, 1216), (1216, 832), (896, 1152), (1152, 896), (1536, 1536)),
}
_MOST = {
    "width": shown("width", LIMITS.width),
    "height": shown("height", LIMITS.height),
    "images": LIMITS.batch // _ROWS,
    "tokens": LIMITS.tokens // _ENCODED * _TYPED,
}


def to_ranges(profile: Profile) -> Ranges:
    def span(sizes: Range, unit: int, per: int) -> Span:
        low, best, high = (-(-size // per) * unit for size in sizes)
        return Span(min=low, opt=best, max=high)

    return Ranges(
        width=span(profile.width, PIXELS_PER_LATENT, 1),
        height=span(profile.height, PIXELS_PER_LATENT, 1),
        images=span(profile.batch, 1, _ROWS),
        tokens=span(profile.tokens, _TYPED, _ENCODED),
    )


def to_profile(ranges: Ranges) -> Profile:
    """Unless it is for one size and batch, it also takes the calls with one row for each image, as at CFG scale 1."""
    sizes = {axis: (span.min, span.opt, span.max) for axis, span in vars(ranges).items()}
    inputs.refuse(fault for axis, span in vars(ranges).items() for fault in _faults(axis, span))
    profile = Profile(
        Range(*(images * _ROWS for images in sizes["images"])),
        typed_range("height", sizes["height"]),
        typed_range("width", sizes["width"]),
        Range(*(-(-tokens // _TYPED) * _ENCODED for tokens in sizes["tokens"])),
    )
    return profile if profile.has_one_size else replace(profile, batch=profile.batch._replace(min=ranges.images.min))


def presets(family: str) -> list[Profile]:
    default = Profile.default(family)
    fixed = (
        Profile.fixed(Shape(_ROWS, height // PIXELS_PER_LATENT, width // PIXELS_PER_LATENT, _ENCODED))
        for width, height in _SIZES[shown("width", default.width.opt)]
    )
    return [default, *fixed]


def _faults(axis: str, span: Span) -> Iterator[Fault]:
    field, step = f"ranges.{axis}", PIXELS_PER_LATENT if axis in ("width", "height") else 1
    for end, size in vars(span).items():
        yield from inputs.in_whole(f"{field}.{end}", size, step, _MOST[axis], step)
    if not span.min <= span.opt <= span.max:
        yield inputs.fault(field, inputs.Rule.RISING)
