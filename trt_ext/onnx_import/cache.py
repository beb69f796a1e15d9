"""The engines of ONNX files. Each is ID.plan in the store, with ID.source beside it."""

from __future__ import annotations

import json
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ..engines.jobs import Control, run_build
from ..engines.program import Program
from ..engines.store import ONNX, Store
from ..engines.toolchain import Toolchain
from ..errors import LoadError, ReadError, SaveError
from ..files import delete
from ..runtime.plugins import plugin_files
from .ranges import InputProfile
from .recipe import OnnxRecipe, Options
from .revision import LATEST, revision
from .source import Source, digest, read_source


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


class OnnxCache(Store):
    folder_error = SaveError

    def entries(self) -> list[OnnxEntry]:
        return self._entries(ONNX, _parse)

    def serving(self, source: Source, options: Options, toolchain: Toolchain) -> list[OnnxEntry]:
        """Lists the intact engines of this model with these options, whatever their profiles."""
        wanted = source.digest(), _stored(source, options, toolchain), toolchain
        alike = (entry for entry in self.entries() if (entry.digest, entry.options, entry.toolchain) == wanted)
        return [entry for entry in alike if entry.is_intact()]

    def refuse_outdated(self, path: Path) -> None:
        """Raises `LoadError` for an engine of this folder that was built before a correction which concerns it.

        That can be told only while its model lies unchanged where it was.
        """
        entry = self._entry(path, _parse)
        if entry is None or entry.options["rewrites"] >= LATEST:
            return
        with suppress(ReadError):
            source = read_source(Path(entry.model))
            needed = revision(source, entry.options["fp16"], entry.toolchain)
            if needed > entry.options["rewrites"] and source.digest() == entry.digest:
                raise LoadError(
                    f"The engine {path} is from an earlier release, which may have built it to give wrong results. "
                    f"Build {entry.model} again, with Engine.from_onnx or `trt-ext build`."
                )

    def build(
        self,
        source: Source,
        profiles: Sequence[InputProfile],
        options: Options,
        toolchain: Toolchain,
        control: Control,
        device: int = 0,
    ) -> tuple[OnnxEntry, bool]:
        """Returns the engine, and whether it had to be built."""
        self.sweep()
        content, stored = source.digest(), _stored(source, options, toolchain)
        path = self._path_for(ONNX, [content, profiles, stored, asdict(toolchain)])
        if (entry := self._entry(path, _parse)) and entry.is_intact():
            return entry, False
        with self._building(path, control):
            if (entry := self._entry(path, _parse)) and entry.is_intact():
                return entry, False
            started = time.time()
            result = run_build(OnnxRecipe(source.path, profiles, toolchain.runner, options), path, control, device)
            if source.digest() != content:
                delete(path)
                raise ReadError(f"{source.path} changed during the build. Build again once it is written.")
            values = json.loads(json.dumps([profile.values for profile in profiles]))
            program, seconds = Program.from_json(result), round(time.time() - started, 1)
            entry = OnnxEntry(
                path, str(source.path), content, stored, toolchain, program, values, digest([path]), seconds
            )
            self._publish(path, {name: value for name, value in asdict(entry).items() if name != "path"})
            return entry, True


def _stored(source: Source, options: Options, toolchain: Toolchain) -> dict[str, Any]:
    plugins = digest(plugin_files(options.plugins)) if options.plugins else None
    rewrites = revision(source, options.fp16, toolchain)
    return asdict(options) | {"plugins": plugins, "outputs": list(options.outputs), "rewrites": rewrites}


def _parse(path: Path, data: dict[str, Any]) -> OnnxEntry:
    data |= {"toolchain": Toolchain(**data["toolchain"]), "program": Program.from_json(data["program"])}
    return OnnxEntry(path, **data)
