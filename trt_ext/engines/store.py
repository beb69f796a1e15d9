"""The folder of engines. The disk is the only index, so engines can be copied in or deleted by hand.

An engine is a file named by its id, with a sealed record beside it that is written last. The folder may hold anybody's
files too, so nothing is deleted for its name's beginning alone.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
import shutil
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock

from ..errors import CacheError, LoadError, NewerError, ProfileError, TrtExtError, drop_frames
from ..files import MALFORMED, clear_drafts, delete, locked, read_json, remedy, replacing, sealed, unsealed
from . import checksums
from .archive import FORMAT, ID, EngineFile, is_our_archive
from .jobs import WORK_PREFIX, Control

NETWORK, ONNX = ".engine", ".plan"  # The two kinds of engine go by their files' suffixes.
_RECORDS = {NETWORK: ".json", ONNX: ".source"}
_RECORD_START = re.compile(rb'\{\s*"format": \d')
# These follow an engine's id in the names of its other files. The eight digits stand for a model of GPU.
_KERNELS = re.compile(r"\.[0-9a-f]{8}\.kernels")
_MEASUREMENTS = re.compile(r"\.verdicts|\.precise|\.[0-9a-f]{8}\.(choices|twins)")
_EXPORTS = "onnx"
_EXPORT_FOLDER = re.compile(rf".*-{ID.pattern}")
_STEM_LENGTH = 60  # A name may take 255 bytes, and a whole path on Windows 260 characters.
_WORK_FOLDER = re.compile(rf"{re.escape(WORK_PREFIX)}(?P<id>{ID.pattern})-\w{{8}}")
_UNLOCKED_DRAFT = re.compile(r"\.[0-9a-f]{8}\.part")  # Release 0.1.0 wrote its exports under such names.
# Where there is no lock to tell, these long silences show that the writer has gone.
_IDLE_BUILD_SECONDS, _IDLE_EXPORT_SECONDS = 24 * 3600, 3600
_log = logging.getLogger("trt_ext")

E = TypeVar("E")
Parser = Callable[[Path, dict[str, Any]], E]  # It makes an entry of an engine's path and its record.


def default_folder() -> Path:
    if named := os.environ.get("TRT_EXT_CACHE", "").strip().strip('"'):  # cmd's `set` keeps quotes and spaces.
        return Path(named)
    return (
        Path(os.environ.get("LOCALAPPDATA") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trt-ext"
    )


class Store:
    """Keeps the files, locks and records of every kind of engine. A subclass says what one kind's records hold."""

    folder_error: type[TrtExtError] = CacheError  # It is raised where the folder cannot be read or changed.

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = Path(os.path.expanduser(folder or default_folder())).absolute()  # noqa: PTH111 (Path's can raise)

    def files(self) -> list[Path]:
        """Lists all that the folder holds, which is nothing if it does not exist."""
        if os.path.isfile(self.folder):  # noqa: PTH113 (Path's raises on a closed folder)
            raise self.folder_error(f"The cache {self.folder} is a file, so engines cannot be written. Name a folder.")
        try:
            return sorted(self.folder.iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise self.folder_error(
                f"The cache {self.folder} cannot be read ({error.strerror}). Check its permissions, or name another."
            ) from error

    def export_folder(self, name: str, checkpoint_id: str) -> Path:
        """Each checkpoint's export has a folder of its own, since a large model is two files."""
        return self.folder / _EXPORTS / f"{name[:_STEM_LENGTH]}-{checkpoint_id}"

    def remove(self, engine_id: str) -> None:
        """Deletes an engine of either kind, also a damaged or a newer one, with the files that we wrote beside it."""
        with self._writing():
            paths = [self.folder / f"{engine_id}{kind}" for kind in _RECORDS] if ID.fullmatch(engine_id) else []
            if not (ours := list(filter(_is_ours, paths))):
                raise CacheError(f"{self.folder} has no engine {engine_id!r}. `trt-ext list` shows the ids.")
            for path in ours:
                # The record goes last, so that a removal which fails halfway can be repeated.
                beside = [*self._beside(path, _KERNELS), *self._beside(path, _MEASUREMENTS)]
                beside += [checksums.path_of(path)] if checksums.is_ours(path) else []
                for file in (path, *beside, _record_of(path)):
                    delete(file)

    def sweep(self) -> None:
        """Deletes the hidden files of builds and exports whose process has gone. It never raises."""
        with suppress(OSError, ValueError, self.folder_error):  # A path can be malformed.
            clear_drafts(self.folder)
            self._sweep_builds()
            for folder in (self.folder / _EXPORTS).iterdir():
                if _EXPORT_FOLDER.fullmatch(folder.name):
                    _sweep_export(folder)

    def _sweep_builds(self) -> None:
        """A running build holds its engine's lock."""
        by_engine = defaultdict(list)
        for folder in self.files():
            if match := _WORK_FOLDER.fullmatch(folder.name):
                by_engine[match["id"]].append(folder)
        for engine_id, folders in by_engine.items():
            lock = self.folder / f"{engine_id}.lock"
            with suppress(OSError):  # A lock's timeout is one.
                if lock.exists() or all(_idle_seconds(folder) > _IDLE_BUILD_SECONDS for folder in folders):
                    with FileLock(lock, timeout=0):
                        for folder in folders:
                            shutil.rmtree(folder, ignore_errors=True)

    def _path_for(self, kind: str, identity: object) -> Path:
        digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode())
        return self.folder / f"{digest.hexdigest()[:12]}{kind}"

    def _entries(self, kind: str, parse: Parser[E]) -> list[E]:
        """An engine whose record cannot be read is left out, with a warning."""
        found = []
        for path in self.files():
            try:
                if path.suffix == kind and ID.fullmatch(path.stem) and (entry := _read(path, parse)):
                    found.append(entry)
            except CacheError as error:
                _log.warning("%s", error)
        return found

    def _entry(self, path: Path, parse: Parser[E]) -> E | None:
        """Returns None where the engine is missing, or its record cannot be read."""
        with suppress(CacheError):
            return _read(path, parse) if os.path.exists(path) else None  # noqa: PTH110 (Path's can raise)
        return None

    @contextmanager
    def _building(self, path: Path, control: Control) -> Iterator[None]:
        """Holds an engine's lock, so that of two processes one builds and one waits. Refuses a newer release's engine.

        What is there stays until the build replaces it, so a build that fails or is cancelled loses nothing.
        """
        self.files()  # It names the cause if the folder is a file.
        with self._writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            with locked(path.with_suffix(".lock"), control.stop_if_cancelled):
                if _is_newer(path):
                    raise _newer(path)
                yield

    def _publish(self, path: Path, record: Mapping[str, Any]) -> None:
        """Lists an engine that was just built, and drops what was measured on the one that it replaced."""
        try:
            for file in self._beside(path, _MEASUREMENTS):
                delete(file)
            with replacing(_record_of(path)) as draft:
                draft.write_text(json.dumps(sealed({"format": FORMAT, **record}), indent=1), encoding="utf-8")
        except OSError:
            if not _record_of(path).exists():  # Nothing would ever list it.
                for file in (path, *self._beside(path, _KERNELS)):
                    delete(file)
            raise

    def _beside(self, path: Path, ending: re.Pattern[str]) -> list[Path]:
        named = (file for file in self.files() if file.name.startswith(path.stem))
        return [file for file in named if ending.fullmatch(file.name, len(path.stem))]

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            drop_frames(error)
            raise self.folder_error(
                f"The cache {self.folder} cannot be changed ({error.strerror}). {remedy(error)}"
            ) from error


