"""What NVIDIA's extension left in models/Unet-trt and models/Unet-onnx.

The formats: https://github.com/NVIDIA/Stable-Diffusion-WebUI-TensorRT/blob/b75f560/model_manager.py
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath
from typing import Any, NamedTuple

from ..engines.profile import Profile, Range
from ..errors import MigrationError, ProfileError
from ..files import MALFORMED, delete, read_json

ENGINES_FOLDER, INDEX = "Unet-trt", "model.json"
_EXPORTS_FOLDER = "Unet-onnx"
_ENGINE_NAME = re.compile(r"(?P<hashed>(?P<checkpoint>.+)_[0-9a-f]{8})_cc\d+_(?P<shapes>sample=.+)\.trt")
_MALFORMED = (ProfileError, *MALFORMED)


class OldEngine(NamedTuple):
    file: str
    checkpoint: str  # the WebUI's name for it, with _ for each slash and without its suffix
    profile: Profile
    in_channels: int
    context_channels: int


@dataclass(frozen=True)
class Leftovers:
    folder: Path
    engines: list[OldEngine]  # whether or not their files are still there
    missing: list[str]  # in the index, but not in the folder
    files: dict[Path, int]  # engines, converted LoRAs and ONNX exports, with their bytes
    unknown: dict[Path, int]  # in the same folders, which other extensions use too

    @property
    def bytes(self) -> int:
        return sum(self.files.values())

    def delete(self) -> None:
        """The index stays: it is small, and has the ranges."""
        for file in self.files:
            try:
                delete(file)
            except OSError as error:
                raise MigrationError(
                    f"{file} cannot be deleted ({error.strerror}). Close what uses it, or delete it by hand."
                ) from error


def read_leftovers(folder: Path) -> Leftovers:
    """Sorts the files into NVIDIA's and others. The result is empty where there is no such folder."""
    folder = Path(os.path.abspath(folder))  # noqa: PTH100 (its parent must be right for "." and "..", and for a link)
    # Only engines have names that prove whose they are. The rest count as NVIDIA's only where it puts them.
    is_home = folder.name.casefold() == ENGINES_FOLDER.casefold()
    here, exports = _sizes(folder), _sizes(folder.parent / _EXPORTS_FOLDER) if is_home else {}
    indexed = dict(_read_index(folder / INDEX)) if here.pop(folder / INDEX, None) is not None else {}
    named = {file.name: engine for file in here if (engine := _from_name(file.name))}
    engines = [engine for engine in (named | indexed).values() if engine]
    loras = {Path(name).stem for name, engine in indexed.items() if engine is None}
    checkpoints = {engine.checkpoint for engine in engines}
    # Release 0.1 of that extension names an export by the checkpoint and the hash in its engine's name.
    hashed = {match["hashed"] for engine in engines if (match := _ENGINE_NAME.fullmatch(engine.file))}
    theirs = {folder / name for name in (*named, *indexed) if name.endswith((".trt", ".lora"))}
    if is_home and engines:
        theirs |= {file for file in here if file.suffix == ".lora"}
        theirs |= {folder / f"{checkpoint}_weights_map.json" for checkpoint in checkpoints}
    for stem in checkpoints | hashed | loras:
        theirs |= {folder.parent / _EXPORTS_FOLDER / f"{stem}{suffix}" for suffix in (".onnx", ".onnx_data")}
    files = {file: size for file, size in (here | exports).items() if file in theirs}
    unknown = {file: size for file, size in (here | exports).items() if file not in files}
    return Leftovers(folder, engines, [name for name in indexed if folder / name not in here], files, unknown)


def _sizes(folder: Path) -> dict[Path, int]:
    try:
        files = sorted(folder.iterdir()) if folder.is_dir() else []
        return {file: file.stat().st_size for file in files if file.is_file()}
    except OSError as error:
        raise MigrationError(f"{folder} cannot be read ({error.strerror}). Check its permissions.") from error


def _read_index(path: Path) -> Iterator[tuple[str, OldEngine | None]]:
    """Yields each file that the index lists, with its engine. A LoRA has None, since it needs no engine."""

    def broken(cause: str) -> MigrationError:
        return MigrationError(f"{path} {cause}. Mend it, or rename it: the engines' file names hold the same ranges.")

    try:
        index = read_json(path)
    except OSError as error:
        raise broken(f"cannot be read ({error.strerror})") from error
    except UnicodeDecodeError as error:
        raise broken(f"is not saved as UTF-8 or UTF-16 (see byte {error.start})") from error
    except json.JSONDecodeError as error:
        where = f"{error.msg} at line {error.lineno}, column {error.colno}".replace(" at at ", " at ")
        raise broken(f"is not valid JSON ({where})" if error.doc.strip() else "is empty") from error
    except ValueError as error:
        raise broken(f"cannot be read ({error})") from error
    if not isinstance(index, dict) or not all(isinstance(models, dict) for models in index.values()):
        raise broken('is not the index of NVIDIA\'s extension, which begins like {"cc89": {"NAME": [')
    for checkpoint, entries in (pair for models in index.values() for pair in models.items()):
        try:
            for entry in entries:
                name, config = PureWindowsPath(entry["filepath"]).name, entry["config"]
                yield name, None if config.get("lora") else _engine(name, checkpoint, config["profile"])
        except _MALFORMED as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).partition(". ")[0]
            raise broken(f"has a damaged entry for {checkpoint} ({cause})") from error


def _from_name(name: str) -> OldEngine | None:
    """A name ends like `sample=1x4x64x64+2x4x64x64+8x4x96x96-timesteps=1+2+8-…`; a static one has single shapes."""
    if match := _ENGINE_NAME.fullmatch(name):
        with suppress(*_MALFORMED):
            shapes = {}
            for tensor, text in (part.split("=") for part in match["shapes"].split("-")):
                corners = [[int(size) for size in shape.split("x")] for shape in text.split("+")]
                shapes[tensor] = corners * 3 if len(corners) == 1 else corners
            return _engine(name, match["checkpoint"], shapes)
    return None


def _engine(name: str, checkpoint: str, shapes: Mapping[str, Sequence[Sequence[Any]]]) -> OldEngine:
    def ranges(tensor: str, rank: int) -> list[Range]:
        corners = shapes[tensor]
        if [len(shape) for shape in corners] != [rank] * 3 or any(type(n) is not int for s in corners for n in s):
            raise ValueError(f"{tensor} is not three shapes of {rank} whole numbers")
        return list(map(Range, *corners))

    batch, channels, height, width = ranges("sample", 4)
    _, tokens, context = ranges("encoder_hidden_states", 3)
    return OldEngine(name, checkpoint, Profile(batch, height, width, tokens), channels.opt, context.opt)
