"""Runs a transformer's blocks for one call, each once it has matched the host's and beaten it."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...engines.choices import size_class
from ..call import Call, tensors_in
from ..comparison import race_in_a_row
from ..faults import FAULTS, reason_for
from ..reasons import Reason, Refused, Why, unusable
from ..swap import Loan
from ..translator import Arguments, Forward, parameters_of
from ..walk import Walk
from .comparison import FP8_TOLERANCE, TOLERANCE, Expectation
from .fp8 import Fp8Ops, Linears, Scales, rows_of
from .ops import BlockOps, Pieces
from .translator import BlockTranslator
from .watch import BlockWatch

# Our code for a block raises one of these where a host, or a patch, gives it operands of another kind.
_MISFITS = (AssertionError, AttributeError, ImportError, LookupError, TypeError, ValueError)


class _Block(NamedTuple):
    """One call of a block."""

    watch: BlockWatch
    forward: Forward
    given: dict[str, Any]  # the arguments, by name
    revision: int

    @property
    def inputs(self) -> list[Tensor]:
        return [self.given[name] for name in self.watch.kind.streams]

    @property
    def operands(self) -> list[Any]:
        return list(map(self.given.get, self.watch.kind.arguments))

    def on_host(self, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        return _results(self.forward(**self.given | dict(zip(self.watch.kind.streams, inputs, strict=True))))

    def on(self, ops: BlockOps) -> Any:
        return self.watch.kind.compute(ops, *self.operands)

    def as_in_a_step(self, ops: BlockOps) -> Any:
        """With the look that comes before it there."""
        self.watch.look()
        return self.on(ops)


class BlockWalk(Walk[BlockWatch]):
    is_innermost = True

    def __init__(
        self,
        outline: Call,
        translator: BlockTranslator,
        loan: Loan,
        pieces: Pieces,
        fp8: tuple[Linears, Scales] | None,
    ) -> None:
        super().__init__(translator.rules, loan.engine, outline.device)
        self.used_fp8, self.without_fp8 = False, Reason(Why.NO_FP8_WEIGHTS)
        self._outline, self._translator, self._loan, self._pieces, self._fp8 = outline, translator, loan, pieces, fp8
        self._mark = str(translator.weights_mark())

    def _on_engine(self, watch: BlockWatch, forward: Forward, arguments: Arguments) -> Any:
        inspection = watch.look().inspection
        block = _Block(watch, forward, self._by_name(watch, arguments), inspection.revision)
        try:
            attention = self._translator.attention(watch.module)
            plain = BlockOps(watch.module, inspection.blocks, self._pieces, attention, self._rules)
            with torch.no_grad():
                self._require_match(block, plain, "", TOLERANCE)
                if (result := self._in_fp8(block, plain)) is not None:
                    return result
                self._require_lead(block, plain, None)
                return block.on(plain)
        except _MISFITS as error:
            raise unusable(f"a block that gets operands of an unknown kind ({error})") from None

    def _in_fp8(self, block: _Block, plain: BlockOps) -> Any:
        """None where the block must do without."""
        if self._fp8 is None:
            return None
        reader, scales = self._fp8
        if not (linears := reader.of({path: plain.modules[path] for path in block.watch.kind.layers})):
            return None
        ops = Fp8Ops(plain, linears, scales, max(map(rows_of, block.inputs)))
        way = tuple((path, each.weight.dtype, each.weight.device, len(each.loras)) for path, each in linears.items())
        try:
            self._require_match(
                block, ops, (self._mark, *((path, dtype, n) for path, dtype, _, n in way)), FP8_TOLERANCE
            )
            storage = frozenset(each[1:] for each in way)
            self._require_lead(block, ops, storage)
            self._require_lead(block, ops, storage, rival=plain)
            result = block.on(ops)
        except FAULTS as fault:
            self.without_fp8 = reason_for(fault, self._device)
            self._fp8 = self._fp8 if isinstance(fault, Refused) else None  # The other blocks would fail likewise.
            return None
        self.used_fp8 |= ops.rounded > 0
        return result

    def _by_name(self, watch: BlockWatch, arguments: Arguments) -> dict[str, Any]:
        given = arguments.by_name(parameters_of(type(watch.module).forward))
        if len(given) != len(arguments.args) + len(arguments.kwargs):
            raise unusable("further arguments")
        for name, value in given.items():
            if name not in watch.kind.arguments and not self._translator.is_idle(name, value, watch.names):
                raise unusable(name)
        return given

    def _require_match(self, block: _Block, ops: BlockOps, way: object, tolerance: float) -> None:
        """Each block is compared once, and one of each kind again at a new size or after a change of weights.

        The host makes the products, so a merged LoRA changes nothing in what we compute, unless that is in FP8.
        """
        done, watch = self._loan.done, block.watch
        common = self._loan.entry, block.revision, self._pieces.dtype, way
        sized = common, watch.kind, self._mark, *(each.shape for each in tensors_in(block.operands))
        keys = sized, (common, watch.token)
        if reason := done.failed.get(keys):
            raise Refused(reason)
        if keys in done.passed or (done.passed.issuperset(keys) and not done.have_failed(keys[1])):
            return
        results = _results(block.on(ops))  # First, so that a block which we cannot run does not run twice on the host.
        expectation = Expectation(block.on_host, block.inputs)
        done.count += 1
        if (error := expectation.excess(results, tolerance)) is not None:
            done.failed[keys] = reason = Reason(Why.WRONG, f"Its {watch.kind.name} {watch.key} is off by {error:.3g}.")
            raise Refused(reason)
        done.passed.update((*keys, keys))

    def _require_lead(self, block: _Block, ops: BlockOps, way: object, rival: BlockOps | None = None) -> None:
        """Over the host, or over the `rival` without FP8. One block of each kind is timed, in each class of sizes."""
        if self._loan.insists:
            return
        done, inputs = self._loan.done, block.inputs
        size = size_class(sum(map(Tensor.numel, inputs)))
        key = self._loan.entry, block.watch.kind, type(ops), type(rival), way, size
        if (race := done.standing_race(key, time.monotonic())) is None:
            other = partial(block.as_in_a_step, rival) if rival else partial(block.on_host, [x.clone() for x in inputs])
            times = race_in_a_row(partial(block.as_in_a_step, ops), replace(self._outline, forward=lambda _: other()))
            race = done.note_race(key, block.watch.kind.name, times, self._device)
        if race.loss:
            raise Refused(race.loss._replace(why=Why.FP8_SLOWER) if rival else race.loss)


def _results(result: Any) -> Sequence[Tensor]:
    return [result] if isinstance(result, Tensor) else result
