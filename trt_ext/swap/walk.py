"""One call, block by block: the host's own forward walks the network, and each untouched part runs on the engine."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch.nn import Module

from ..engines.loaded import LoadedEngine
from .call import needs_gradients
from .faults import FAULTS, reason_for
from .hook import Hook
from .reasons import Reason, Refused, Why, unusable
from .translator import Arguments, Forward
from .trust import author_of
from .watch import Rules, is_original

COMPILED_BLOCKS = Reason(Why.BYPASSED, "Its blocks are compiled with torch.compile.")
_ENGINES_OWN = (Why.WRONG, Why.SLOWER, Why.NOT_COVERED)


class _Watched(Protocol):
    key: str
    module: Module


AnyWatch = TypeVar("AnyWatch", bound=_Watched)


class Walk(ABC, Generic[AnyWatch]):
    """A part is looked at when its turn comes, since a patch that ran before it may have changed it.

    The network's forward runs once, because patches may count their calls or keep what they see.
    """

    is_innermost = False  # see `Hook`

    def __init__(self, rules: Rules, engine: LoadedEngine, device: torch.device) -> None:
        self.met: set[str] = set()  # the keys of the parts that were called
        self.ran: set[str] = set()  # those of them that ran on the engine
        self.refusal: Reason | None = None  # why the first part that the host ran was not offered to the engine
        self.setback: Reason | None = None  # why the engine did not run a part that was untouched
        self.failure: Reason | None = None  # After one, the host runs all further parts.
        self._rules, self._engine, self._device = rules, engine, device
        self._thread = threading.get_ident()

    def through(self, watches: Iterable[AnyWatch], forward: Callable[[], Any]) -> Any:
        with self._hooked(watches):
            return forward()

    def percent(self, shares: Mapping[str, float]) -> int:
        """How much of the work ran on the engine, where some did and some did not."""
        return min(max(round(100 * sum(map(shares.__getitem__, self.ran))), 1), 99)

    @abstractmethod
    def _on_engine(self, watch: AnyWatch, forward: Forward, arguments: Arguments) -> Any:
        """What `forward` would return. Raises `Refused` where only that can make the call."""

    def _within(self, watch: AnyWatch) -> Iterable[AnyWatch]:
        """The parts that can run where this one as a whole cannot."""
        return ()

    @contextmanager
    def _hooked(self, watches: Iterable[AnyWatch]) -> Iterator[None]:
        with ExitStack() as hooks:
            for watch in watches:
                hooks.callback(Hook(watch.module, partial(self._handle, watch), self, self.is_innermost).remove)
            yield

    def _handle(self, watch: AnyWatch, forward: Forward, arguments: Arguments) -> Any:
        self.met.add(watch.key)
        if self.failure or threading.get_ident() != self._thread:
            return forward(*arguments.args, **arguments.kwargs)
        try:
            self._require_own(watch.module, forward, arguments)
            result = self._on_engine(watch, forward, arguments)
        except FAULTS as fault:
            reason = reason_for(fault, self._device)
            if reason.why in (Why.FAILED, Why.NO_MEMORY):
                self.failure = reason
            elif reason.why in _ENGINES_OWN:
                self.setback = self.setback or reason
            else:
                self.refusal = self.refusal or reason
        else:
            self.ran.add(watch.key)
            return result
        if self.failure:
            self._engine.release_memory()
        return self.through(self._within(watch), lambda: forward(*arguments.args, **arguments.kwargs))

    def _require_own(self, module: Module, forward: Forward, arguments: Arguments) -> None:
        if not (is_original(module, "forward", forward) or self._rules.harmless(module, "forward", forward)):
            author, trust = author_of(forward), self._rules.trust
            detail = f"A block has its forward replaced by {trust.culprit(author)}."
            raise Refused(Reason(Why.MODIFIED, detail, trust.extension_of(author)))
        if torch.is_grad_enabled() and needs_gradients([*arguments, *module.parameters()]):
            raise unusable("gradients to compute")
