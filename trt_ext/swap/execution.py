"""Runs a call on the engine that was chosen for it, with the weights in the form that this engine takes."""

from __future__ import annotations

from functools import partial

from torch import Tensor

from ..engines.binding import Binding
from ..engines.cache import Entry
from ..engines.program import Program
from .call import Call, Result, computing_dtype
from .check import AnyCall
from .deep_features import DeepFeatures
from .loaded import LoadedEngines
from .reasons import Reason, Refused
from .weights import HostWeights, Network, is_tight


class Execution:
    def __init__(self, engines: LoadedEngines, weights: HostWeights) -> None:
        self._engines, self._weights = engines, weights
        self._tight: bool | None = None  # asked once a pass

    def whole(self, host: Network, entry: Entry, call: AnyCall) -> Result:
        return _answer(call, self._outputs(host, entry, call, None, {}))

    def with_step_caching(self, host: Network, entry: Entry, call: AnyCall, deep: DeepFeatures) -> Result:
        self.weights_for(host, entry, call)  # a refusal must come before the engine is loaded
        program = self._engines.use(entry, call.sample.device).program
        return _answer(call, [deep.run(call, host, entry, program, partial(self._outputs, host, entry, call))])

    def weights_for(self, host: Network, entry: Entry, call: AnyCall) -> Binding:
        """Raises `Refused` where they cannot be had."""
        if entry.features.fp8 and isinstance(call, Call):
            weights = self._weights.for_fp8_engine(host, call)
        else:
            weights = Binding({}) if entry.fingerprint else self._weights.for_shared_engine(host, call)
        if isinstance(weights, Reason):
            raise Refused(weights)
        return weights

    def release_memory(self) -> None:
        self._weights.release()
        self._tight = None
        for engine in self._engines.values():
            engine.release_memory()

    def _outputs(
        self, host: Network, entry: Entry, call: AnyCall, part: Program | None, more: dict[str, Tensor]
    ) -> list[Tensor]:
        weights = self.weights_for(host, entry, call)
        engine = self._engines.use(entry, call.sample.device)
        results = engine.outputs_of(part or engine.program, call.inputs | more, weights)
        if self._tight is None:
            self._tight = is_tight(engine.device)
        if self._tight:  # torch mostly gives the same block back, so the CUDA graph stays valid
            engine.release_memory()
        return results


def _answer(call: AnyCall, outputs: list[Tensor]) -> Result:
    return call.answer([output.to(call.sample.device, computing_dtype(call.sample)) for output in outputs])
