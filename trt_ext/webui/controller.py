"""Puts the swap on the host's UNet and ControlNets for the length of each sampling pass, and takes it off again."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from ..engines.cache import EngineCache
from ..engines.toolchain import REFERENCE, chosen_runner
from ..hosts.ldm import Run, controlnet_arguments, extras_of, unet_arguments
from ..networks.architecture import Architecture
from ..swap.call import Call, Result
from ..swap.hook import Hook
from ..swap.reasons import Reason, Refused, Why
from ..swap.swap import Swap
from ..swap.watch import Rules, Watch, is_original
from ..swap.weights import Network
from . import settings
from .host import Host
from .passes import Pass
from .preparer import Need, Preparer

_WATCH = "_trt_ext_watch"  # kept on the network, so that it goes when the host drops its model
_IDLE_POLL_SECONDS = 1.0


class Controller:
    """Between passes the UNet has no hook of ours, and we hold neither its weights nor temporary VRAM."""

    def __init__(self, host: Host) -> None:
        self.adapter, self.cache = host.adapter(), EngineCache(host.cache_folder())
        self.preparer = Preparer(host, self.cache)
        self.swap = Swap(self.cache, chosen_runner(), self.adapter.attention, guess_passes=False)
        self.passes: list[Pass] = []  # of the latest job, the running one included
        self._host = host
        self._lock = threading.RLock()  # held throughout a pass
        self._job: object = None
        self._pass: Pass | None = None
        self._unet: Module | None = None
        self._hooks: list[Hook] = []  # the UNet's, then the ControlNets'
        # One for each ControlNet of a pass: two on one engine would capture its CUDA graph again at every call.
        self._control_swaps: list[Swap] = []
        self._watched_controlnets: weakref.WeakSet[Module] = weakref.WeakSet()
        self._was_due = self._was_called = False
        self._last_unet: Callable[[], Module | None] = lambda: None
        self._pass_obstacle: Reason | None = None
        self._weights_mark: object = None
        self._obstacles: dict[Need, Reason | None] = {}
        self._janitor: threading.Thread | None = None

    @contextmanager
    def sampling(self, preparation: str) -> Iterator[Pass]:
        with self._lock:
            if self._pass is not None:  # a sampler within a sampler
                yield self._pass
                return
            if self._job != (job := self._host.job()):
                self._job, self.passes, self._obstacles = job, [], {}
                for swap in self._swaps():
                    swap.refresh()
            self.swap.insist(preparation == settings.WAIT)
            self._pass = current = Pass(preparation)
            self.passes = [*self.passes[-15:], current]
            started = time.perf_counter()
            try:
                self._attach()
                yield current
            finally:
                self._detach()
                self._pass = self._unet = None
                for swap in self._swaps():
                    swap.release_memory()
                self._start_janitor()
            if preparation == settings.BACKGROUND:
                share = (time.perf_counter() - started) / max(current.needs.total(), 1)
                self.preparer.record({need: calls * share for need, calls in current.needs.items()})

    def step(self) -> None:
        """Before each sampler step: a refiner may have brought another UNet."""
        self._attach()
        self._was_due = True

    def _attach(self) -> None:
        if self._pass is None or (unet := self.adapter.unet()) is self._unet:
            return
        self._detach()
        if unet is not (last := self._last_unet()):
            self.swap.unload_baked()
            if last is not None:
                vars(last).pop(_WATCH, None)  # so that no cycle of ours delays its end
            self._last_unet = weakref.ref(unet) if unet is not None else lambda: None
        self._unet = unet
        if unet is None or not hasattr(unet, "input_blocks"):
            self._pass.outcomes[Reason(Why.UNSUPPORTED)] += 1
            return
        own = vars(unet).get("forward")
        if own is not None and not (is_original(unet, "forward", own) or self.adapter.knows_forward(own)):
            origin = getattr(own, "__module__", None) or type(own).__name__
            self._record(Reason(Why.MODIFIED, f"Its forward is replaced by {origin}."))
            return
        self._was_due = self._was_called = False
        self._pass_obstacle = self.adapter.begin_pass()
        forward = unet.forward
        self._hooks = [Hook(unet, partial(self._unet_forward, unet, forward))]
        _watch(unet, self.adapter.rules)
        controlnets = dict.fromkeys(self.adapter.controlnets(forward))
        self._unwatch(lambda controlnet: controlnet not in controlnets)
        for index, controlnet in enumerate(controlnets):
            self._attach_controlnet(index, controlnet)
        for swap in self._swaps():
            swap.doubt_weights()

    def _attach_controlnet(self, index: int, controlnet: Module) -> None:
        assert self._pass is not None
        if index == len(self._control_swaps):
            self._control_swaps.append(
                Swap(self.cache, self.swap.runner, self.adapter.attention, False, controlnet=True)
            )
        swap = self._control_swaps[index]
        swap.insist(self._pass.preparation == settings.WAIT)
        self._hooks.append(Hook(controlnet, partial(self._controlnet_forward, swap, controlnet, controlnet.forward)))
        _watch(controlnet, self.adapter.controlnet_rules(controlnet))
        self._watched_controlnets.add(controlnet)

    def switch_off(self) -> None:
        """Leaves nothing of ours on the model or the GPU. During a pass it does nothing; call it again after."""
        if self._pass is None and self._lock.acquire(blocking=False):
            try:
                for swap in self._swaps():
                    swap.close()
                self.passes = []
                self._unwatch(lambda controlnet: True)
                if (unet := self.adapter.unet()) is not None:
                    vars(unet).pop(_WATCH, None)
            finally:
                self._lock.release()

    def _unwatch(self, chosen: Callable[[Module], bool]) -> None:
        """A watch and its ControlNet refer to each other, which would delay the end of one that the host drops."""
        for controlnet in list(filter(chosen, self._watched_controlnets)):
            self._watched_controlnets.remove(controlnet)
            del vars(controlnet)[_WATCH]

    def _swaps(self) -> list[Swap]:
        return [self.swap, *self._control_swaps]

    def _unet_forward(self, unet: Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._was_called, given = True, unet_arguments(args, kwargs)
        try:
            if reason := self._pass_obstacle or self.adapter.obstacle(unet, extras_of(given)):
                raise Refused(reason)
            if self._weights_mark != (mark := self.adapter.weights_mark(unet, given["x"].device)):
                self._weights_mark = mark
                self.swap.doubt_weights()
            network = self.swap.look(vars(unet)[_WATCH])
            return self.adapter.call_unet(network, forward, given, self._runner(self.swap, network))
        except Refused as refusal:
            self._record(refusal.reason)
        return forward(*args, **kwargs)

    def _controlnet_forward(self, swap: Swap, controlnet: Module, forward: Any, args: Any, kwargs: Any) -> Any:
        try:
            if not is_original(controlnet, "forward", forward):
                raise Refused(Reason(Why.CONTROLNET, "Its forward is replaced."))
            network, given = swap.look(vars(controlnet)[_WATCH]), controlnet_arguments(args, kwargs)
            return self.adapter.call_controlnet(controlnet, network, forward, given, self._runner(swap, network))
        except Refused as refusal:
            self._record(refusal.reason, swap)
        return forward(*args, **kwargs)

    def _runner(self, swap: Swap, network: Network) -> Run:
        def run(call: Call, architecture: Architecture) -> Result:
            result = swap.run(call, network, architecture, partial(self._prepare, swap))
            self._count(swap)
            if isinstance(swap.last, Reason) and swap.last.why in (Why.NOT_COVERED, Why.NO_FEATURE_ENGINE):
                assert self._pass is not None
                self._pass.uncovered[Need(architecture, swap.toolchain, call.shape)] = swap.last
            return result

        return run

    def _prepare(self, swap: Swap, call: Call, network: Network) -> Reason | None:
        assert self._pass is not None
        need = Need(swap.architecture, swap.toolchain, call.shape)
        self._pass.needs[need] += 1
        if self._pass.needs[need] == 1:
            if self._pass.preparation == settings.BACKGROUND:
                self.preparer.cover(need)
            elif self._pass.preparation == settings.WAIT and need not in self._obstacles:
                self._obstacles[need] = self.preparer.wait_for(need)
                for each in self._swaps():
                    each.refresh()
        return self._obstacles.get(need)

    def _record(self, reason: Reason, swap: Swap | None = None) -> None:
        (swap or self.swap).note(reason)
        self._count(swap or self.swap)

    def _count(self, swap: Swap) -> None:
        assert self._pass is not None and swap.last is not None
        (self._pass.outcomes if swap is self.swap else self._pass.control_outcomes)[swap.last] += 1

    def _detach(self) -> None:
        hooks, self._hooks = self._hooks, []
        self._unwatch(lambda controlnet: isinstance(vars(controlnet)[_WATCH].look(), Reason))  # a Control-LoRA, say
        for hook in hooks:
            hook.remove()
        self.adapter.end_pass()
        if hooks and self._was_due and not self._was_called and not self._host.interrupted():
            self._record(Reason(Why.MODIFIED, "Another extension ran the UNet's blocks itself."))

    def _start_janitor(self) -> None:
        if self.swap.holds_weights and self.swap.runner != REFERENCE and self._janitor is None:
            self._janitor = threading.Thread(target=self._unload_with_the_host, name="trt-ext idle", daemon=True)
            self._janitor.start()

    def _unload_with_the_host(self) -> None:
        """No host tells when it offloads its model, and none can evict a baked engine."""
        while self._janitor is not None:
            time.sleep(_IDLE_POLL_SECONDS)
            with self._lock, suppress(RuntimeError):  # the host may be changing its model just now
                if not (self.swap.holds_weights and _is_on_gpu(self.adapter.unet())):
                    self.swap.unload_baked()
                    self._janitor = None
                    torch.cuda.empty_cache()
                    return


def _watch(network: Module, rules: Rules) -> None:
    if vars(network).setdefault(_WATCH, None) is None:  # set first, so that the watch sees no change in its arrival
        vars(network)[_WATCH] = Watch(network, rules)


def _is_on_gpu(unet: Module | None) -> bool:
    return hasattr(unet, "input_blocks") and unet is not None and all(weight.is_cuda for weight in unet.parameters())
