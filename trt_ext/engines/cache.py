"""The engines of the networks whose graphs we write. Each is ID.engine in the store, with ID.json beside it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import EngineError
from ..models.architecture import Design, with_features
from ..models.features import Features, purpose
from ..models.table import REVISION
from ..models.unet.checkpoint import Checkpoint
from ..models.unet.recognise import family
from .archive import FORMAT, EngineFile
from .jobs import Control, Progress, run_build
from .profile import Profile, Range
from .recipes import GraphRecipe
from .store import NETWORK, Store
from .toolchain import Toolchain

if TYPE_CHECKING:
    from torch import Tensor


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
    revision: int  # of the graph

    def __hash__(self) -> int:
        return hash(self.path)  # Each call looks it up several times.

    @cached_property
    def id(self) -> str:
        return self.path.stem

    @property
    def kind(self) -> str:
        return "baked" if self.fingerprint else "shared"

    @property
    def purpose(self) -> list[str]:
        """Says what the engine is for, beyond a plain UNet."""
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

    @property
    def is_current(self) -> bool:
        """Whether it was built from today's graph. An older one still runs, but more slowly."""
        return self.revision >= REVISION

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


class EngineCache(Store):
    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        super().__init__(folder)
        self.damaged: set[Entry] = set()  # Whoever fails to load an engine notes it here.

    def entries(self) -> list[Entry]:
        """Lists the engines, oldest first. One whose record cannot be read is left out, with a warning."""
        return sorted(self._entries(NETWORK, _parse), key=lambda entry: (entry.created, entry.id))

    def serving(self, architecture: Design, weights: Weights) -> list[Entry]:
        """Lists a checkpoint's engines, stale ones included. Its weights are read only if a baked one might fit."""
        entries = [entry for entry in self.entries() if entry.plain == architecture.id]
        return [e for e in entries if not e.fingerprint or e.fits(weights.fingerprint(e.toolchain.dtype))]

    def find(self, architecture: Design, profile: Profile, toolchain: Toolchain) -> Entry | None:
        """Returns the shared engine with exactly this profile, if it has been built and is not known to be damaged."""
        entry = self._entry(self._path(architecture, profile, toolchain, None), _parse)
        return None if entry in self.damaged else entry

    def is_intact(self, entry: Entry) -> bool:
        """Reads the whole engine, and checks it against its checksums."""
        try:
            EngineFile(entry.path).verify()
        except EngineError:
            return False
        self.damaged.discard(entry)  # It may have been noted while it was still being copied in.
        return True

    def build(
        self,
        architecture: Design,
        profile: Profile,
        toolchain: Toolchain,
        bake: Weights | None = None,
        control: Control | None = None,
        device: int = 0,
        *,
        replaces: Entry | None = None,
    ) -> Entry:
        """Returns the engine, which is built now unless it is there and intact.

        The engine `replaces` is not taken as the answer, and goes once the new one is there.
        """
        control = control or Control()
        self.sweep()
        baked = bake.fingerprint(toolchain.dtype) if bake else None
        path = self._path(architecture, profile, toolchain, baked)

        def stored() -> Entry | None:
            entry = self._entry(path, _parse)
            return entry if entry and entry != replaces and self.is_intact(entry) else None

        if (entry := stored()) is None:
            with self._building(path, control):
                if (entry := stored()) is None:
                    # A rebuild is asked for where something seems wrong, so it takes nothing from other engines.
                    relatives = () if replaces else self._relatives(path, architecture, profile, toolchain)
                    recipe = GraphRecipe(architecture, profile, toolchain, bake is not None, relatives)
                    entry = self._make(path, recipe, bake, control, device)
        if replaces and self._entry(replaces.path, _parse) == replaces and self.is_intact(entry):
            self.remove(replaces.id)
        return entry

    def remove(self, engine_id: str) -> None:
        super().remove(engine_id)
        self._forget_damage(engine_id)

    def _make(self, path: Path, recipe: GraphRecipe, bake: Weights | None, control: Control, device: int) -> Entry:
        architecture, toolchain, started = recipe.architecture, recipe.toolchain, time.time()
        weights = partial(bake.arrays, toolchain.dtype) if bake else None
        run_build(recipe, path, control, device, weights, next(iter(recipe.relatives), None))
        entry = Entry(
            path=path,
            architecture=architecture.id,
            family=family(architecture),
            profile=recipe.profile,
            toolchain=toolchain,
            fingerprint=bake.fingerprint(toolchain.dtype) if bake else None,
            checkpoint=bake.name if bake else None,
            created=started,
            build_seconds=round(time.time() - started, 1),
            network=architecture.network,
            features=architecture.features,
            plain=with_features(architecture, Features()).id,
            revision=REVISION,
        )
        self._publish(path, entry.metadata())
        self._forget_damage(entry.id)
        return entry

    def _path(self, architecture: Design, profile: Profile, toolchain: Toolchain, baked: str | None) -> Path:
        return self._path_for(NETWORK, [architecture.id, asdict(profile), asdict(toolchain), baked, REVISION])

    def _relatives(self, path: Path, design: Design, profile: Profile, toolchain: Toolchain) -> tuple[Path, ...]:
        """Lists the engines that share pieces and kernels with a new one. The one that shares the most comes first."""
        plain = with_features(design, Features()).id
        alike = [
            entry
            for entry in reversed(self.entries())
            if (entry.toolchain, entry.revision) == (toolchain, REVISION) and entry.path != path
            if replace(entry.profile, tokens=profile.tokens) == profile
        ]
        return tuple(
            entry.path for entry in sorted(alike, key=lambda entry: (entry.plain != plain, entry.kind == "baked"))
        )

    def _forget_damage(self, engine_id: str) -> None:
        self.damaged.difference_update([entry for entry in list(self.damaged) if entry.id == engine_id])


def _parse(path: Path, data: dict[str, Any]) -> Entry:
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
        str(data["network"]),
        Features.from_json(data["features"]),
        str(data["plain"]),
        int(data.get("revision", 1)),  # Release 0.1.0 recorded none.
    )
    hash((entry.features, *entry.purpose))  # Malformed features raise here, and not in a job.
    return entry
