"""Recognises a diffusion transformer in a file or a diffusers folder, by the shapes of a few tensors."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ...errors import ModelError
from ..architecture import Dit
from ..tensor_files import open_tensors
from .family import Family

Shapes = Mapping[str, tuple[int, ...]]
_STEERING = re.compile(r"controlnet_|control_layers\.")  # A ControlNet is made of its family's blocks.


class Found(NamedTuple):
    design: Dit
    tensors: int


def transformer_in(path: Path, families: Iterable[Family]) -> Found | None:
    """None for any other model, and for a file that cannot be read."""
    with suppress(ModelError, OSError):
        shapes = _shapes_in(path)
        for family in () if any(map(_STEERING.search, shapes)) else families:
            for layout in family.layouts.values():
                found = [_shape_of(ending, shapes) for ending in layout.tensors]
                if all(found):
                    width, mlp, head = (shape[0] for shape in found[:3])
                    return Found(family.design(layout, width, mlp // layout.mlp_halves, head), len(shapes))
    return None


def _shape_of(ending: str, shapes: Shapes) -> tuple[int, ...]:
    pattern = re.compile(rf"(model\.)?(diffusion_model\.|net\.|transformer\.)?{ending}")
    return next((shape for name, shape in shapes.items() if pattern.fullmatch(name)), ())


def _shapes_in(path: Path) -> Shapes:
    if path.suffix.lower() == ".gguf":
        return _gguf_shapes(path)
    folder = path / "transformer" if (path / "transformer").is_dir() else path
    files = sorted(folder.glob("diffusion_pytorch_model*.safetensors")) if folder.is_dir() else [path]
    return {name: shape for file in files for name, shape in open_tensors(file).shapes.items()}


def _gguf_shapes(path: Path) -> Shapes:
    """The Forges bring the reader along."""
    try:
        from gguf import GGUFReader

        return {each.name: tuple(map(int, reversed(each.shape))) for each in GGUFReader(str(path)).tensors}
    except (ImportError, ValueError, IndexError) as error:
        raise ModelError(f"{path} cannot be read as GGUF ({error}).") from error
