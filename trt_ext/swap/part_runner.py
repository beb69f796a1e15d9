"""Runs one part on its slice of an engine, once that has matched the host's module and beaten it."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..engines.binding import Binding, is_plain
from ..engines.cache import Entry
from ..engines.loaded import LoadedEngine
from ..engines.program import Program
from ..engines.toolchain import REFERENCE
from ..engines.torch_kernels import KernelOptions
from ..errors import ProfileError
from ..models.parts import Operands, Part
from .call import SAMPLE, Call, Inputs
from .check import Comparisons, Race
from .comparison import compare, race_in_a_row
from .network import Network
from .reasons import Reason, Refused, Why, unusable
from .rows import Feed, batches, run_by_rows
from .translator import PartCall

_CONDITION = "condition"


class _Placement(NamedTuple):
    layout: object
    is_readable: bool  # An engine can read the weights where they lie.
    has_moved: bool  # in this pass, so that a CUDA graph would be of no use


class _Way(NamedTuple):
    """How a part runs on the engine."""

    copies: bool  # of its weights
    as_graph: bool
    kernels: KernelOptions


class _Decision(NamedTuple):
    grounds: object
    way: _Way | Reason
    until: float


@dataclass
class PartMemory:
    """What a pass keeps of each part's earlier calls."""

    decisions: dict[object, _Decision] = field(default_factory=dict)  # by the part's key and its operands' sizes
    _placements: dict[str, _Placement] = field(default_factory=dict)

    def placement(self, part: Part, layout: object, is_readable: Callable[[], bool]) -> _Placement:
        last = self._placements.get(part.key)
        if last is None or last.layout != layout:
            last = self._placements[part.key] = _Placement(layout, is_readable(), has_moved=last is not None)
        return last


