"""Begins a pass for each sampling, decoding, encoding and upscaling of the host's, and orders the builds they need."""

from __future__ import annotations

import logging
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from torch.nn import Module

from ..engines.cache import EngineCache
from ..engines.toolchain import chosen_runner
from ..engines.torch_kernels import HostAttention
from ..hosts.pictures import PictureTranslator
from ..models.table import MODELS, TRANSFORMERS, UNET, Model, denoiser_for
from ..swap.outcome import Ledger, Need, Outcome, Record
from ..swap.passes import Pass
from ..swap.reasons import Reason, Why
from ..swap.state import Options
from ..swap.step_caching import StepCaching
from ..swap.swap import Swap
from ..swap.translator import Translator
from . import settings
from .host import Host
from .janitor import Janitor
from .preparer import Preparer
from .watches import Watches

_log = logging.getLogger("trt_ext")


@dataclass
class _Sampling:
    running: Pass
    options: Options
    denoiser: Module | None = None
    is_hooked: bool = False
    calls_when_due: int | None = None  # those recorded when the first step for this denoiser began


class Controller:
    """Between passes no network has a hook of ours, and we hold neither its weights nor the engines' workspace."""

    def __init__(self, host: Host) -> None:
        self.adapter, self.cache, self.runner = host.adapter(), EngineCache(host.cache_folder()), chosen_runner()
        self.preparer = Preparer(host, self.cache)
        self._host = host
        self._lock = threading.RLock()  # it is held throughout a pass
        # Each ControlNet of a pass has a swap of its own: two on one engine would capture its graph at every call.
        self._swaps: dict[tuple[Model, int], Swap] = {}
        self._ledgers = {model: Ledger(model) for model in MODELS.values()}
        self.swap, self._ledger = self._swap_for(UNET), self._ledgers[UNET]
        self.janitor = Janitor(self.swap, self.adapter.denoiser, self._lock)
        self._job: object = None
        self._failed_builds: dict[Need, Reason | None] = {}  # of this job
        self._sampling: _Sampling | None = None
        self._picturing: set[str] = set()
        self._watches = Watches()

    @property
    def calls(self) -> Counter[str]:
        """The denoiser's since the start, by an engine's id or "pytorch"."""
        return sum((self._ledgers[model].calls for model in (UNET, *TRANSFORMERS.values())), Counter())

    @contextmanager
    def sampling(self, preparation: str, caching: StepCaching, fp8: bool) -> Iterator[Record]:
        with self._lock:
            if self._sampling:  # a sampler within a sampler
                yield self._sampling.running.record
                return
            with self._pass(preparation) as running:
                self._sampling = _Sampling(running, _options(preparation)._replace(fp8=fp8, caching=caching))
                try:
                    self._follow_denoiser(self._sampling)
                    yield running.record
                finally:
                    sampling, self._sampling = self._sampling, None
                    self._leave_denoiser(sampling)
                    self.janitor.start()

    @contextmanager
    def picturing(self, network: str, module: Module, preparation: str) -> Iterator[Record]:
        """A live preview's calls, on another thread, are left alone."""
        with self._lock:
            if network in self._picturing:  # a pass within a pass
                yield Record()
                return
            self._picturing.add(network)
            try:
                with self._pass(preparation, one_thread=True) as running:
                    model = MODELS[network]
                    translator = PictureTranslator(module, model, self.adapter.rules)
                    running.attach(translator, self._swap_for(model), self._ledgers[model], _options(preparation))
                    yield running.record
            finally:
                self._picturing.discard(network)

    def step(self) -> None:
        """It comes before each sampler step, since a refiner may have brought another denoiser."""
        if sampling := self._sampling:
            self._follow_denoiser(sampling)
            if sampling.calls_when_due is None:
                sampling.calls_when_due = sampling.running.record.outcomes.total()

    def switch_off(self) -> None:
        """Leaves nothing of ours on the model or the GPU. During a pass it does nothing; call it again after."""
        if not (self._sampling or self._picturing) and self._lock.acquire(blocking=False):
            try:
                for swap in self._swaps.values():
                    swap.close()
                self._watches.keep_only(())
            finally:
                self._lock.release()

    @contextmanager
    def _pass(self, preparation: str, one_thread: bool = False) -> Iterator[Pass]:
        if self._job != (job := self._host.job()):
            self._job, self._failed_builds = job, {}
            for swap in self._swaps.values():
                swap.refresh()
        announce = self.preparer.cover if preparation == settings.BACKGROUND else None
        with Pass(lambda need, *_: self.preparer.wait_for(need), announce, self._failed_builds, one_thread) as running:
            yield running
        if preparation != settings.MANUAL:
            self.preparer.mend(running.record)

    def _follow_denoiser(self, sampling: _Sampling) -> None:
        if (denoiser := self.adapter.denoiser()) is sampling.denoiser:
            return
        self._leave_denoiser(sampling)
        sampling.denoiser, sampling.calls_when_due = denoiser, None
        if denoiser not in self._watches:
            self.swap.unload_baked()
            self._watches.keep_only(())
        if denoiser is None or (model := denoiser_for(denoiser)) is None:
            sampling.running.record.outcomes[Reason(Why.UNSUPPORTED)] += 1
            return
        try:
            self._attach(sampling, denoiser, model)
        except Exception as error:  # the host or an extension is not as we know it, and the job must go on
            _log.debug("The networks cannot be hooked.", exc_info=True)
            sampling.running.detach()
            self._note(sampling, Reason(Why.MODIFIED, f"It cannot be hooked ({error!r})."))

    def _attach(self, sampling: _Sampling, denoiser: Module, model: Model) -> None:
        main = self.adapter.translator(denoiser, model)
        controlnets = main.controlnets()
        places: list[tuple[Translator, int]] = [(main, 0), *((each, index) for index, each in enumerate(controlnets))]
        self._watches.keep_only([translator.module for translator, _ in places])
        for translator, index in places:
            swap, ledger = self._swap_for(translator.model, index), self._ledgers[translator.model]
            sampling.running.attach(translator, swap, ledger, sampling.options, self._watches.of(translator))
        sampling.is_hooked = True

    def _leave_denoiser(self, sampling: _Sampling) -> None:
        was_hooked, sampling.is_hooked = sampling.is_hooked, False
        self._watches.drop_useless(keeping=sampling.denoiser)
        sampling.running.detach()
        was_skipped = sampling.calls_when_due == sampling.running.record.outcomes.total()
        if was_hooked and was_skipped and not self._host.interrupted():
            self._note(sampling, Reason(Why.MODIFIED, "Another extension ran the UNet's blocks itself."))

    def _note(self, sampling: _Sampling, reason: Reason) -> None:
        sampling.running.note(self._ledger, Outcome(reason))

    def _swap_for(self, model: Model, index: int = 0) -> Swap:
        if (model, index) not in self._swaps:
            attention = self.adapter.attention if model.is_sampled else lambda: HostAttention("its own attention")
            self._swaps[model, index] = Swap(self.cache, self.runner, attention)
        return self._swaps[model, index]


def _options(preparation: str) -> Options:
    waits = preparation == settings.WAIT
    return Options(waits, insist=waits)
