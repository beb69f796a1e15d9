"""One call, block by block: the host's own forward walks the network, and each untouched part runs on the engine."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch

from ..models.parts import Part
from .call import Call, needs_gradients
from .faults import FAULTS, reason_for
from .hook import Hook
from .part_runner import PartRunner
from .parts import Parts, PartWatch
from .reasons import Reason, Why, unusable
from .translator import Arguments, Forward, PartTranslator
from .watch import is_original

_ENGINES_OWN = (Why.WRONG, Why.SLOWER, Why.NOT_COVERED)


class Walk:
    """A part is looked at when its turn comes, since a patch that ran before it may have changed it.

    The network's forward runs once, because patches may count their calls or keep what they see.
    """

    def __init__(self, outline: Call, parts: Parts, translator: PartTranslator, runner: PartRunner) -> None:
        self.ran: set[str] = set()  # the keys of the parts that ran on the engine
        self.setback: Reason | None = None  # why the engine did not run a part that was untouched
        self.failure: Reason | None = None  # After one, the host runs all further parts.
        self._outline, self._parts, self._translator, self._runner = outline, parts, translator, runner
        self._thread = threading.get_ident()

    def through(self, forward: Callable[[], Any]) -> Any:
        with self._hooked(self._parts.outer):
            return forward()

    @contextmanager
    def _hooked(self, parts: Iterable[Part]) -> Iterator[None]:
        with ExitStack() as hooks:
            for watch in (self._parts.watches[part.key] for part in parts):
                hooks.callback(Hook(watch.module, partial(self._handle, watch), owner=self).remove)
            yield

    def _handle(self, watch: PartWatch, forward: Forward, arguments: Arguments) -> Any:
        if self.failure or threading.get_ident() != self._thread:
            return forward(*arguments.args, **arguments.kwargs)
        try:
            return self._on_engine(watch, forward, arguments)
        except FAULTS as fault:
            reason = reason_for(fault, self._outline.device)
            if reason.why in (Why.FAILED, Why.NO_MEMORY):
                self.failure = reason
            elif reason.why in _ENGINES_OWN:
                self.setback = self.setback or reason
        if self.failure:
            self._runner.engine.release_memory()
        with self._hooked(watch.part.inner):
            return forward(*arguments.args, **arguments.kwargs)

    def _on_engine(self, watch: PartWatch, forward: Forward, arguments: Arguments) -> Any:
        part, module, translator = watch.part, watch.module, self._translator
        if not (is_original(module, "forward", forward) or translator.rules.harmless(module, "forward", forward)):
            raise unusable("another forward")
        translator.prepare(part, module)
        network = watch.look()
        if torch.is_grad_enabled() and needs_gradients([*arguments, *module.parameters()]):
            raise unusable("gradients to compute")
        given = translator.call(part, module, forward, arguments, watch.names)
        if not self._outline.computes_like(given.operands.x):
            raise unusable("a part that computes in another type or on another device")
        result = self._runner.run(part, network, given, watch.look)
        self.ran.add(part.key)
        return given.wrap(result)
