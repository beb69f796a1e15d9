"""Puts the swap on the host's networks for the length of each sampling pass, and takes it off again."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Collection, Iterator
from contextlib import contextmanager

from torch.nn import Module

from ..engines.cache import EngineCache
from ..engines.toolchain import chosen_runner
from ..swap.reasons import Reason, Why
from ..swap.step_caching import StepCaching
from ..swap.swap import Swap
from ..swap.watch import is_original
from . import settings
from .attachment import Attachment, unwatch
from .host import Host
from .janitor import Janitor
from .passes import Pass
from .picture_passes import PicturePasses
from .preparer import Need, Preparer


class Controller:
    """Between passes no network has a hook of ours, and we hold neither its weights nor the engines' workspace."""

    def __init__(self, host: Host) -> None:
        self.adapter, self.cache = host.adapter(), EngineCache(host.cache_folder())
        self.preparer = Preparer(host, self.cache)
        self.swap = Swap(self.cache, chosen_runner(), self.adapter.attention, guess_passes=False)
        self._pictures = {
            network: PicturePasses(network, host, self.adapter, self.cache, self.preparer, self.swap.runner)
            for network in ("vae-decoder", "vae-encoder", "upscaler")
        }
        self.passes: list[Pass] = []  # of the latest job, the running one included
        self._host = host
        self._lock = threading.RLock()  # held throughout a pass
        self.janitor = Janitor(self.swap, self.adapter.unet, self._lock)
        # The UNet's, then one for each ControlNet: two on one engine would capture its CUDA graph at every call.
        self._swaps = [self.swap]
        self._job: object = None
        self._pass: Pass | None = None
        self._unet: Module | None = None
        self._attachment: Attachment | None = None
        self._was_due = False
        self._watched: weakref.WeakSet[Module] = weakref.WeakSet()
        self._obstacles: dict[Need, Reason | None] = {}

    @contextmanager
    def sampling(self, preparation: str, caching: StepCaching, fp8: bool) -> Iterator[Pass]:
        with self._lock:
            if self._pass is not None:  # a sampler within a sampler
                yield self._pass
                return
            if self._job != (job := self._host.job()):
                self._job, self.passes, self._obstacles = job, [], {}
                self._refresh()
            self._pass = current = Pass(preparation)
            self.passes = [*self.passes[-15:], current]
            self.swap.deep.setting, reused, started = caching, self.swap.deep.reused, time.perf_counter()
            self.swap.wants_fp8 = fp8
            self.swap.deep.start_pass()
            try:
                self._attach()
                yield current
            finally:
                self._detach()
                self._pass = self._unet = None
                current.cached_calls = self.swap.deep.reused - reused
                for swap in self._swaps:
                    swap.release_memory()
                self.janitor.start()
            self.preparer.record_pass(current, time.perf_counter() - started)

    @contextmanager
    def picturing(self, network: str, module: Module, ran: Pass) -> Iterator[None]:
        """The lock keeps other threads from the engines' stream, on which a CUDA graph may be being captured."""
        with self._lock, self._pictures[network].running(module, ran):
            yield

    def step(self) -> None:
        """Before each sampler step: a refiner may have brought another UNet."""
        self._attach()
        self._was_due = True

    def switch_off(self) -> None:
        """Leaves nothing of ours on the model or the GPU. During a pass it does nothing; call it again after."""
        if self._pass is None and self._lock.acquire(blocking=False):
            try:
                for swap in self._swaps:
                    swap.close()
                for passes in self._pictures.values():
                    passes.switch_off()
                self.passes = []
                self._watch_only(())
            finally:
                self._lock.release()

    def _attach(self) -> None:
        if self._pass is None or (unet := self.adapter.unet()) is self._unet:
            return
        self._detach()
        self._unet = unet
        if unet not in self._watched:
            self.swap.unload_baked()
            self._watch_only(())
        if unet is None or not hasattr(unet, "input_blocks"):
            self._pass.outcomes[Reason(Why.UNSUPPORTED)] += 1
            return
        own = vars(unet).get("forward")
        if own is not None and not (is_original(unet, "forward", own) or self.adapter.knows_forward(own)):
            origin = getattr(own, "__module__", None) or type(own).__name__
            self._record(Reason(Why.MODIFIED, f"Its forward is replaced by {origin}."))
            return
        networks = dict.fromkeys([unet, *self.adapter.controlnets(unet.forward)])
        self._watch_only(networks)
        while len(self._swaps) < len(networks):
            self._swaps.append(Swap(self.cache, self.swap.runner, self.adapter.attention, False, "controlnet"))
        for swap in self._swaps:
            swap.insist(self._pass.preparation == settings.WAIT)
        swaps = dict(zip(networks, self._swaps, strict=False))
        self._attachment, self._was_due = Attachment(self.adapter, self._pass, self._prepare, unet, swaps), False

    def _detach(self) -> None:
        attachment, self._attachment = self._attachment, None
        if attachment is not None:
            attachment.remove()
            if self._was_due and not attachment.was_called and not self._host.interrupted():
                self._record(Reason(Why.MODIFIED, "Another extension ran the UNet's blocks itself."))

    def _watch_only(self, networks: Collection[Module]) -> None:
        for network in set(self._watched) - set(networks):
            unwatch(network)
        self._watched = weakref.WeakSet(networks)

    def _prepare(self, need: Need) -> Reason | None:
        assert self._pass is not None
        self._pass.needs[need] += 1
        if self._pass.needs[need] == 1:
            if self._pass.preparation == settings.BACKGROUND:
                self.preparer.cover(need)
            elif self._pass.preparation == settings.WAIT and need not in self._obstacles:
                self._obstacles[need] = self.preparer.wait_for(need)
                self._refresh()
        return self._obstacles.get(need)

    def _refresh(self) -> None:
        for swap in self._swaps:
            swap.refresh()

    def _record(self, reason: Reason) -> None:
        assert self._pass is not None
        self.swap.ledger.note(reason)
        self._pass.outcomes[reason] += 1
