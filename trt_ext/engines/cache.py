"""The folder of engines. The disk is the only index, so engines can be copied in or deleted by hand.

An engine is ID.engine with ID.json beside it. Its kernels and verdicts are ID.* too, and can be made again.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from filelock import FileLock, Timeout

from ..errors import CacheError, EngineError, NewerError, ProfileError, drop_frames
from ..files import MALFORMED, read_json, replacing, sealed, unsealed
from ..models.architecture import Design, with_features
from ..models.features import Features, purpose
from ..models.unet.checkpoint import Checkpoint
from ..models.unet.recognise import family
from .archive import ID, EngineFile
from .jobs import WORK_PREFIX, Control, Progress, run_build
from .profile import Profile, Range
from .recipes import GraphRecipe
from .toolchain import Toolchain

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 1
_ABANDONED_SECONDS = 24 * 3600
_log = logging.getLogger("trt_ext")


@dataclass(frozen=True)
class Weights:
    """One checkpoint's values, by LDM key. `name` is only for show."""

    name: str
    keys: Sequence[str]
    read: Callable[[str], Tensor]
    _fingerprints: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Weights:
        return cls(checkpoint.path.absolute().name, list(checkpoint.shapes), checkpoint.read)

    def fingerprint(self, dtype: str) -> str:
        from .fingerprint import fingerprint  # imports torch, which a shared build does not need

        if dtype not in self._fingerprints:
            self._fingerprints[dtype] = fingerprint(self.keys, self.read, dtype)
        return self._fingerprints[dtype]

    def arrays(self, dtype: str, progress: Progress) -> Iterator[tuple[str, np.ndarray]]:
        import torch

        for index, key in enumerate(self.keys):
            progress("weights", index / len(self.keys))
            yield key, self.read(key).detach().to("cpu", getattr(torch, dtype)).contiguous().numpy()


@dataclass(frozen=True)
class Entry:
    path: Path
    architecture: str
    family: str
    profile: Profile
    toolchain: Toolchain
    fingerprint: str | None  # of the weights that are baked in
    checkpoint: str | None  # their name at the time
    created: float
    build_seconds: float
    network: str
    features: Features
    plain: str  # the architecture's id without the features

    @property
    def id(self) -> str:
        return self.path.stem

    @property
    def kind(self) -> str:
        return "baked" if self.fingerprint else "shared"

    @property
    def purpose(self) -> list[str]:
        """What it is for, beyond a plain UNet."""
        return purpose(self.network, self.features)

    @property
    def bytes(self) -> int:
        with suppress(OSError):
            return self.path.stat().st_size
        return 0

    @property
    def last_used(self) -> float:
        with suppress(OSError):
            return self.path.stat().st_mtime
        return self.created

    def fits(self, fingerprint: str) -> bool:
        """Whether the engine computes with the weights that have this fingerprint. A shared engine fits all.

        Release 0.1.0 stored only the first half of a fingerprint, so only that half is compared for its engines.
        """
        return fingerprint.startswith(self.fingerprint or "")

    def mark_used(self) -> None:
        with suppress(OSError):  # a read-only cache still serves
            os.utime(self.path)

    def metadata(self) -> dict[str, Any]:
        return {"format": FORMAT, **{name: value for name, value in asdict(self).items() if name != "path"}}


