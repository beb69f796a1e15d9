"""The host's checkpoints, the engines that serve each, and the builds that users ask for. Imports onnx."""

from __future__ import annotations

import hashlib
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ..engines.archive import EngineFile
from ..engines.cache import Entry, Weights
from ..engines.profile import LIMITS, Profile
from ..engines.toolchain import REFERENCE, Toolchain
from ..engines.unlisted import Unlisted, unlisted
from ..errors import CacheError, LoadError, ModelError, ProfileError
from ..models.architecture import Architecture, Dit, with_features
from ..models.dit.files import transformer_in
from ..models.features import Features, purpose
from ..models.table import FAMILIES, TRANSFORMERS
from ..models.unet.checkpoint import open_checkpoint
from ..models.unet.export import export_onnx
from ..models.unet.recognise import family
from ..runtime.gpu import gpu
from ..swap import verdicts
from ..swap.fp8 import refusal
from ..swap.outcome import Need
from ..swap.reasons import Reason
from . import settings, units
from .builds import Build, Urgency
from .catalogue import Listed
from .controller import Controller
from .host import Host
from .refusals import Refusal, Refused
from .schemas import BuildInfo, Builds, CheckpointInfo, EngineInfo, Engines, Speed, UnreadableEngine

_MOST_QUEUED = 100
_AMPERE = (8, 0)


@dataclass(frozen=True)
class Known:
    """What a checkpoint's file holds. It does not keep the file open, which would lock it on Windows."""

    architecture: Architecture | Dit
    parameters: int = 0  # those that a baked engine would hold
    fingerprints: dict[str, str] = field(default_factory=dict)  # by dtype; each costs a reading of all weights

    def is_served_by(self, entry: Entry) -> bool:
        """Answers from the fingerprints that are known, without reading weights."""
        baked = self.fingerprints.get(entry.toolchain.dtype, "")
        return entry.plain == self.architecture.id and entry.fits(baked)


