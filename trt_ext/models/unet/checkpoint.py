"""Finds the UNet in a checkpoint file or a diffusers folder."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...errors import ModelError
from ...files import read_json
from ..architecture import Architecture
from ..tensor_files import open_tensors
from . import diffusers_config, naming
from .recognise import SUPPORTED, recognise

if TYPE_CHECKING:
    from torch import Tensor

_PREFIXES = ("model.diffusion_model.", "diffusion_model.", "unet.", "")
# In order: a LoRA for Flux is a LoRA, and a Flux checkpoint that includes its VAE is Flux.
_OTHER_MODELS = (
    (r"lora_(up|down|A|B)\b|\.lora\.|hada_w1|lokr_w1", "a LoRA"),
    (r"input_hint_block|controlnet_cond_embedding", "a ControlNet"),
    (r"double_blocks\.|single_transformer_blocks\.", "a Flux model"),
    (r"joint_blocks\.|\.norm1_context\.", "a Stable Diffusion 3 (SD3) model"),
    (r"decoder\.conv_in\.", "a VAE"),
    (r"string_to_param|emb_params|^clip_[gl]$", "a textual inversion embedding"),
)
_WEIGHT_FILE = re.compile(r"diffusion_pytorch_model(\.\w+)?(-\d+-of-\d+)?\.(safetensors|bin)")


@dataclass(frozen=True)
class Checkpoint:
    path: Path
    architecture: Architecture
    shapes: Mapping[str, tuple[int, ...]]  # by LDM key
    read: Callable[[str], Tensor]  # by LDM key
    config: Mapping[str, Any] | None  # diffusers' own, where there is one
    markers: frozenset[str]  # such as `v_pred`

    @property
    def parameters(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes.values())


def open_checkpoint(path: Path) -> Checkpoint:
    """Recognises the UNet. Of a safetensors file, only the header is read until a weight is asked for."""
    files = _weight_files(path) if os.path.isdir(path) else [path]  # noqa: PTH112 (Path's can raise)
    holders = {name: file for file in map(open_tensors, files) for name in file.shapes}
    try:
        prefix = _unet_prefix(holders)
        # A name without a dot, such as `v_pred`, is a marker and no weight.
        names = [name.removeprefix(prefix) for name in holders if name.startswith(prefix) and "." in name]
        keys, config, settings = {name: name for name in names}, None, None
        if naming.is_diffusers(names):
            keys = naming.ldm_keys(names)
            if _WEIGHT_FILE.fullmatch(files[0].name) and (config := _read_json(files[0].with_name("config.json"))):
                settings = diffusers_config.settings(config, keys)
        stored = {key: prefix + name for name, key in keys.items()}
        shapes = {key: holders[name].shapes[name] for key, name in stored.items()}
        architecture = recognise(shapes, settings)
    except ModelError as error:
        raise ModelError(f"{path}: {error}") from None

    def read(key: str) -> Tensor:
        tensor = holders[stored[key]].read(stored[key])
        if not tensor.is_floating_point():
            raise ModelError(f"{path} stores {key} quantised, as {tensor.dtype}. Give an fp16, bf16 or fp32 version.")
        return tensor.detach()

    return Checkpoint(path, architecture, shapes, read, config, frozenset(name for name in holders if "." not in name))


def _unet_prefix(names: Collection[str]) -> str:
    for prefix in _PREFIXES:
        for first, last in (("input_blocks.0.0", "out.2"), ("conv_in", "conv_out")):
            if f"{prefix}{first}.weight" in names and f"{prefix}{last}.weight" in names:
                return prefix
    if not any(name.startswith("model.diffusion_model.output_blocks.") for name in names):
        for pattern, kind in _OTHER_MODELS:
            if any(map(re.compile(pattern).search, names)):
                raise ModelError(f"This is {kind}, not a checkpoint with a UNet that we can run. {SUPPORTED}")
    raise ModelError(f"There is no complete Stable Diffusion UNet among its {len(names)} tensors. {SUPPORTED}")


def _weight_files(folder: Path) -> list[Path]:
    """The files of one variant of the folder's UNet: safetensors before .bin, the plain one before fp16."""
    home = folder / "unet" if (folder / "unet").is_dir() else folder
    variants: dict[tuple[bool, str], list[Path]] = {}
    for file in sorted(home.iterdir()):
        if match := _WEIGHT_FILE.fullmatch(file.name):
            variants.setdefault((match[3] == "bin", match[1] or ""), []).append(file)
    if variants:
        return variants[min(variants)]
    if home is folder and (pipeline := _read_json(folder / "model_index.json").get("_class_name")):
        raise ModelError(f"{folder} is a {pipeline}, which has no UNet. {SUPPORTED}")
    raise ModelError(f"{home} has no diffusion_pytorch_model file. Give a diffusers folder or a checkpoint file.")


def _read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(read_json(path)) if path.exists() else {}
    except (OSError, TypeError, ValueError) as error:
        raise ModelError(f"{path} is not a readable JSON object ({error}). Mend it or download it again.") from error
