"""The engines of ONNX files, in the cache's folder. One is ID.plan with ID.source beside it, which is written last."""

from __future__ import annotations

import hashlib
import json
import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from ..engines.archive import ID
from ..engines.cache import EngineCache
from ..engines.jobs import Control, run_build
from ..engines.program import Program
from ..engines.toolchain import Toolchain
from ..errors import ReadError, SaveError
from ..files import MALFORMED, read_json, replacing, sealed, unsealed
from ..runtime.plugins import plugin_files
from .ranges import InputProfile
from .recipe import OnnxRecipe, Options
from .revision import revision
from .source import Source, digest

FORMAT = 1
_log = logging.getLogger("trt_ext")


@dataclass(frozen=True)
class OnnxEntry:
    path: Path
    model: str  # its path at the time, only for show
    digest: str  # of the model and its external weights
    options: dict[str, Any]
    toolchain: Toolchain
    program: Program
    values: list[dict[str, list[list[int]]]]  # for each profile, the ranges of the inputs that hold a shape
    checksum: str  # of the engine, since a bare plan has none
    build_seconds: float

    @property
    def id(self) -> str:
        return self.path.stem

    def is_intact(self) -> bool:
        with suppress(ReadError):
            return digest([self.path]) == self.checksum
        return False


class OnnxCache:
    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = EngineCache(folder).folder

    def entries(self) -> list[OnnxEntry]:
        paths = sorted(path for path in self.folder.glob("*.plan") if ID.fullmatch(path.stem))
        return list(filter(None, map(_read_entry, paths)))

    def serving(self, source: Source, options: Options, toolchain: Toolchain) -> list[OnnxEntry]:
        """Whatever their profiles."""
        wanted = source.digest(), _stored(source, options, toolchain), toolchain
        alike = (entry for entry in self.entries() if (entry.digest, entry.options, entry.toolchain) == wanted)
        return [entry for entry in alike if entry.is_intact()]

    def build(
        self,
        source: Source,
        profiles: Sequence[InputProfile],
        options: Options,
        toolchain: Toolchain,
        control: Control,
        device: int = 0,
    ) -> tuple[OnnxEntry, bool]:
        """The engine, and whether it had to be built. Of two processes that ask at once, one waits."""
        content, stored = source.digest(), _stored(source, options, toolchain)
        identity = json.dumps([content, profiles, stored, asdict(toolchain)], sort_keys=True)
        path = self.folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:12]}.plan"
        if (entry := _read_entry(path)) and entry.is_intact():
            return entry, False
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            EngineCache(self.folder).sweep()
            with FileLock(path.with_suffix(".lock")):
                if (entry := _read_entry(path)) and entry.is_intact():
                    return entry, False
                started = time.time()
                result = run_build(OnnxRecipe(source.path, profiles, toolchain.runner, options), path, control, device)
                if source.digest() != content:
                    path.unlink()
                    raise ReadError(f"{source.path} changed during the build. Build again once it is written.")
                values = json.loads(json.dumps([profile.values for profile in profiles]))
                program, seconds = Program.from_json(result), round(time.time() - started, 1)
                entry = OnnxEntry(
                    path, str(source.path), content, stored, toolchain, program, values, digest([path]), seconds
                )
                metadata = {name: value for name, value in asdict(entry).items() if name != "path"}
                with replacing(path.with_suffix(".source")) as draft:
                    draft.write_text(json.dumps(sealed({"format": FORMAT, **metadata})), encoding="utf-8")
                return entry, True
        except OSError as error:
            raise SaveError(
                f"The engine cannot be written to {self.folder} ({error.strerror}). "
                "Free some space there, check its permissions, or choose another folder."
            ) from error


def _stored(source: Source, options: Options, toolchain: Toolchain) -> dict[str, Any]:
    plugins = digest(plugin_files(options.plugins)) if options.plugins else None
    rewrites = revision(source, options.fp16, toolchain)
    return asdict(options) | {"plugins": plugins, "outputs": list(options.outputs), "rewrites": rewrites}


def _read_entry(path: Path) -> OnnxEntry | None:
    """None where a build should replace what is there."""
    try:
        data = unsealed(read_json(path.with_suffix(".source")))
        if data.pop("format") != FORMAT:
            return None
        data |= {"toolchain": Toolchain(**data["toolchain"]), "program": Program.from_json(data["program"])}
        return OnnxEntry(path, **data)
    except OSError:
        return None
    except MALFORMED as error:
        _log.warning("The metadata of engine %s is damaged (%r). It is built again when needed.", path.stem, error)
        return None
