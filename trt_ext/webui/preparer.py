"""Orders the engines that jobs lack."""

from __future__ import annotations

import psutil
import torch

from ..engines import memory
from ..engines.cache import EngineCache
from ..engines.profile import Profile
from ..engines.toolchain import REFERENCE, chosen_runner
from ..swap.outcome import Need, Record
from ..swap.reasons import Reason, Why
from .builds import Build, BuildQueue, Urgency
from .host import Host

_GIB = 2**30
_RAM_NEEDED = 2 * _GIB
_VRAM_NEEDED = 1 * _GIB  # the child's CUDA context, while it compiles kernels
_VRAM_NEEDED_BESIDE_A_JOB = 4 * _GIB  # the job has yet to decode its picture


class Preparer:
    def __init__(self, host: Host, cache: EngineCache) -> None:
        self._host, self._cache = host, cache
        self.queue = BuildQueue(cache, self._short_of_memory)

    def cover(self, need: Need) -> None:
        """Sees to it that the network gets an engine for every size, in the background."""
        if need.profile:
            self._add(need, need.profile, Urgency.COVERAGE)

    def wait_for(self, need: Need) -> Reason | None:
        """Returns once the network has an engine for every size, or with the reason why it has none."""
        if need.profile is None:
            return need.too_large
        if build := self._add(need, need.profile, Urgency.AWAITED):
            self.queue.wait(build, self._host.interrupted)
        if self._exists(need, need.profile):
            return None
        return Reason(Why.FAILED, build.error) if build and build.error else Reason(Why.NO_ENGINE)

    def mend(self, ran: Record) -> None:
        """Builds a pass's damaged engines again. A baked one is left to the user, who knows its checkpoint."""
        for need in ran.needs:
            for entry in list(self._cache.damaged):
                is_meant = (entry.architecture, entry.toolchain) == (need.architecture.id, need.toolchain)
                if is_meant and entry.kind == "shared" and entry.is_current:
                    self._add(need, entry.profile, Urgency.COVERAGE)

    def _add(self, need: Need, profile: Profile, urgency: Urgency) -> Build | None:
        if self._exists(need, profile):
            return None
        device = self._host.device_index()
        return self.queue.add(Build(need.architecture, profile, need.toolchain, urgency, None, device))

    def _exists(self, need: Need, profile: Profile) -> bool:
        return self._cache.find(need.architecture, profile, need.toolchain) is not None

    def _short_of_memory(self) -> bool:
        if psutil.virtual_memory().available < _RAM_NEEDED:
            return True
        if chosen_runner() == REFERENCE or not torch.cuda.is_available():
            return False
        try:
            free = memory.unclaimed_bytes(torch.device("cuda", self._host.device_index()))
        except RuntimeError:  # too full even to ask
            return True
        return free < (_VRAM_NEEDED_BESIDE_A_JOB if self._host.busy() else _VRAM_NEEDED)
