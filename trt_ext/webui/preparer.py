"""Decides which engines are worth building, from the calls that jobs really make."""

from __future__ import annotations

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping

import torch

from ..engines.cache import EngineCache, Entry
from ..engines.profile import LIMITS, Profile
from ..engines.toolchain import REFERENCE, chosen_runner
from ..errors import CacheError
from ..models.unet.recognise import family
from ..swap.outcome import Need, Record
from ..swap.reasons import Reason, Why
from . import settings
from .builds import Build, BuildQueue, Urgency
from .host import Host

_GIB = 2**30
_RAM_NEEDED = 2 * _GIB
_VRAM_NEEDED = 1 * _GIB  # the child's CUDA context, while it compiles kernels
_VRAM_NEEDED_BESIDE_A_JOB = 4 * _GIB  # the job has yet to decode its picture
_log = logging.getLogger("trt_ext")


class Preparer:
    def __init__(self, host: Host, cache: EngineCache) -> None:
        self._host, self._cache = host, cache
        self.queue = BuildQueue(cache, self._short_of_memory, self._keep_to_budget)
        self._passes: Counter[Need] = Counter()  # this and the next by size
        self._seconds: defaultdict[Need, float] = defaultdict(float)
        self._had_room = True

    def cover(self, need: Need) -> None:
        """Sees to it that the model gets an engine with the default ranges."""
        self._add(need, Profile.default(family(need.architecture)), Urgency.COVERAGE)

    def record_pass(self, ran: Record, preparation: str, seconds: float) -> None:
        if preparation != settings.MANUAL:
            for need in ran.needs:
                self._mend(need)
        if preparation == settings.BACKGROUND:
            self.record({need: calls * seconds / ran.needs.total() for need, calls in ran.needs.items()})

    def record(self, seconds: Mapping[Need, float]) -> None:
        """Takes one pass's time by shape. A size seen in a second pass gets an engine of its own."""
        self._passes.update({need.size for need in seconds})
        for need, spent in seconds.items():
            self._seconds[need.size] += spent
        for need in seconds:
            if self._passes[need.size] > 1 and need.shape.is_within_limits:
                self._add(need, Profile.for_size(need.shape), Urgency.SHAPE)

    def wait_for(self, need: Need) -> Reason | None:
        """Returns once the shape has its own engine, or with the reason why it has none."""
        if not need.shape.is_within_limits:
            return Reason(Why.NOT_COVERED, f"{need.shape} is past the limit of {LIMITS}.")
        profile = Profile.for_size(need.shape)
        if build := self._add(need, profile, Urgency.AWAITED):
            self.queue.wait(build, self._host.interrupted)
        if self._exists(need, profile):
            return None
        return Reason(Why.FAILED, build.error) if build and build.error else Reason(Why.NO_ENGINE)

    def budget(self) -> float:
        """Returns the disk budget in bytes."""
        gigabytes = self._host.option(settings.BUDGET)
        return gigabytes * 1e9 if isinstance(gigabytes, int | float) and gigabytes > 0 else float("inf")

    def _mend(self, need: Need) -> None:
        """A baked engine is left to the user: the host's weights may no longer be its checkpoint's."""
        for entry in list(self._cache.damaged):
            if (entry.architecture, entry.toolchain, entry.kind) == (need.architecture.id, need.toolchain, "shared"):
                self._add(need, entry.profile, Urgency.COVERAGE)

    def _add(self, need: Need, profile: Profile, urgency: Urgency) -> Build | None:
        if self._exists(need, profile) or (urgency == Urgency.SHAPE and not self._has_room()):
            return None
        spent, device = self._seconds.get(need.size, 0), self._host.device_index()
        return self.queue.add(Build(need.architecture, profile, need.toolchain, urgency, None, device, spent))

    def _exists(self, need: Need, profile: Profile) -> bool:
        return self._cache.find(need.architecture, profile, need.toolchain) is not None

    def _keep_to_budget(self, newest: Entry) -> None:
        """Evicts the longest unused engines first, and none if that cannot meet the budget."""
        entries = self._cache.entries()
        excess = sum(entry.bytes for entry in entries) - self.budget()
        evictable = [entry for entry in entries if entry != newest and is_evictable(entry)]
        if excess > sum(entry.bytes for entry in evictable):
            return
        for entry in sorted(evictable, key=lambda entry: entry.last_used):
            if excess > 0:
                excess -= entry.bytes
                self._cache.evict(entry)

    def _has_room(self) -> bool:
        """Whether evicting can make room for an engine of one size. If not, each would take the folder further over."""
        try:
            entries = self._cache.entries()
        except CacheError:
            return True  # The build says what is wrong with the folder.
        kept = sum(entry.bytes for entry in entries if not is_evictable(entry))
        had_room, like_it = self._had_room, max((entry.bytes for entry in entries if is_evictable(entry)), default=0)
        self._had_room = kept + like_it <= self.budget()
        if had_room and not self._had_room:
            _log.warning(
                "The disk budget is full, so no further size gets an engine of its own in the background. "
                "Delete engines, or raise the budget in Settings."
            )
        return self._had_room

    def _short_of_memory(self) -> bool:
        import psutil  # every WebUI has it

        if psutil.virtual_memory().available < _RAM_NEEDED:
            return True
        if chosen_runner() == REFERENCE or not torch.cuda.is_available():
            return False
        try:
            free = torch.cuda.mem_get_info(self._host.device_index())[0]
        except RuntimeError:  # too full even to ask
            return True
        return free < (_VRAM_NEEDED_BESIDE_A_JOB if self._host.busy() else _VRAM_NEEDED)


def is_evictable(entry: Entry) -> bool:
    """Whether the budget may delete an engine: one for a single size that came by itself, and will come again."""
    return entry.profile.has_one_size and entry.is_automatic
