"""Finds the UNet in a checkpoint file or a diffusers folder."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import ModelError
from ..architecture import Architecture
from ..tensor_files import TensorFile, open_tensors
from . import diffusers_config, folder, naming, others
from .markers import MARKERS, Prediction, marked_prediction
from .recognise import recognise

if TYPE_CHECKING:
    from torch import Tensor

_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "unet.", "")
# What lies beside a UNet whose names have no prefix. A name without a dot is no layer's.
_NO_WEIGHT = re.compile(r"[^.]*$|(edm_vpred|denoiser|model_ema|first_stage_model|cond_stage_model|conditioner)\.")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    architecture: Architecture
    shapes: Mapping[str, tuple[int, ...]]  # by LDM key
    read: Callable[[str], Tensor]  # by LDM key
    config: Mapping[str, Any] | None  # diffusers' own, where there is one
    markers: Mapping[str, Callable[[], Tensor]]  # a reader for each, such as `v_pred`
    prediction: Prediction | None  # None where the checkpoint does not say
    file: TensorFile  # of a single file, all that it holds; of a folder, the UNet's first file

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())


def open_checkpoint(path: Path, *, as_in_webui: bool = True) -> Checkpoint:
    """Recognises the UNet. Of a safetensors file, only the header is read until a weight is asked for.

    The WebUIs load an LCM in their own format without its guidance embedding, so that is left out `as_in_webui`.
    """
    if os.path.isdir(path):  # noqa: PTH112 (Path's can raise)
        paths = folder.unet_files(path)
    elif path.name.startswith(folder.STEM) and folder.SHARD.search(path.name):
        raise ModelError(f"{path} is one shard of a model. Give its folder.")
    else:
        paths = [path]
    files = list(map(open_tensors, paths))
    holders = {name: file for file in files for name in file.shapes}
    try:
        prefix = _unet_prefix(holders)
        inside = [name.removeprefix(prefix) for name in holders if name.startswith(prefix)]
        others.refuse_other_unets(inside)
        names, config, settings = [name for name in inside if not _NO_WEIGHT.match(name)], None, None
        if naming.is_diffusers(names):
            keys = naming.ldm_keys(names)
            if paths[0].name.startswith(folder.STEM) and (
                config := folder.json_object(paths[0].parent / "config.json")
            ):
                settings = diffusers_config.settings(config, keys)
        else:
            keys = naming.without_gaps(names)
            keys = {name: key for name, key in keys.items() if not (as_in_webui and key == naming.GUIDANCE)}
        stored = {key: prefix + name for name, key in keys.items()}
        shapes = {key: holders[name].shapes[name] for key, name in stored.items()}
        architecture = recognise(shapes, settings)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None

    def read(key: str) -> Tensor:
        tensor = holders[stored[key]].read(stored[key])
        if not tensor.is_floating_point():
            raise ModelError(f"{path} stores {key} quantised, as {tensor.dtype}. {others.UNQUANTISED}")
        return tensor.detach()

    markers: dict[str, Callable[[], Tensor]] = {
        marker: partial(holders[name].read, name)
        for marker in MARKERS
        for name in (prefix + marker, marker)
        if name in holders
    }
    prediction = marked_prediction(paths[0], markers, files[0].metadata)
    return Checkpoint(path, architecture, shapes, read, config, markers, prediction, files[0])


def _unet_prefix(names: Collection[str]) -> str:
    for prefix in _PREFIXES:
        for first, last in (("input_blocks.0.0", "out.2"), ("conv_in", "conv_out")):
            if f"{prefix}{first}.bias" in names and f"{prefix}{last}.bias" in names:  # A quantiser may rename weights.
                return prefix
    raise others.no_unet(names)
