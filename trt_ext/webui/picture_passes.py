"""Puts a swap on the VAE or on an upscaler for as long as the host decodes, encodes or upscales."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn import Module

from ..engines.cache import EngineCache
from ..hosts import pictures
from ..hosts.ldm import Adapter
from ..swap.check import AnyCall
from ..swap.hook import Hook
from ..swap.reasons import Reason, Refused
from ..swap.swap import Swap
from ..swap.watch import Watch
from . import settings
from .host import Host
from .passes import Pass
from .preparer import Need, Preparer


class PicturePasses:
    """For one kind of network. It gets fixed-shape engines only: a dynamic one takes longer to prepare for each
    new size than PyTorch needs for the whole pass.
    """

    def __init__(
        self, network: str, host: Host, adapter: Adapter, cache: EngineCache, preparer: Preparer, runner: str
    ) -> None:
        self._swap = Swap(cache, runner, lambda: "its own attention", False, network)
        self._host, self._preparer, self._rules = host, preparer, pictures.rules_of(network, adapter.rules)
        self._is_running = False
        self._job: object = None
        self._obstacles: dict[Need, Reason | None] = {}

    @contextmanager
    def running(self, module: Module, ran: Pass) -> Iterator[None]:
        """Under the controller's lock, as is `switch_off`."""
        if self._is_running:  # a pass within a pass
            yield
            return
        self._is_running = True
        try:
            if self._job != (job := self._host.job()):
                self._job, self._obstacles = job, {}
                self._swap.refresh()
            self._swap.insist(ran.preparation == settings.WAIT)
            started = time.perf_counter()
            with self._hooked(module, ran):
                yield
            self._preparer.record_pass(ran, time.perf_counter() - started)
        finally:
            self._is_running = False
            self._swap.release_memory()

    def switch_off(self) -> None:
        self._swap.close()

    @contextmanager
    def _hooked(self, module: Module, ran: Pass) -> Iterator[None]:
        swap, thread, forward = self._swap, threading.get_ident(), module.forward

        def prepare(call: AnyCall, network: object) -> Reason | None:
            need = Need(swap.architecture, swap.toolchain, call.shape)
            ran.needs[need] += 1
            if ran.preparation == settings.WAIT and need not in self._obstacles:
                self._obstacles[need] = self._preparer.wait_for(need)
                swap.refresh()
            return self._obstacles.get(need)

        def handle(args: Any, kwargs: Any) -> Any:
            if threading.get_ident() != thread:  # a live preview
                return forward(*args, **kwargs)
            try:
                network = swap.look(watch)
                calls = pictures.calls_of(module, network.architecture, forward, args, kwargs)
            except Refused as refusal:
                swap.ledger.note(refusal.reason)
                ran.outcomes[refusal.reason] += 1
                return forward(*args, **kwargs)
            rows: list[Any] = []
            for call in calls:
                rows.append(swap.run(call, network, network.architecture, prepare))
                assert swap.ledger.last is not None
                ran.outcomes[swap.ledger.last] += 1
            return rows[0] if len(rows) == 1 else torch.cat(rows)

        hook = Hook(module, handle)
        try:
            watch = Watch(module, self._rules)
            yield
        finally:
            hook.remove()
