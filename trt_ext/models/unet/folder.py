"""Finds the files that diffusers would load from a folder. It does not import diffusers, which is optional."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from ...errors import ModelError
from ...files import read_json
from .recognise import SUPPORTED

STEM = "diffusion_pytorch_model"
SHARD = re.compile(r"-\d{5}-of-\d{5}\b")
# The names under which a variant's weights are looked for, in order. The second is how older releases named an index.
_ENTRIES = (
    r"\.safetensors\.index{variant}\.json",
    r"\.safetensors{variant}\.index\.json",
    r"{variant}\.safetensors",
    r"{variant}\.bin",
    r"\.bin\.index{variant}\.json",
)
_ANY_STEM = "(?:diffusion_pytorch_model|pytorch_model|model)"  # The last two are those of transformers.


def unet_files(folder: Path) -> list[Path]:
    """`folder` is a pipeline's, or its UNet's own."""
    home = folder / "unet" if (folder / "unet").is_dir() else folder
    if entries := _entries(home, STEM):
        entry = next(iter(entries.values()))
        return _shards(entry) if entry.suffix == ".json" else [entry]
    if home is folder and (pipeline := json_object(folder / "model_index.json")):
        if "unet" not in pipeline:
            raise ModelError(f"{folder} is a {pipeline.get('_class_name', 'pipeline')}, which has no UNet. {SUPPORTED}")
        raise ModelError(f"{folder} lacks its folder unet. Download it again.")
    if any(map(SHARD.search, (file.name for file in home.glob(f"{STEM}*")))):
        raise ModelError(f"{home} has shards, but lacks their index, {STEM}.safetensors.index.json. Download it again.")
    if other := min((file for end in ("safetensors", "bin") for file in home.glob(f"{STEM}*.{end}")), default=None):
        raise ModelError(f"diffusers loads no file of the name {other}. Rename it to {STEM}{other.suffix}.")
    raise ModelError(f"{home} has no {STEM} file. Give a diffusers folder or a checkpoint file.")


def variants(home: Path) -> list[str]:
    """Those in which a component of a pipeline has weights, the preferred one first. The plain one is ""."""
    return list(_entries(home, _ANY_STEM)) if home.is_dir() else []


def json_object(path: Path) -> dict[str, Any]:
    """It is empty if there is no such file."""
    try:
        return dict(read_json(path)) if path.exists() else {}
    except (OSError, TypeError, ValueError) as error:
        raise ModelError(f"{path} is not a readable JSON object ({error}). Mend it or download it again.") from error


def _entries(home: Path, stem: str) -> dict[str, Path]:
    """The index or the one weight file of each variant: the plain one, then fp16, then the others."""
    files, found = [file for file in home.iterdir() if not SHARD.search(file.name)], dict[str, Path]()
    for entry in _ENTRIES:
        for file in files:
            if match := re.fullmatch(stem + entry.format(variant=r"(?:\.([\w-]+))?"), file.name):
                found.setdefault(match[1] or "", file)
    return {variant: found[variant] for variant in sorted(found, key=lambda name: (name != "", name != "fp16", name))}


def _shards(index: Path) -> list[Path]:
    places = json_object(index).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise ModelError(f"{index} does not list shards in its own folder. Download it again.")
    shards = [index.parent / name for name in sorted(set(names))]
    if missing := [shard.name for shard in shards if not shard.exists()]:
        raise ModelError(f"{index.parent} lacks the shard {missing[0]}, which {index.name} lists. Download it again.")
    return shards