class PartRunner(NamedTuple):
    """For one call of the network."""

    entry: Entry
    engine: LoadedEngine
    kernels: KernelOptions
    done: Comparisons
    checkpoint: str
    memory: PartMemory
    device: torch.device
    dtype: torch.dtype
    is_tight: bool  # Memory is short, so none is held between two parts.
    insists: bool  # The engine runs even where it is slower.

    def run(self, part: Part, network: Network, given: PartCall, look: Callable[[], object]) -> Tensor:
        """`look` costs what it cost to find the part untouched. Raises `Refused` where the host must run it."""
        x, condition, size = given.operands
        case = part.key, size, x.shape, None if condition is None else condition.shape
        decision, result = self.memory.decisions.get(case), None
        if decision is None or decision.grounds != self._grounds(network) or time.monotonic() >= decision.until:
            decision, result = self._decide(part, network, given, look)
            self.memory.decisions[case] = decision
        if isinstance(decision.way, Reason):
            raise Refused(decision.way)
        return self._on_engine(part, network, given.operands, decision.way) if result is None else result

    def _grounds(self, network: Network) -> object:
        """All that a decision depends on, beside the part and the sizes."""
        own = self.engine, self.kernels, self.checkpoint, self.dtype, self.is_tight, self.insists
        return network.inspection, network.layout, own, len(self.done.failed), len(self.done.precise)

    def _decide(
        self, part: Part, network: Network, given: PartCall, look: Callable[[], object]
    ) -> tuple[_Decision, Tensor | None]:
        """Compares and times the part where that is due. A comparison gives the result on the way."""
        inputs = {SAMPLE: given.operands.x}
        inputs |= {} if given.operands.condition is None else {_CONDITION: given.operands.condition}
        call = Call(network, network.architecture, inputs, lambda inputs: given.forward(_operands(given, inputs)))
        placement = self.memory.placement(part, network.layout, partial(self._is_readable, network))
        copies = bool(network.inspection.derivations) or not placement.is_readable
        if copies and part.inner:
            raise Refused(Reason(Why.NO_GPU, "Copies are made for its inner parts, one at a time."))
        as_graph = not (copies or self.is_tight or placement.has_moved)

        def way(precise: bool) -> _Way:
            return _Way(copies, as_graph, self.kernels._replace(precise=precise))

        def on_engine(call: Call, precise: bool) -> Tensor:
            return self._on_engine(part, network, _operands(given, call.inputs), way(precise))

        # Parts of one form run the same pieces, so at a new size one of them is compared and timed for all.
        form = self.engine.slice(part.key).form
        common = self.entry, network.inspection.revision, self.dtype
        sized = common, form, given.operands.size, *(value.shape for value in inputs.values())
        weighted = common, part.key, self.checkpoint
        raced = sized, copies, as_graph, self.kernels
        if failure := self.done.failed.get((sized, weighted)):
            raise Refused(failure)
        race, result = self.done.standing_race(raced, time.monotonic()), None
        if race and race.loss:
            return _Decision(self._grounds(network), race.loss, race.until), None
        if sized not in self.done.passed:
            self._require_cover(part, given.operands)
        if not self.done.passed.issuperset((sized, weighted)) or self.done.have_failed(weighted):
            result = self._compare(part, call, on_engine, (sized, weighted))
        chosen = way(self._is_precise(weighted))
        if not (race or self.insists):
            with torch.no_grad():
                times = race_in_a_row(lambda: (look(), self._on_engine(part, network, given.operands, chosen)), call)
            race = self.done.note_race(raced, part.kind.name, times, self.device)
        loss, until = race or Race()
        return _Decision(self._grounds(network), loss or chosen, until), result

    def _require_cover(self, part: Part, operands: Operands) -> None:
        """It comes before a comparison, which would run the host's module in vain."""
        program = self.engine.slice(part.key)
        try:
            for batch in batches(self._feed(part, operands), _most_rows(program)):
                program.check_shapes({name: tuple(value.shape) for name, value in batch.items()})
        except ProfileError:
            raise Refused(Reason(Why.NOT_COVERED, f"A {part.kind.name} gets a size outside its ranges.")) from None

    def _feed(self, part: Part, operands: Operands) -> Feed:
        inputs = self.engine.slice(part.key).inputs
        feed = part.kind.feed(operands, [spec.max for spec in inputs.values()])
        if feed is None or len(feed) != len(inputs) or not all(value.ndim for value in feed):
            raise unusable(f"tensors of unusual shapes in a {part.kind.name}")
        return dict(zip(inputs, feed, strict=True))

    def _compare(
        self, part: Part, call: Call, on_engine: Callable[..., Tensor], keys: tuple[object, object]
    ) -> Tensor | None:
        """Weights that have failed once are compared at every size."""
        if keys in self.done.passed:
            return None
        with torch.no_grad():
            comparison = compare(on_engine, call, self._is_precise(keys[1]))
        self.done.count += 1
        if not comparison.passed:
            detail = f"Its {part.kind.name} {part.key} is off by {comparison.error:.3g}."
            self.done.failed[keys] = reason = Reason(Why.WRONG, detail)
            raise Refused(reason)
        if comparison.precise:
            self.done.precise.add(keys[1])
        self.done.passed.update((*keys, keys))
        assert isinstance(comparison.on_engine, Tensor)
        return comparison.on_engine

    def _is_precise(self, weighted: object) -> bool:
        return self.kernels.precise or weighted in self.done.precise

    def _is_readable(self, network: Network) -> bool:
        dtype, is_reference = self._engines_dtype, self.entry.toolchain.runner == REFERENCE
        return all(
            weight.device == self.device and (weight.dtype == dtype if is_reference else is_plain(weight, dtype))
            for weight in network.tensors()
        )

    @property
    def _engines_dtype(self) -> torch.dtype:
        return getattr(torch, self.entry.toolchain.dtype)

    def _on_engine(self, part: Part, network: Network, operands: Operands, way: _Way) -> Tensor:
        """Copies are made at each call, as the host makes its own, so none can be stale."""
        program = self.engine.slice(part.key)
        weights = Binding({key: self._placed(network, key) for key in program.weights}) if way.copies else network
        try:
            (result,) = run_by_rows(
                lambda feed: [self.engine.run_slice(part.key, feed, weights, way.as_graph, way.kernels)],
                self._feed(part, operands),
                _most_rows(program),
            )
        finally:
            if self.is_tight:
                self.engine.release_memory()
        if (result.device, result.dtype) != (self.device, self.dtype):
            result = result.to(self.device, self.dtype)
        if not part.kind.bias:
            return result.permute(0, 3, 1, 2).contiguous()  # A patch may well call `view` on it.
        bias = f"{part.key}.{part.kind.bias}"
        return result.add_(self._placed(network, bias) if way.copies else network[bias])

    def _placed(self, network: Network, key: str) -> Tensor:
        """It crosses the bus in the type in which it is stored. Only a copy to the CPU must be waited for."""
        dtype = self._engines_dtype
        weight = network.value(key).to(self.device, non_blocking=self.device.type == "cuda").to(dtype)
        return weight if is_plain(weight, dtype) else weight.clone(memory_format=torch.contiguous_format)


def _most_rows(program: Program) -> int:
    return next(iter(program.inputs.values())).max[0]


def _operands(given: PartCall, inputs: Inputs) -> Operands:
    return given.operands._replace(x=inputs[SAMPLE], condition=inputs.get(_CONDITION))
