"""A pass: the time for which a host's networks are hooked, and all that lasts just as long."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.nn import Module

from ..engines.toolchain import REFERENCE
from .blocks.calls import ByBlocks
from .blocks.translator import BlockTranslator
from .by_parts import ByParts
from .call import Call, Result, needs_gradients
from .deep_features import DeepFeatures
from .faults import OUT_OF_MEMORY
from .hook import Hook
from .network import Outdated
from .outcome import Ledger, Need, Outcome, Record
from .reasons import Reason, Refused, Why, unusable
from .state import Options, PassState
from .swap import Swap
from .translator import Arguments, Change, Translator
from .trust import author_of
from .watch import Watch
from .weights import Weights

# It returns once the engine is built, or with the reason why it is not.
Builder = Callable[[Need, Call, Options], Reason | None]
_UNBUILT = (Why.NO_ENGINE, Why.NO_FEATURE_ENGINE)


@dataclass
class _Attachment:
    translator: Translator
    swap: Swap
    ledger: Ledger
    state: PassState
    hook: Hook
    by_parts: ByParts | ByBlocks


class Pass:
    """It owns the hooks, the lock, the copies of weights and the record. Leaving it removes and frees them.

    Calls from several threads take turns.
    """

    def __init__(
        self,
        build: Builder,
        announce: Callable[[Need], None] | None = None,
        failed_builds: dict[Need, Reason | None] | None = None,
        one_thread: bool = False,
    ) -> None:
        """`announce` is told of each need once. `failed_builds` are not waited for again, and may outlast the pass.

        With `one_thread`, calls from other threads than this go to PyTorch and are not recorded.
        """
        self.record = Record()
        self._build, self._announce = build, announce
        self._failed_builds = {} if failed_builds is None else failed_builds
        self._thread = threading.get_ident() if one_thread else None
        self._lock = threading.RLock()
        self._attached: dict[Module, _Attachment] = {}

    def __enter__(self) -> Pass:
        return self

    def __exit__(self, *error: object) -> None:
        self.detach()

    def attach(
        self, translator: Translator, swap: Swap, ledger: Ledger, options: Options, watch: Watch | None = None
    ) -> None:
        """Hooks the translator's module. A `watch` from an earlier pass spares an inspection."""
        module, watch = translator.module, watch or translator.new_watch()
        weights = Weights(watch, on_gpu=swap.runner != REFERENCE)
        state = PassState(options, weights, DeepFeatures(options.caching), self._failed_builds)
        by_parts = (
            ByBlocks(translator, swap, state, watch)
            if isinstance(translator, BlockTranslator)
            else ByParts(translator, swap, state, watch)
        )
        with self._lock:
            hook = Hook(module, partial(self._handle, module), owner=self)
            self._attached[module] = _Attachment(translator, swap, ledger, state, hook, by_parts)

    def detach(self, *modules: Module) -> None:
        """Unhooks these modules, or else all, and frees what was held for them."""
        with self._lock:
            leaving = [self._attached.pop(each) for each in modules or list(self._attached) if each in self._attached]
            for attachment in leaving:  # first, since freeing can fail on a broken GPU
                attachment.hook.remove()
            for attachment in leaving:
                _release(attachment)

    def hand_over(self, module: Module) -> None:
        """Unhooks a module that another pass is about to hook, and unloads its engines."""
        with self._lock:
            swap = self._attached[module].swap
            self.detach(module)
            swap.close()

    def ledger_of(self, module: Module) -> Ledger:
        return self._attached[module].ledger

    def is_bypassed(self, module: Module) -> bool:
        return module in self._attached and not self._attached[module].hook.is_reached

    def is_attached(self, module: Module) -> bool:
        return module in self._attached

    def release_memory(self) -> None:
        """Frees the copies and the workspace until the next call."""
        with self._lock:
            for attachment in self._attached.values():
                _release(attachment)

    @contextmanager
    def waiting_for_builds(self) -> Iterator[None]:
        """For this long, each call waits for the engine that it lacks, also where an earlier build of it has failed."""
        with self._lock:
            before = [(each.state, each.state.options) for each in self._attached.values()]
            self._failed_builds.clear()
            for state, options in before:
                state.options = options._replace(waits=True)
            try:
                yield
            finally:
                for state, options in before:
                    state.options = options

    def note(self, ledger: Ledger, outcome: Outcome) -> None:
        new = [need for need, _ in outcome.needs if need not in self.record.needs]
        self.record.note(ledger.model, outcome)
        ledger.note(outcome)
        if self._announce:
            for need in new:
                self._announce(need)

    def _handle(self, module: Module, forward: Callable[..., Any], arguments: Arguments) -> Any:
        if self._thread in (None, threading.get_ident()):
            with self._lock:
                if attachment := self._attached.get(module):  # the pass may have ended while this call waited
                    return self._call(attachment, forward, arguments)
        return forward(*arguments.args, **arguments.kwargs)

    def _call(self, attachment: _Attachment, forward: Callable[..., Any], arguments: Arguments) -> Any:
        translator, state, outcomes = attachment.translator, attachment.state, list[Outcome]()
        repeated = None if state.options.waits else state.awaiting_build
        try:
            if repeated:
                outcomes.append(repeated)
                return forward(*arguments.args, **arguments.kwargs)
            if torch.is_grad_enabled() and needs_gradients([*arguments, *translator.module.parameters()]):
                outcomes.append(Outcome(unusable("gradients to compute").reason))
                return forward(*arguments.args, **arguments.kwargs)
            try:
                if isinstance(attachment.by_parts, ByParts):
                    return self._translate(attachment, forward, arguments, outcomes)
            except Refused as refusal:
                outcomes.append(Outcome(refusal.reason))
            return self._by_parts(attachment, arguments, translator.repeatable(forward, arguments), outcomes)
        finally:
            for outcome in outcomes:
                self.note(attachment.ledger, outcome)
            # An engine that is ordered now serves the next pass. Looking at the network until then only costs time.
            is_new = len(outcomes) == 1 and not repeated
            if is_new and self._announce and _lacks_every_engine(outcomes[0], attachment.swap):
                state.awaiting_build = outcomes[0]
            if translator.is_one_call_a_pass:
                _release(attachment)

    def _translate(
        self, attachment: _Attachment, forward: Callable[..., Any], arguments: Arguments, outcomes: list[Outcome]
    ) -> Any:
        """Raises `Refused` for a call that only `forward` can make."""
        translator, state = attachment.translator, attachment.state
        change = translator.begin_call(arguments)
        if change in (Change.NEW_PROMPT, Change.NEW_PASS):
            state.deep.start_pass()
        if change is Change.NEW_PASS:
            state.weights.start_pass()
            state.division = None
        elif change is Change.WEIGHTS:
            state.weights.note_change()
        if not translator.knows_forward(forward):
            author, trust = author_of(forward), translator.rules.trust
            detail = f"Its forward is replaced by {trust.culprit(author)}."
            raise Refused(Reason(Why[translator.model.reason], detail, trust.extension_of(author)))
        translator.prepare(arguments)
        run = partial(self._run, attachment, arguments, outcomes)
        if (presumed := state.weights.presume()) is not None:
            try:
                try:
                    return translator.call(presumed, forward, arguments, run)
                except Refused:
                    presumed.confirm()  # the refusal may be about what is no longer there
                    raise
            except Outdated:
                outcomes.clear()
        try:
            network = state.weights.look()
        except torch.cuda.OutOfMemoryError:
            raise Refused(OUT_OF_MEMORY) from None
        return translator.call(network, forward, arguments, run)

    def _run(self, attachment: _Attachment, arguments: Arguments, outcomes: list[Outcome], call: Call) -> Result:
        try:
            call = call.fitted()
        except Refused as refusal:
            call.network.confirm()
            outcomes.append(Outcome(refusal.reason))  # first, since PyTorch may well refuse the call too
            return self._by_parts(attachment, arguments, call.on_pytorch, outcomes)
        with self._building(attachment, attachment.state.options) as wait_for:
            while isinstance(answer := attachment.swap.run(call, attachment.state), Need):
                wait_for(answer, call)
        outcomes.append(answer.outcome)
        if answer.result is None:
            return self._by_parts(attachment, arguments, call.on_pytorch, outcomes)
        return answer.result

    def _by_parts(
        self, attachment: _Attachment, arguments: Arguments, forward: Callable[[], Any], outcomes: list[Outcome]
    ) -> Any:
        with self._building(attachment, attachment.state.options._replace(baked=False)) as wait_for:
            return attachment.by_parts.run(arguments, forward, outcomes, wait_for)

    @contextmanager
    def _building(self, attachment: _Attachment, options: Options) -> Iterator[Callable[[Need, Call], None]]:
        """Within it, each missing engine is waited for once at most."""
        builds, built = attachment.state.builds, list[Need]()

        def wait_for(need: Need, call: Call) -> None:
            builds[need] = self._build(need, call, options)
            built.append(need)
            attachment.swap.refresh()

        try:
            yield wait_for
        finally:
            for need in built:
                if builds[need] is None:  # other weights may need another baked engine
                    del builds[need]


def _lacks_every_engine(outcome: Outcome, swap: Swap) -> bool:
    if not (outcome.needs and isinstance(outcome.ran, Reason) and outcome.ran.why in _UNBUILT):
        return False
    return not any(swap.has_engines_for(need.architecture) for need, _ in outcome.needs)


def _release(attachment: _Attachment) -> None:
    attachment.translator.forget()
    attachment.state.release()
    attachment.swap.release_memory(attachment.translator.offloads())
