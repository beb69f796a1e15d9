"""Makes a call that no engine takes whole: block by block where that can help, and otherwise on PyTorch."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any, NamedTuple

from ..engines.profile import Shape
from ..errors import ModelError
from ..models.architecture import Design
from ..models.table import interface_of
from .call import Call, is_finite, tensors_in
from .faults import OUT_OF_MEMORY
from .outcome import Need, Outcome, Partly
from .part_runner import PartRunner
from .parts import Parts, PartWatch
from .reasons import Reason, Why, unusable
from .state import Division, PassState
from .swap import Swap
from .translator import Arguments, Forward, PartTranslator, Translator
from .walk import COMPILED_BLOCKS, Walk
from .watch import Watch

# For any other reason, or once the card has really run out of memory, the parts would fare no better than the whole.
_HELPED = (Why.MODIFIED, Why.FEATURE, Why.CHANGING, Why.NO_GPU, Why.NO_MEMORY, Why.NO_FEATURE_ENGINE, Why.CONTROLNET)
_FAILURES = (Why.FAILED, Why.NO_MEMORY, Why.NOT_FINITE)  # These are told in place of the reason for going by parts.


class _PartWalk(Walk[PartWatch]):
    def __init__(self, outline: Call, parts: Parts, translator: PartTranslator, runner: PartRunner) -> None:
        super().__init__(translator.rules, runner.engine, outline.device)
        self._outline, self._parts, self._translator, self._runner = outline, parts, translator, runner

    def _within(self, watch: PartWatch) -> Iterable[PartWatch]:
        return (self._parts.watches[part.key] for part in watch.part.inner)

    def _on_engine(self, watch: PartWatch, forward: Forward, arguments: Arguments) -> Any:
        self._translator.prepare(watch.part, watch.module)
        network = watch.look()
        given = self._translator.call(watch.part, watch.module, forward, arguments, watch.names)
        if not self._outline.computes_like(given.operands.x):
            raise unusable("a part that computes in another type or on another device")
        return given.wrap(self._runner.run(watch.part, network, given, watch.look))


class ByParts(NamedTuple):
    translator: Translator
    swap: Swap
    state: PassState
    watch: Watch

    def run(
        self,
        arguments: Arguments,
        forward: Callable[[], Any],
        outcomes: list[Outcome],
        wait_for: Callable[[Need, Call], None],
    ) -> Any:
        """The last of `outcomes` says why the call did not run whole, and is brought up to date."""
        refusal = outcomes[-1].ran
        assert isinstance(refusal, Reason)
        outline = self._outline(arguments) if refusal.why in _HELPED and refusal != OUT_OF_MEMORY else None
        if outline is None:
            return forward()
        if self.state.division and self.state.division.parts and self.state.division.parts.lie_in_compiled_code:
            outcomes[-1] = outcomes[-1]._replace(ran=COMPILED_BLOCKS)
            return forward()
        runner, need = self.swap.part_runner(outline, self.state)
        if runner is None and need:
            wait_for(need, outline)
            runner, need = self.swap.part_runner(outline, self.state)
        if need:
            served = runner.entry if isinstance(runner, PartRunner) else runner or Reason(Why.NO_ENGINE)
            outcomes[-1] = outcomes[-1]._replace(needs=(*outcomes[-1].needs, (need, served)))
        if isinstance(runner, PartRunner):
            return self._the_faster_way(outline, runner, forward, outcomes, refusal)
        if runner and runner.why in _FAILURES:
            outcomes[-1] = outcomes[-1]._replace(ran=runner)
        return forward()

    def _the_faster_way(
        self, outline: Call, runner: PartRunner, forward: Callable[[], Any], outcomes: list[Outcome], refusal: Reason
    ) -> Any:
        if runner.insists:
            return self._walk(outline, runner, forward, outcomes, refusal)
        trial = runner.done.trials[runner.entry, outline.shape, refusal.why, refusal.culprit, runner.is_tight]
        objection, checks = trial.objection(), outcomes[-1].checks
        with trial.timing(outline.device, is_walk=objection is None):
            if objection:
                outcomes[-1] = outcomes[-1]._replace(ran=objection)
            result = forward() if objection else self._walk(outline, runner, forward, outcomes, refusal)
        if outcomes[-1].checks > checks:
            trial.restart()
        return result

    def _walk(
        self, outline: Call, runner: PartRunner, forward: Callable[[], Any], outcomes: list[Outcome], refusal: Reason
    ) -> Any:
        division, checks_before = self.state.division, runner.done.count
        assert division and division.parts and self.translator.parts
        walk = _PartWalk(outline, division.parts, self.translator.parts, runner)
        result = walk.through([division.parts.watches[part.key] for part in division.parts.outer], forward)
        outcome = outcomes[-1]._replace(checks=outcomes[-1].checks + (runner.done.count > checks_before))
        if walk.failure:
            division.failure = walk.failure
            self.swap.note_failure(runner.entry, walk.failure, outline.device)
        if walk.ran and not is_finite(list(tensors_in(result))):
            division.failure = Reason(Why.NOT_FINITE)
            outcomes[-1] = outcome._replace(ran=division.failure)
            return forward()
        is_wrong = walk.setback and walk.setback.why is Why.WRONG
        reason = walk.failure or (walk.setback if walk.setback and (is_wrong or not walk.ran) else refusal)
        if not walk.ran:
            outcomes[-1] = outcome._replace(ran=reason)
            return result
        percent = walk.percent(_shares(outline.design, outline.shape))
        wants_fp8 = self.state.options.fp8 and outline.model.has_fp8
        without_fp8 = outcome.without_fp8 or (refusal if wants_fp8 else None)
        outcomes[-1] = outcome._replace(ran=Partly(runner.entry, percent, reason), without_fp8=without_fp8)
        return result

    def _outline(self, arguments: Arguments) -> Call | None:
        """A call with the network's design and the sizes of the real one. It cannot be run."""
        translator, state = self.translator, self.state
        inputs = translator.parts and translator.model.division and translator.parts.outline(arguments)
        if not (inputs and translator.parts):
            return None
        if state.division is None:
            try:
                parts = Parts.of(translator.module, translator.model, translator.parts.rules, self.watch.parts)
            except (ModelError, KeyError, AttributeError):  # An extension can put any object anywhere.
                parts = None
            state.division = Division(parts, translator.weights_mark())
        state.division.follow(translator.weights_mark())
        if (parts := state.division.parts) is None:
            return None
        return Call(parts.network, parts.network.architecture, inputs, lambda inputs: None)


@lru_cache(maxsize=16)
def _shares(design: Design, shape: Shape) -> dict[str, float]:
    return interface_of(design).shares(shape._asdict())
