"""Makes one call of a transformer, and says what ran."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import torch

from ...errors import ModelError
from ...models.architecture import Dit, in_fp8, with_features
from ...models.dit.family import Family
from ...models.features import Features
from ..call import SAMPLE, Call, is_finite, tensors_in
from ..network import Inspection, Network
from ..outcome import Need, Outcome, Partly, Ran
from ..reach import Reaches
from ..reasons import Reason, Refused, Why, unusable
from ..state import Division, PassState
from ..swap import Loan, Swap
from ..translator import Arguments, Change
from ..walk import COMPILED_BLOCKS
from ..watch import Watch
from .fp8 import Linears, code_of
from .ops import Pieces
from .runner import BlockWalk
from .translator import BlockTranslator
from .watch import BlockWatch

_pieces_of = lru_cache(maxsize=8)(Family.all_pieces)


class ByBlocks:
    def __init__(self, translator: BlockTranslator, swap: Swap, state: PassState, watch: Watch) -> None:
        """`watch` is the network's. It only keeps those of the blocks from pass to pass."""
        assert translator.model.family
        self._translator, self._swap, self._state, self._kept = translator, swap, state, watch.parts
        self._family, self._layers_code = translator.model.family, Reaches(partial(code_of, translator.rules.trust))

    def run(
        self,
        arguments: Arguments,
        forward: Callable[[], Any],
        outcomes: list[Outcome],
        wait_for: Callable[[Need, Call], None],
    ) -> Any:
        """The call's outcome is added to `outcomes` before anything runs, and is then brought up to date."""
        state, mark = self._state, self._translator.weights_mark()
        if (
            self._translator.begin_call(arguments) is not Change.NONE
            or not state.division
            or mark != state.division.mark
        ):
            state.division = Division(None, mark)
            state.fp8_scales.clear()
        try:
            outline, watches = self._outline(arguments), self._watches()
        except Refused as refusal:
            outcomes.append(Outcome(refusal.reason))
            return forward()
        loan, outline, outcome = self._borrow(outline, wait_for)
        outcomes.append(outcome)
        return forward() if loan is None else self._walk(outline, watches, loan, forward, outcomes)

    def _outline(self, arguments: Arguments) -> Call:
        """A call with the network's design, and the type and device of the real one. It cannot be run."""
        model, sample = self._translator.model, self._translator.sample(arguments)
        if sample is None:
            raise unusable("no sample")
        try:
            design = self._family.recognise(self._translator.module).architecture
        except ModelError as error:
            raise Refused(Reason(Why.MODIFIED, str(error))) from None
        design = with_features(design, Features(bf16=sample.dtype == torch.bfloat16))
        outline = Call(Network(Inspection(model, design, {}, {}, 0), {}), design, {SAMPLE: sample}, lambda inputs: None)
        if outline.dtype != sample.dtype:
            raise unusable("autocast to another type than its sample's")
        return outline

    def _watches(self) -> list[BlockWatch]:
        translator, kept, watches = self._translator, self._kept, []
        for key, kind, module in self._family.blocks(translator.module):
            if getattr(module, "_compiled_call_impl", None):  # A hook would have it compiled again at each call.
                raise Refused(COMPILED_BLOCKS)
            watch = kept.get(key)
            if not (isinstance(watch, BlockWatch) and watch.module is module):
                watch = BlockWatch(key, kind, module, translator.model, translator.rules)
            watches.append(watch)
        kept.clear()
        kept.update((watch.key, watch) for watch in watches)
        return watches

    def _borrow(self, plain: Call, wait_for: Callable[[Need, Call], None]) -> tuple[Loan | None, Call, Outcome]:
        """Where FP8 cannot be had, the plain engine comes before PyTorch."""
        outcome = Outcome(Reason(Why.NO_ENGINE))
        for outline in [replace(plain, design=in_fp8(plain.design))] * self._state.options.fp8 + [plain]:
            loan, need = self._swap.lend(outline, self._state)
            if loan is None and need:
                wait_for(need, outline)
                loan, need = self._swap.lend(outline, self._state)
            ran = loan.entry if isinstance(loan, Loan) else loan or Reason(Why.NO_ENGINE)
            outcome = outcome._replace(ran=ran, needs=(*outcome.needs, *([(need, ran)] if need else [])))
            if isinstance(loan, Loan):
                return loan, outline, outcome
            if outline is not plain and isinstance(ran, Reason):
                outcome = outcome._replace(without_fp8=ran)
        return None, plain, outcome

    def _walk(
        self, outline: Call, watches: list[BlockWatch], loan: Loan, forward: Callable[[], Any], outcomes: list[Outcome]
    ) -> Any:
        design, division, checks_before = outline.design, self._state.division, loan.done.count
        assert division and isinstance(design, Dit)
        pieces = Pieces(loan.engine, _pieces_of(self._family, design), outline.dtype, outline.device)
        fp8 = (Linears(self._translator, self._layers_code), self._state.fp8_scales) if design.features.fp8 else None
        walk = BlockWalk(outline, self._translator, loan, pieces, fp8)
        result = walk.through(watches, forward)
        if not walk.ran and len(walk.met) == len(watches) and walk.setback and walk.setback.why is Why.SLOWER:
            division.failure = walk.setback  # Looking at each block would slow the host's further steps down.
        if walk.failure:
            division.failure = walk.failure
            self._swap.note_failure(loan.entry, walk.failure, outline.device)
        outcome = outcomes[-1]._replace(ran=_ran(walk, watches, loan), checks=int(loan.done.count > checks_before))
        if walk.ran and not is_finite(list(tensors_in(result))):
            division.failure = Reason(Why.NOT_FINITE)
            outcomes[-1] = outcome._replace(ran=division.failure)
            self._translator.drop_caches()
            return forward()
        outcomes[-1] = (
            outcome._replace(without_fp8=walk.without_fp8) if fp8 and walk.ran and not walk.used_fp8 else outcome
        )
        return result


def _ran(walk: BlockWalk, watches: list[BlockWatch], loan: Loan) -> Ran:
    """A block that a cache has skipped ran nowhere, and takes nothing from the engine's share."""
    reason = walk.failure or walk.setback or walk.refusal
    if not walk.ran:
        return reason or Reason(Why.MODIFIED, "Something has run the network without its blocks.")
    total = sum(watch.kind.work for watch in watches if watch.key in walk.met)
    shares = {watch.key: watch.kind.work / total for watch in watches}
    return Partly(loan.entry, walk.percent(shares), reason) if reason else loan.entry
