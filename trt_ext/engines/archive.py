"""The engine file: an uncompressed zip of pieces and their program, or else one bare TensorRT plan.

Reading a zip entry verifies its checksum, and a bare plan is compared with the checksum that lies beside it.
So TensorRT is never given a piece or a kernel cache of ours that is damaged.
"""

from __future__ import annotations

import errno
import json
import logging
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np
import safetensors.numpy

from ..errors import DamagedError, LoadError, NewerError, drop_frames
from ..files import MALFORMED, read_json, replacing
from . import checksums
from .program import Program

FORMAT = 1  # This is the format of the whole store: of its archives and of its records.
ID = re.compile(r"[0-9a-f]{12}")  # of an engine in the cache
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, *MALFORMED)
_log = logging.getLogger("trt_ext")


class ArchiveWriter:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._pieces = 0

    def add_piece(self, piece: bytes) -> int:
        self._archive.writestr(f"piece-{self._pieces}", piece)
        self._pieces += 1
        return self._pieces - 1

    def finish(self, program: Program, held: Mapping[str, np.ndarray]) -> None:
        """`held` are weights that the pieces take as inputs, and that the file itself supplies."""
        self._archive.writestr("program.json", json.dumps({"format": FORMAT, **asdict(program)}))
        self._archive.writestr("held.safetensors", safetensors.numpy.save(dict(held)))


@contextmanager
def writing(path: Path) -> Iterator[ArchiveWriter]:
    with zipfile.ZipFile(path, "w") as archive:
        yield ArchiveWriter(archive)


class EngineFile:
    """`program` is None for a bare plan, which describes itself once it is loaded."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.program: Program | None = None
        with self._reading(), path.open("rb") as file:
            if _is_archive(path, file.read(64)):
                with zipfile.ZipFile(file) as archive:
                    data = json.loads(archive.read("program.json"))
                if data["format"] > FORMAT:
                    raise _newer(path)
                self.program = Program.from_json(data)

    def pieces(self) -> Iterator[bytes]:
        """Yields the plans one at a time, since those of a baked engine add up to gigabytes."""
        with self._reading():
            if self.program is None:
                yield _read_plan(self.path)
                return
            with zipfile.ZipFile(self.path) as archive:
                for index in range(self.program.pieces):
                    yield archive.read(f"piece-{index}")

    def held(self) -> dict[str, np.ndarray]:
        if self.program is None:
            return {}
        with self._reading(), zipfile.ZipFile(self.path) as archive:
            return safetensors.numpy.load(archive.read("held.safetensors"))

    def verify(self) -> None:
        """Reads the whole file, and raises `DamagedError` if any of it has changed."""
        for _ in self.pieces():
            pass
        self.held()

    @contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except (OSError, *_DAMAGE) as error:
            drop_frames(error)
            if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):  # which a wrong offset gives
                raise LoadError(f"The engine {self.path} cannot be read ({error.strerror}). Build it first.") from error
            raise DamagedError(f"The engine {self.path} is damaged ({error}). Build it again.") from error


def is_our_archive(start: bytes) -> bool:
    """Whether a file that begins with these 64 bytes is one of our archives, and not just any zip."""
    return start.startswith(b"PK") and (b"piece-0" in start or b"program.json" in start)


def is_replaceable(path: Path) -> bool:
    """Whether a build may write here. An engine whose start is damaged is known by its suffix."""
    if path.suffix.lower() in (".engine", ".plan", ".trt"):
        return True
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError:
        return not os.path.isfile(path)  # noqa: PTH113 (Path's can raise, and the build names the cause)
    return not start or start[1:4] == b"trt" or is_our_archive(start)


def _is_archive(path: Path, start: bytes) -> bool:
    """A bare plan may have no checksum, so an archive whose start is damaged must not pass for one."""
    is_listed = path.suffix == ".engine" and ID.fullmatch(path.stem) and path.with_suffix(".json").exists()
    return start.startswith(b"PK") or b"piece-0" in start or bool(is_listed)


def _newer(path: Path) -> NewerError:
    return NewerError(f"{path} is from a newer release. Update this extension, or rebuild it.")


def _read_plan(path: Path) -> bytes:
    """`Engine.build` puts a plan's checksum into NAME.sha256, and the cache into ID.source. Others' plans have none."""
    plan, metadata = path.read_bytes(), path.with_suffix(".source")
    records = {checksums.path_of(path): checksums.recorded(path)}
    if path.suffix == ".plan" and metadata.exists():
        try:
            record = read_json(metadata)
            if ID.fullmatch(path.stem) and record["format"] > FORMAT:
                raise _newer(path)
            records[metadata] = str(record["checksum"])
        except MALFORMED:  # Under any other name, the file may be somebody else's.
            records[metadata] = "unreadable" if ID.fullmatch(path.stem) else None
    names = [file.name for file, checksum in records.items() if checksum is not None]
    if names and checksums.of(plan) not in records.values():
        raise DamagedError(
            f"The engine {path} is damaged: it does not match the checksum in {names[0]}. "
            f"Build it again or, if you have put another plan in its place, delete {names[0]}."
        )
    return plan


def kernels_path(engine_path: Path, gpu_name: str, shard: int = 0) -> Path:
    """Compiled kernels fit one model of GPU, and one cache folder may serve several."""
    return engine_path.with_name(f"{engine_path.stem}.{zlib.crc32(gpu_name.encode(), shard):08x}.kernels")


def read_kernels(path: Path) -> bytes:
    """Returns nothing where the kernels are missing or damaged, so that they are compiled again."""
    try:
        with zipfile.ZipFile(path) as archive:
            return archive.read("kernels")
    except (OSError, *_DAMAGE):
        return b""


def write_kernels(path: Path, kernels: bytes) -> None:
    try:
        with replacing(path) as draft, zipfile.ZipFile(draft, "w") as archive:
            archive.writestr("kernels", kernels)
    except OSError as error:
        _log.warning("The compiled kernels cannot be saved (%s), so the next start will compile them again.", error)
