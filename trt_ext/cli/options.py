"""The arguments that several commands share."""

from __future__ import annotations

import argparse
import logging
import os
import unicodedata
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from ..engines.profile import Profile, Shape, typed_range

_CHUNK = 77
_AXES = {
    "batch": "rows of a UNet call; guidance makes 2 of each image",
    "height": "in pixels",
    "width": "in pixels",
    "tokens": "length of the encoded prompt: 77 for each 75 tokens typed",
}


def path(text: str) -> Path:
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's own raises on a name like ~model)


def names_onnx(text: str) -> bool:
    """A Caffe model counts too, so that it is refused with the reason."""
    return text.lower().endswith((".onnx", ".caffemodel", ".prototxt"))


def positive(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def add_model(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", type=path, metavar="MODEL", help="a .safetensors or .ckpt file, or a diffusers folder")


def add_profile(parser: argparse.ArgumentParser) -> None:
    for axis, meaning in _AXES.items():
        parser.add_argument(f"--{axis}", type=_range, metavar="MIN:OPT:MAX", help=f"{meaning}; or one size")
    parser.add_argument("--fixed", action="store_true", help="cover only the optimal shape")
    parser.add_argument("--baked", action="store_true", help="put this model's weights into the engine")


def add_shape(parser: argparse.ArgumentParser, axes: Iterable[str] = _AXES) -> None:
    for axis in axes:
        parser.add_argument(f"--{axis}", type=lambda text: (positive(text),) * 3, metavar="N", help=_AXES[axis])


def names_an_engine(args: argparse.Namespace) -> bool:
    return any(getattr(args, option) for option in (*_AXES, "fixed", "baked"))


def profile(args: argparse.Namespace, family: str) -> Profile:
    """The family's default profile, with the axes that were given."""
    given = {axis: typed_range(axis, sizes) for axis in _AXES if (sizes := getattr(args, axis, None))}
    chosen = replace(Profile.default(family), **given)
    if chosen.tokens.max // _CHUNK * _CHUNK < chosen.tokens.min:
        logging.getLogger("trt_ext").warning("Prompts are encoded in chunks of 77 tokens, so none will fit --tokens.")
    return Profile.fixed(chosen.corners[1]) if getattr(args, "fixed", False) else chosen


def shape(args: argparse.Namespace, family: str) -> Shape:
    return profile(args, family).corners[1]


def _range(text: str) -> tuple[int, ...]:
    parts = unicodedata.normalize("NFKC", text).split(":")  # a Chinese keyboard types a full-width colon
    if len(parts) not in (1, 3):
        raise argparse.ArgumentTypeError(f"{text!r} is neither one size nor MIN:OPT:MAX")
    return tuple(map(positive, parts)) * (3 // len(parts))