def default_folder() -> Path:
    if named := os.environ.get("TRT_EXT_CACHE", "").strip().strip('"'):  # cmd's `set` keeps quotes and spaces
        return Path(named)
    return (
        Path(os.environ.get("LOCALAPPDATA") or os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "trt-ext"
    )


class EngineCache:
    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        self.folder = Path(os.path.expanduser(folder or default_folder())).absolute()  # noqa: PTH111 (Path's can raise)
        self.damaged: set[Entry] = set()  # noted by whoever tried to load them

    def files(self) -> list[Path]:
        """All that the folder holds, if it is there."""
        if os.path.isfile(self.folder):  # noqa: PTH113 (Path's raises on a closed folder)
            raise CacheError(f"The cache {self.folder} is a file. Name a folder.")
        try:
            return sorted(self.folder.iterdir())
        except (FileNotFoundError, NotADirectoryError):
            return []
        except OSError as error:
            raise CacheError(
                f"The cache {self.folder} cannot be read ({error.strerror}). Check its permissions, or name another."
            ) from error

    def entries(self) -> list[Entry]:
        """Oldest first. One that cannot be read is left out, with a warning."""
        found = []
        for path in self.files():
            try:
                if path.suffix == ".engine" and ID.fullmatch(path.stem) and (entry := _read_entry(path)):
                    found.append(entry)
            except (CacheError, NewerError) as error:
                _log.warning("%s", error)
        return sorted(found, key=lambda entry: (entry.created, entry.id))

    def serving(self, architecture: Design, weights: Weights) -> list[Entry]:
        """The engines for a checkpoint, stale ones included. Its weights are read only if a baked one might fit."""
        entries = [entry for entry in self.entries() if entry.plain == architecture.id]
        return [e for e in entries if not e.fingerprint or e.fits(weights.fingerprint(e.toolchain.dtype))]

    def find(self, architecture: Design, profile: Profile, toolchain: Toolchain) -> Entry | None:
        """The shared engine with exactly this profile, if it has been built and is not known to be damaged."""
        with suppress(CacheError, NewerError):
            path = self._path(architecture, profile, toolchain, None)
            entry = _read_entry(path) if os.path.exists(path) else None  # noqa: PTH110 (Path's can raise)
            return None if entry in self.damaged else entry
        return None

    def build(
        self,
        architecture: Design,
        profile: Profile,
        toolchain: Toolchain,
        bake: Weights | None = None,
        control: Control | None = None,
        device: int = 0,
    ) -> Entry:
        """The engine, built now unless it is there. Of two processes that ask at once, one builds and one waits."""
        control = control or Control()
        baked = bake.fingerprint(toolchain.dtype) if bake else None
        path = self._path(architecture, profile, toolchain, baked)
        if entry := self._intact(path):
            return entry
        self.sweep()
        with self._locked(path, control):
            if entry := self._intact(path):
                return entry
            self._delete(path.stem)
            started = time.time()
            recipe = GraphRecipe(architecture, profile, toolchain, baked=bake is not None)
            weights = partial(bake.arrays, toolchain.dtype) if bake else None
            run_build(recipe, path, control, device, weights, self._kin(profile, toolchain))
            name, seconds = bake.name if bake else None, round(time.time() - started, 1)
            entry = Entry(
                *(path, architecture.id, family(architecture), profile, toolchain, baked, name, started, seconds),
                *(architecture.network, architecture.features, with_features(architecture, Features()).id),
            )
            try:
                with replacing(path.with_suffix(".json")) as draft:  # last: from here on the engine is listed
                    draft.write_text(json.dumps(sealed(entry.metadata()), indent=1), encoding="utf-8")
            except OSError:
                self._delete(path.stem)
                raise
            return entry

    def remove(self, engine_id: str) -> None:
        with self._writing():
            if not (ID.fullmatch(engine_id) and self._delete(engine_id)):
                raise CacheError(f"{self.folder} has no engine {engine_id!r}. `trt-ext list` shows the ids.")

    def sweep(self) -> None:
        """Deletes the folders of builds that died with their parent. A running build holds its engine's lock."""
        for folder in (path for path in self.files() if path.name.startswith(WORK_PREFIX)):
            owner = folder.name.removeprefix(WORK_PREFIX).partition("-")[0]
            lock = self.folder / f"{owner}.lock"
            with suppress(OSError):  # a lock's timeout is one
                if lock.exists():
                    with FileLock(lock, timeout=0):
                        shutil.rmtree(folder)
                elif time.time() - folder.stat().st_mtime > _ABANDONED_SECONDS:
                    shutil.rmtree(folder)

    def _kin(self, profile: Profile, toolchain: Toolchain) -> Path | None:
        """The newest engine for the same sizes, which has most of its kernels in common with a new one."""
        alike = (e for e in reversed(self.entries()) if replace(e.profile, tokens=profile.tokens) == profile)
        return next((entry.path for entry in alike if entry.toolchain == toolchain), None)

    def _intact(self, path: Path) -> Entry | None:
        """None where a build should replace what is there."""
        try:
            if entry := _read_entry(path):
                EngineFile(path).verify()
                self.damaged.discard(entry)  # it was still being copied in, say
            return entry
        except NewerError as error:
            raise CacheError(_newer(path)) from error
        except (CacheError, EngineError):
            return None

    def _path(self, architecture: Design, profile: Profile, toolchain: Toolchain, baked: str | None) -> Path:
        identity = json.dumps([architecture.id, asdict(profile), asdict(toolchain), baked], sort_keys=True)
        return self.folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:12]}.engine"

    def _delete(self, engine_id: str) -> bool:
        files = [file for file in self.folder.glob(f"{engine_id}.*") if file.suffix != ".lock"]
        for file in files:
            file.unlink(missing_ok=True)
        self.damaged.difference_update([entry for entry in list(self.damaged) if entry.id == engine_id])
        return bool(files)

    @contextmanager
    def _locked(self, path: Path, control: Control) -> Iterator[None]:
        with self._writing():
            self.folder.mkdir(parents=True, exist_ok=True)
            lock = FileLock(path.with_suffix(".lock"))
            while not lock.is_locked:
                control.stop_if_cancelled()
                with suppress(Timeout):
                    lock.acquire(timeout=0.2)
            try:
                yield
            finally:
                lock.release()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            drop_frames(error)
            raise CacheError(
                f"The cache {self.folder} cannot be changed ({error.strerror}). "
                "Free some space, check its permissions, or name another."
            ) from error


def _read_entry(path: Path) -> Entry | None:
    try:
        data = unsealed(read_json(path.with_suffix(".json")))
        if data["format"] > FORMAT:
            raise NewerError(_newer(path))
        entry = Entry(
            path,
            str(data["architecture"]),
            str(data["family"]),
            Profile(**{axis: Range(*map(int, sizes)) for axis, sizes in data["profile"].items()}),
            Toolchain(**{name: str(value) for name, value in data["toolchain"].items()}),
            None if data["fingerprint"] is None else str(data["fingerprint"]),
            None if data["checkpoint"] is None else str(data["checkpoint"]),
            float(data["created"]),
            float(data["build_seconds"]),
            str(data.get("network", "unet")),
            Features.from_json(data.get("features", {})),
            str(data.get("plain", data["architecture"])),
        )
        hash((entry, *entry.purpose))  # raises here, not in a job, for features that are malformed
        return entry
    except FileNotFoundError:
        return None
    except (OSError, ProfileError, *MALFORMED) as error:
        raise CacheError(f"The metadata of engine {path.stem} is damaged ({error!r}). Remove or rebuild it.") from error


def _newer(path: Path) -> str:
    return f"Engine {path.stem} is from a newer release. Update this extension, or run `trt-ext remove {path.stem}`."
