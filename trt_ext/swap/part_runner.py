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
from .check import Comparisons
from .comparison import compare, race
from .network import Network
from .reasons import Reason, Refused, Why, unusable
from .rows import Feed, batches, run_by_rows
from .translator import PartCall

_CONDITION = "condition"


class _Placement(NamedTuple):
    layout: object
    is_readable: bool  # An engine can read the weights where they lie.
    has_moved: bool  # in this pass, so that a CUDA graph would be of no use


@dataclass
class Addresses:
    """Where each part's weights lay at its last call of this pass."""

    _last: dict[str, _Placement] = field(default_factory=dict)

    def of(self, part: Part, layout: object, is_readable: Callable[[], bool]) -> _Placement:
        last = self._last.get(part.key)
        if last is None or last.layout != layout:
            last = self._last[part.key] = _Placement(layout, is_readable(), has_moved=last is not None)
        return last


class PartRunner(NamedTuple):
    """For one call of the network."""

    entry: Entry
    engine: LoadedEngine
    kernels: KernelOptions
    done: Comparisons
    checkpoint: str
    addresses: Addresses
    is_tight: bool  # Memory is short, so none is held between two parts.
    insists: bool  # The engine runs even where it is slower.

    def run(self, part: Part, network: Network, given: PartCall, look: Callable[[], object]) -> Tensor:
        """`look` costs what it cost to find the part untouched. Raises `Refused` where the host must run it."""
        inputs = {SAMPLE: given.operands.x}
        inputs |= {} if given.operands.condition is None else {_CONDITION: given.operands.condition}
        call = Call(network, network.architecture, inputs, lambda inputs: given.forward(_operands(given, inputs)))
        placement = self.addresses.of(part, network.layout, partial(self._is_readable, call))
        copies = bool(network.inspection.derivations) or not placement.is_readable
        if copies and part.inner:
            raise Refused(Reason(Why.NO_GPU, "Copies are made for its inner parts, one at a time."))
        as_graph = not (copies or self.is_tight or placement.has_moved)
        on_engine = partial(self._on_engine, part, given, copies, as_graph)
        # Parts of one form run the same pieces, so at a new size one of them is compared and timed for all.
        form = self.engine.slice(part.key).form
        common = self.entry, network.inspection.revision, call.dtype
        sized = common, form, given.operands.size, *(value.shape for value in inputs.values())
        weighted = common, part.key, self.checkpoint
        raced = sized, copies, as_graph, self.kernels
        loss, until = self.done.part_races.get(raced, (None, 0.0))
        is_timed = time.monotonic() < until
        if refusal := self.done.failed.get((sized, weighted)) or (is_timed and loss):
            raise Refused(refusal)
        result = None
        if sized not in self.done.passed:
            self._require_cover(part, given.operands)
        if not self.done.passed.issuperset((sized, weighted)) or self.done.have_failed(weighted):
            result = self._compare(part, call, on_engine, (sized, weighted))
        engine = partial(on_engine, call, self._is_precise(weighted))
        if not (self.insists or is_timed):
            self._race(part, call, lambda: (look(), engine()), raced)
        return engine() if result is None else result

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

    def _race(self, part: Part, call: Call, on_engine: Callable[[], object], key: object) -> None:
        with torch.no_grad():
            times = race(on_engine, call)
        if loss := self.done.note_race(key, part.kind.name, times, call.device):
            raise Refused(loss)

    def _is_precise(self, weighted: object) -> bool:
        return self.kernels.precise or weighted in self.done.precise

    def _is_readable(self, call: Call) -> bool:
        network, dtype = call.network, self._dtype
        is_reference = self.entry.toolchain.runner == REFERENCE
        return all(
            weight.device == call.device and (weight.dtype == dtype if is_reference else is_plain(weight, dtype))
            for weight in network.tensors()
        )

    @property
    def _dtype(self) -> torch.dtype:
        return getattr(torch, self.entry.toolchain.dtype)

    def _on_engine(
        self, part: Part, given: PartCall, copies: bool, as_graph: bool, call: Call, precise: bool
    ) -> Tensor:
        """Copies are made at each call, as the host makes its own, so none can be stale."""
        program, network = self.engine.slice(part.key), call.network
        weights = Binding({key: self._placed(call, key) for key in program.weights}) if copies else network
        kernels = self.kernels._replace(precise=precise)
        try:
            (result,) = run_by_rows(
                lambda feed: [self.engine.run_slice(part.key, feed, weights, as_graph, kernels)],
                self._feed(part, _operands(given, call.inputs)),
                _most_rows(program),
            )
        finally:
            if self.is_tight:
                self.engine.release_memory()
        result = result.to(call.device, call.dtype)
        if part.kind.bias:
            return result + network.value(f"{part.key}.{part.kind.bias}").to(result, non_blocking=_is_safe(call))
        return result.permute(0, 3, 1, 2).contiguous()  # A patch may well call `view` on it.

    def _placed(self, call: Call, key: str) -> Tensor:
        """It crosses the bus in the type in which it is stored."""
        weight = call.network.value(key).to(call.device, non_blocking=_is_safe(call)).to(self._dtype)
        return weight if is_plain(weight, self._dtype) else weight.clone(memory_format=torch.contiguous_format)


def _most_rows(program: Program) -> int:
    return next(iter(program.inputs.values())).max[0]


def _is_safe(call: Call) -> bool:
    """Whether a copy to the call's device need not be waited for. One to the CPU must be."""
    return call.device.type == "cuda"


def _operands(given: PartCall, inputs: Inputs) -> Operands:
    return given.operands._replace(x=inputs[SAMPLE], condition=inputs.get(_CONDITION))
