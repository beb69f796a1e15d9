"""The engines of ours that take the place of NVIDIA's."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

from ..engines.cache import Entry
from ..engines.profile import Profile
from ..engines.toolchain import Toolchain
from ..errors import ModelError
from ..models.architecture import Architecture
from .leftovers import OldEngine
from .stock import stock_architecture


@dataclass(frozen=True)
class Offer:
    """One shared engine, for all the checkpoints of its architecture."""

    architecture: Architecture
    profile: Profile
    replaces: list[OldEngine]

    @property
    def checkpoints(self) -> list[str]:
        return list(dict.fromkeys(engine.checkpoint for engine in self.replaces))

    def met_by(
        self, entries: Iterable[Entry], toolchain: Toolchain | None, is_intact: Callable[[Entry], bool]
    ) -> Entry | None:
        """Returns an intact engine in the cache that makes this one needless."""
        shared = (entry for entry in entries if entry.toolchain == toolchain and not entry.fingerprint)
        fitting = (entry for entry in shared if entry.architecture == self.architecture.id)
        return next((entry for entry in fitting if _stands_for(entry.profile, self.profile) and is_intact(entry)), None)


def make_offers(
    engines: Sequence[OldEngine],
    checkpoints: Mapping[str, Path],
    recognise: Callable[[Path], Architecture],
    trims_after_conv: bool,
) -> tuple[list[Offer], list[OldEngine]]:
    """Returns the offers, and the engines that have none. `checkpoints` go by the names that the WebUI shows."""
    files = {PurePosixPath(re.sub(r"[\\/]", "_", name)).stem: path for name, path in checkpoints.items()}
    own: dict[str, Architecture] = {}  # a pruned SDXL has the same inputs as a whole one
    for name in files.keys() & {engine.checkpoint for engine in engines}:
        with suppress(ModelError):
            own[name] = recognise(files[name])
    offers: list[Offer] = []
    unmatched = []
    for engine in sorted(engines, key=_extent, reverse=True):  # so that a range is met after those that hold it
        widths, architecture = (engine.in_channels, engine.context_channels), own.get(engine.checkpoint)
        if architecture is None or (architecture.in_channels, architecture.context_channels) != widths:
            architecture = stock_architecture(*widths)
        if architecture is None:
            unmatched.append(engine)
            continue
        architecture = replace(architecture, trims_after_conv=trims_after_conv)
        alike = (offer for offer in offers if offer.architecture == architecture)
        if offer := next((offer for offer in alike if _stands_for(offer.profile, engine.profile)), None):
            offer.replaces.append(engine)
        else:
            offers.append(Offer(architecture, engine.profile, [engine]))
    return offers, unmatched


def _stands_for(ours: Profile, theirs: Profile) -> bool:
    """A static engine was built for speed, which a dynamic one does not match."""
    return ours == theirs if theirs.is_fixed else not any(map(ours.misses, theirs.corners))


def _extent(engine: OldEngine) -> int:
    low, _, high = engine.profile.corners
    return sum(high) - sum(low)