def _record_of(path: Path) -> Path:
    return path.with_suffix(_RECORDS[path.suffix])


def _read(path: Path, parse: Parser[E]) -> E | None:
    """Returns None where there is no record. The format comes first, since a newer release may seal in another way."""
    try:
        data = read_json(_record_of(path))
        if data["format"] > FORMAT:
            raise _newer(path)
        return parse(path, {name: value for name, value in unsealed(data).items() if name != "format"})
    except FileNotFoundError:
        return None
    except (OSError, ProfileError, *MALFORMED) as error:
        raise CacheError(f"The metadata of engine {path.stem} is damaged ({error!r}). Remove or rebuild it.") from error


def _is_newer(path: Path) -> bool:
    """The record and the engine's file each have a format, and either may be there without the other."""
    with suppress(FileNotFoundError, *MALFORMED):
        if read_json(_record_of(path))["format"] > FORMAT:
            return True
    try:
        EngineFile(path)
    except LoadError as error:
        return isinstance(error, NewerError)
    return False


def _newer(path: Path) -> CacheError:
    return CacheError(
        f"Engine {path.stem} is from a newer release. Update this extension, or run `trt-ext remove {path.stem}`."
    )


def _is_ours(path: Path) -> bool:
    """Judges by content, since other tools write .engine, .plan and .json too, and a date can look like an id."""
    with suppress(FileNotFoundError, *MALFORMED):
        unsealed(read_json(_record_of(path)))
        return True
    has_our_record = path.is_file() and _RECORD_START.match(_start(_record_of(path))) is not None
    return has_our_record or is_our_archive(_start(path))


def _start(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(64)


def _sweep_export(folder: Path) -> None:
    clear_drafts(folder)
    with suppress(OSError):
        for file in folder.iterdir():
            if _UNLOCKED_DRAFT.fullmatch(file.name) and _idle_seconds(file) > _IDLE_EXPORT_SECONDS:
                file.unlink()


def _idle_seconds(path: Path) -> float:
    return time.time() - path.stat().st_mtime
