"""The engines that one swap has loaded."""

from __future__ import annotations

from collections.abc import Callable

import torch

from ..engines.archive import EngineFile
from ..engines.cache import EngineCache, Entry
from ..engines.loaded import open_runner
from ..errors import DamagedError
from .engine import SwapEngine
from .reasons import Reason, Refused, Why
from .weights import room_for

_KEPT = 16  # a Forge's tiled VAE goes through a dozen shapes


class LoadedEngines(dict[Entry, SwapEngine]):
    """The longest unused comes first."""

    def __init__(self, cache: EngineCache) -> None:
        self._cache = cache

    def use(self, entry: Entry, device: torch.device) -> SwapEngine:
        engine = self.pop(entry, None)
        if engine is None:
            if entry.fingerprint and not room_for(entry.bytes, device):
                raise Refused(Reason(Why.NO_MEMORY, f"Engine {entry.id} takes {entry.bytes / 2**30:.1f} GiB."))
            if len(self) >= _KEPT:
                self.pop(next(iter(self))).close()
            try:
                engine = SwapEngine(lambda: open_runner(EngineFile(entry.path), device), reloads=True)
            except DamagedError:
                self._cache.damaged.add(entry)
                raise
        self[entry] = engine
        return engine

    def unload(self, unwanted: Callable[[Entry], bool]) -> None:
        for entry in list(filter(unwanted, self)):
            self.pop(entry).close()