class Library:
    def __init__(self, host: Host, controller: Controller) -> None:
        self.controller, self.queue = controller, controller.preparer.queue
        self._host, self._cache = host, controller.cache
        self._known: dict[Path, tuple[object, Known | str]] = {}
        self._entries: tuple[str, list[Entry]] = ("", [])
        self._opened: set[tuple[Entry, int]] = set()  # These engines' files have opened, at these sizes.
        self._promised: dict[Build, int] = {}  # the bytes that bakes will take
        self._reading, self._adding = threading.Lock(), threading.Lock()

    def toolchain(self) -> Toolchain:
        return Toolchain.current(device=self._host.device_index())

    def fp8_refusal(self) -> Reason | None:
        return refusal(self.controller.runner, self._host.device_index())

    def require_fp8(self) -> None:
        if reason := self.fp8_refusal():
            raise Refused(Refusal.NO_FP8, reason.detail)

    def revision(self) -> str:
        """Changes when an engine is added, used, checked, found damaged or removed, by whomever."""
        try:
            stamps: object = [(file.name, _stamp(file)) for file in self._cache.files() if file.name[0] != "."]
        except CacheError as error:
            stamps = error
        damaged = sorted(entry.id for entry in list(self._cache.damaged))
        return hashlib.sha256(repr((stamps, damaged, self._budget())).encode()).hexdigest()[:12]

    def entries(self) -> list[Entry]:
        """Reads the folder only after a change, or each poll would repeat the warning about a damaged one."""
        if self._entries[0] != (revision := self.revision()):
            self._entries = revision, self._cache.entries()
        return self._entries[1]

    def is_damaged(self, entry: Entry) -> bool:
        """Reads only the file's index, which tells one that was cut short. Other damage shows when a job loads it."""
        if (version := (entry, entry.bytes)) not in self._opened:
            try:
                EngineFile(entry.path)
            except LoadError:
                return True
            self._opened.add(version)
        return entry in self._cache.damaged

    def known(self, checkpoint: Listed) -> Known:
        """Reads only the header, once for each version of the file. Raises `ModelError`."""
        path, stamp = checkpoint.path, _stamp(checkpoint.path)
        if path not in self._known or self._known[path][0] != stamp:
            try:
                self._known[path] = stamp, self._read(path)
            except ModelError as error:
                self._known[path] = stamp, str(error).removeprefix(f"{path}: ")
        if isinstance(known := self._known[path][1], str):
            raise ModelError(known)
        return known

    def serving(self, checkpoint: Listed) -> list[Entry]:
        """Lists a checkpoint's engines, stale ones too. It reads all weights once if a baked engine might fit."""
        known, entries = self.known(checkpoint), self.entries()
        baked = [entry for entry in entries if entry.fingerprint and entry.plain == known.architecture.id]
        with self._reading:
            for dtype in {entry.toolchain.dtype for entry in baked} - known.fingerprints.keys():
                known.fingerprints[dtype] = Weights.of(open_checkpoint(checkpoint.path)).fingerprint(dtype)
        return list(filter(known.is_served_by, entries))

    def serves(self, entry: Entry, checkpoint: Listed) -> bool:
        """Reads no weights for a shared engine. Raises `ModelError`."""
        known = self.known(checkpoint)
        return entry.plain == known.architecture.id and (entry.kind == "shared" or entry in self.serving(checkpoint))

    def describe(self, checkpoint: Listed) -> CheckpointInfo:
        try:
            known, entries = self.known(checkpoint), self.serving(checkpoint)
        except ModelError as error:
            return CheckpointInfo(id=checkpoint.id, name=checkpoint.name, unsupported=str(error))
        presets = [] if isinstance(known.architecture, Dit) else units.presets(family(known.architecture))
        return CheckpointInfo(
            id=checkpoint.id,
            name=checkpoint.name,
            family=family(known.architecture),
            engines=[entry.id for entry in entries],
            presets=[units.to_ranges(profile) for profile in presets],
            baked_bytes=self._baked_bytes(known),
        )

    def engines(self) -> Engines:
        engines, budget = [_engine_info(entry, self.is_damaged(entry)) for entry in self.entries()], self._budget()
        unreadable = [
            UnreadableEngine(id=each.id, bytes=each.bytes, reason=each.lack.value) for each in self._unlisted()
        ]
        return Engines(
            folder=str(self._cache.folder),
            bytes=sum(engine.bytes for engine in engines) + sum(engine.bytes for engine in unreadable),
            budget_bytes=None if budget == float("inf") else int(budget),
            engines=engines,
            unreadable=unreadable,
        )

    def builds(self) -> Builds:
        builds = [_build_info(build) for build in self.queue.builds()]
        return Builds(paused=self.queue.paused, waiting_for_memory=self.queue.waiting_for_memory, builds=builds)

    def build(
        self, checkpoint: Listed, profile: Profile | None, baked: bool, old: Entry | None = None, fp8: bool = False
    ) -> BuildInfo:
        """Queues a build. The engine `old` gives its features, and stays until the new one is there."""
        features = old.features if old else Features(fp8=fp8)
        if features.fp8:
            if baked:
                raise Refused(Refusal.BAKED_FP8)
            self.require_fp8()
        known, toolchain, device = self.known(checkpoint), self.toolchain(), self._host.device_index()
        if isinstance(known.architecture, Dit) and not old:
            if baked or profile:
                raise Refused(Refusal.ONE_ENGINE)
            features = replace(features, bf16=self._prefers_bf16())
        profile = profile or Profile.default(family(known.architecture))
        # Under the host's name for it: the queue tells bakes apart by name, and two folders may hold one file name.
        bake = replace(Weights.of(open_checkpoint(checkpoint.path)), name=checkpoint.name) if baked else None
        architecture = with_features(known.architecture, features)
        build = Build(architecture, profile, toolchain, Urgency.ASKED, bake, device, replaces=old)
        with self._adding:
            if sum(queued.open for queued in self.queue.builds()) >= _MOST_QUEUED:
                raise Refused(Refusal.QUEUE_FULL)
            if baked:
                self._check_budget(build, self._baked_bytes(known), old)
            build = self.queue.add(build)
            if baked:
                self._promised[build] = self._baked_bytes(known)
        return _build_info(build)

    def cover(self, need: Need) -> BuildInfo:
        if need.profile is None:
            raise ProfileError(f"{need.too_large.detail} Choose a smaller size.")
        build = Build(need.architecture, need.profile, need.toolchain, Urgency.ASKED, None, self._host.device_index())
        return _build_info(self.queue.add(build))

    def rebuild(self, engine_id: str, checkpoint: Listed) -> BuildInfo:
        entry = self._entry(engine_id)
        if not self.serves(entry, checkpoint):
            raise Refused(Refusal.OTHER_CHECKPOINT)
        return self.build(checkpoint, _renewed_profile(entry), entry.kind == "baked", old=entry)

    def is_intact(self, entry: Entry) -> bool:
        return self._cache.is_intact(entry)

    def remove(self, engine_id: str) -> None:
        if engine_id not in [entry.id for entry in self.entries()] + [each.id for each in self._unlisted()]:
            raise Refused(Refusal.NO_ENGINE)
        self._cache.remove(engine_id)

    def remove_all(self, is_chosen: Callable[[Entry], object]) -> list[str]:
        chosen = [entry.id for entry in self.entries() if is_chosen(entry)]
        for engine_id in chosen:
            self._cache.remove(engine_id)
        return chosen

    def exportable(self, checkpoint: Listed) -> Architecture:
        if isinstance(architecture := self.known(checkpoint).architecture, Dit):
            raise Refused(Refusal.ONE_ENGINE)
        return architecture

    def export(self, checkpoint: Listed, progress: Callable[[float], None]) -> list[Path]:
        opened = replace(open_checkpoint(checkpoint.path), architecture=self.exportable(checkpoint))
        folder = self._cache.export_folder(checkpoint.path.stem, checkpoint.id)
        return export_onnx(opened, folder / "unet.onnx", "float16", progress)

    def _read(self, path: Path) -> Known:
        """A WebUI gives a transformer its own layout, whatever that of the file."""
        adapter = self.controller.adapter
        try:
            opened = open_checkpoint(path)
        except ModelError:
            if not (adapter.runs_transformers and (found := transformer_in(path, FAMILIES))):
                raise
            return Known(replace(found.design, is_diffusers=False))
        return Known(replace(opened.architecture, trims_after_conv=adapter.rules.trims_after_conv), opened.parameters)

    def _prefers_bf16(self) -> bool:
        """The Forges run a transformer in it on the cards that have it. Where one does not, a job brings its engine."""
        card = gpu(self._host.device_index())
        return self.controller.runner != REFERENCE and (card is None or card.capability >= _AMPERE)

    def _budget(self) -> float:
        """Returns the disk budget in bytes."""
        gigabytes = self._host.option(settings.BUDGET)
        return gigabytes * 1e9 if isinstance(gigabytes, int | float) and gigabytes > 0 else float("inf")

    def _unlisted(self) -> list[Unlisted]:
        return unlisted(self._cache, (entry.id for entry in self.entries()))

    def _entry(self, engine_id: str) -> Entry:
        if entry := next((entry for entry in self.entries() if entry.id == engine_id), None):
            return entry
        raise Refused(Refusal.NO_ENGINE)

    def _baked_bytes(self, known: Known) -> int:
        return known.parameters * np.dtype(self.toolchain().dtype).itemsize

    def _check_budget(self, build: Build, cost: int, old: Entry | None) -> None:
        self._promised = {other: size for other, size in self._promised.items() if other.open}
        this = build.checkpoint, build.profile
        promised = sum(size for other, size in self._promised.items() if (other.checkpoint, other.profile) != this)
        used, budget = promised + self.engines().bytes - (old.bytes if old else 0), self._budget()
        if used + cost > budget:
            raise Refused(Refusal.OVER_BUDGET, f"{used / 1e9:.2f} GB + {cost / 1e9:.2f} GB > {budget / 1e9:.2f} GB")


