"""Puts the swap on the host's UNet for the length of each sampling pass, and takes it off again."""

from __future__ import annotations

import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.nn import Module

from ..engines.binding import Binding
from ..engines.cache import EngineCache, Entry
from ..engines.toolchain import REFERENCE, chosen_runner
from ..swap.call import Call
from ..swap.hook import Hook
from ..swap.reasons import Reason, Why
from ..swap.swap import Swap
from ..swap.watch import Watch, is_original
from . import settings
from .host import Host
from .preparer import Need, Preparer

_WATCH = "_trt_ext_watch"  # kept on the UNet, so that it goes when the host drops its model
_IDLE_POLL_SECONDS = 1.0


@dataclass
class Pass:
    """What ran in one sampling pass."""

    preparation: str
    outcomes: Counter[Entry | Reason] = field(default_factory=Counter)
    needs: Counter[Need] = field(default_factory=Counter)  # calls that an engine could take, by shape
    uncovered: Need | None = None

    def summary(self) -> str:
        """For the infotext."""
        calls: Counter[str] = Counter()
        for outcome, count in self.outcomes.items():
            if isinstance(outcome, Entry):
                calls[f"{outcome.toolchain.label} {outcome.id}"] += count
            else:
                calls[f"PyTorch ({outcome.why.name.lower().replace('_', ' ')})"] += count
        return " + ".join(name if len(calls) == 1 else f"{name} x{count}" for name, count in calls.items())


class Controller:
    """Between passes the UNet has no hook of ours, and we hold neither its weights nor temporary VRAM."""

    def __init__(self, host: Host) -> None:
        self.adapter, self.cache = host.adapter(), EngineCache(host.cache_folder())
        self.preparer = Preparer(host, self.cache)
        self.swap = Swap(self.cache, chosen_runner(), self.adapter.attention)
        self.passes: list[Pass] = []  # of the latest job, the running one included
        self._host = host
        self._lock = threading.RLock()  # held throughout a pass
        self._job: object = None
        self._pass: Pass | None = None
        self._unet: Module | None = None
        self._hook: Hook | None = None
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
                self.swap.refresh()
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
                self.swap.release_memory()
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
        if own is not None and not is_original(unet, "forward", own):
            origin = getattr(own, "__module__", None) or type(own).__name__
            self._record(Reason(Why.MODIFIED, f"Its forward is replaced by {origin}."))
            return
        self._hook, self._was_due, self._was_called = Hook(unet, self._forward), False, False
        if vars(unet).setdefault(_WATCH, None) is None:  # set first, so that the watch sees no change in its arrival
            vars(unet)[_WATCH] = Watch(unet, self.adapter.rules)
        self.swap.watch = vars(unet)[_WATCH]
        self.swap.doubt_weights()
        self._pass_obstacle = self.adapter.begin_pass()

    def switch_off(self) -> None:
        """Leaves nothing of ours on the model or the GPU. During a pass it does nothing; call it again after."""
        if self._pass is None and self._lock.acquire(blocking=False):
            try:
                self.swap.close()
                self.passes = []
                if (unet := self.adapter.unet()) is not None:
                    vars(unet).pop(_WATCH, None)
            finally:
                self._lock.release()

    def _forward(self, args: Any, kwargs: Any) -> Any:
        assert self._hook is not None and self._unet is not None
        self._was_called = True
        call = self._pass_obstacle or self.adapter.call(self._unet, self._hook.original, args, kwargs)
        if isinstance(call, Reason):
            self._record(call)
            return self._hook.original(*args, **kwargs)
        if self._weights_mark != (mark := self.adapter.weights_mark(self._unet, call.sample.device)):
            self._weights_mark = mark
            self.swap.doubt_weights()
        result = self.swap.run(call, self._prepare)
        assert self._pass is not None and self.swap.last is not None
        self._pass.outcomes[self.swap.last] += 1
        if isinstance(self.swap.last, Reason) and self.swap.last.why is Why.NOT_COVERED:
            self._pass.uncovered = Need(self.swap.architecture, self.swap.toolchain, call.shape)
        return result

    def _prepare(self, call: Call, host: Binding) -> Reason | None:
        assert self._pass is not None
        need = Need(self.swap.architecture, self.swap.toolchain, call.shape)
        self._pass.needs[need] += 1
        if self._pass.needs[need] == 1:
            if self._pass.preparation == settings.BACKGROUND:
                self.preparer.cover(need)
            elif self._pass.preparation == settings.WAIT and need not in self._obstacles:
                self._obstacles[need] = self.preparer.wait_for(need)
                self.swap.refresh()
        return self._obstacles.get(need)

    def _record(self, reason: Reason) -> None:
        assert self._pass is not None
        self.swap.note(reason)
        self._pass.outcomes[reason] += 1

    def _detach(self) -> None:
        hook, self._hook, self.swap.watch = self._hook, None, None
        if hook is not None:
            hook.remove()
            if self._was_due and not self._was_called and not self._host.interrupted():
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


def _is_on_gpu(unet: Module | None) -> bool:
    return hasattr(unet, "input_blocks") and unet is not None and all(weight.is_cuda for weight in unet.parameters())