def _stamp(path: Path) -> object:
    with suppress(OSError):
        stat = path.stat()
        return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns  # a copy may bring its own mtime
    return None


def _renewed_profile(entry: Entry) -> Profile | None:
    """Release 0.1.0 gave each size an engine that takes any prompt. The engine for every size replaces them all."""
    usual = entry.profile.corners[1]
    was_for_a_size = not entry.is_current and entry.kind == "shared" and entry.profile == Profile.any_prompt(usual)
    return Profile.for_call(entry.family, usual) if was_for_a_size else entry.profile


def _engine_info(entry: Entry, is_damaged: bool) -> EngineInfo:
    speeds = [
        Speed(
            ranges=units.to_ranges(Profile.fixed(shape)),
            conditions=conditions,
            passed=verdict.passed,
            engine_ms=verdict.engine_ms,
            pytorch_ms=verdict.pytorch_ms,
        )
        for conditions, by_shape in verdicts.load(entry).items()
        for shape, verdict in by_shape.items()
        if all(1 <= size <= limit for size, limit in zip(shape, LIMITS, strict=True))
    ]
    return EngineInfo(
        id=entry.id,
        runner=entry.toolchain.label,
        kind=entry.kind,
        family=entry.family,
        any_size=entry.family in TRANSFORMERS,
        network=entry.network,
        purpose=entry.purpose,
        baked_from=entry.checkpoint,
        ranges=units.to_ranges(entry.profile),
        profile=str(entry.profile),
        bytes=entry.bytes,
        last_used=entry.last_used,
        stale=entry.toolchain.staleness(),
        outdated=not entry.is_current,
        damaged=is_damaged,
        speeds=speeds,
    )


def _build_info(build: Build) -> BuildInfo:
    return BuildInfo(
        id=build.id,
        state=build.state,
        family=family(build.architecture),
        any_size=isinstance(build.architecture, Dit),
        purpose=purpose(build.architecture.network, build.architecture.features),
        baked_from=build.checkpoint,
        ranges=units.to_ranges(build.profile),
        phase=build.phase,
        done=build.done,
        seconds=(build.ended or time.time()) - build.started if build.started else 0,
        engine=build.entry.id if build.entry else None,
        replaces=build.replaces.id if build.replaces else None,
        error=build.error,
    )
