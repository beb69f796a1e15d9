"""Runs a call on the engine that was chosen for it, with the weights in the form that this engine takes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from ..engines.archive import EngineFile
from ..engines.binding import Binding
from ..engines.cache import EngineCache, Entry
from ..engines.loaded import LoadedEngine, Runner, open_runner
from ..engines.profile import Shape
from ..engines.program import Program
from ..engines.shallow import Parts, parts_of
from ..engines.torch_kernels import KernelOptions
from ..errors import DamagedError
from .call import SAMPLE, Call, Result, is_finite, relative_error
from .comparison import tolerance_of
from .deep_features import shallow_step
from .fp8 import Calibrations
from .reasons import Reason, Refused, Why
from .rows import run_by_rows
from .state import PassState
from .weights import room_for

_KEPT_ENGINES = 16  # each combination of features has one


class Execution:
    def __init__(self, cache: EngineCache) -> None:
        self.engines: dict[Entry, LoadedEngine] = {}  # the longest unused comes first
        self._cache, self._calibrations = cache, Calibrations()
        self._parts: dict[tuple[Entry, Shape], Parts] = {}  # those that were seen to give what the whole engine gives

    def whole(self, entry: Entry, state: PassState, call: Call, kernels: KernelOptions) -> Result:
        return call.answer(self._outputs(entry, state, call, kernels, None, {}))

    def with_step_caching(
        self, entry: Entry, state: PassState, call: Call, kernels: KernelOptions
    ) -> tuple[Result, bool]:
        """The result, and whether it came from an earlier step's deep features."""
        assert call.model.deep_features_join
        self.weights_for(entry, state, call)  # a refusal must come before the engine is loaded
        state.weights.follow_all(call.network)
        key, outputs = (entry, call.shape), partial(self._outputs, entry, state, call, kernels)
        program, join = self.engine(entry, call.device).program, call.model.deep_features_join(call.design)
        parts, conditions = self._parts.get(key) or parts_of(program, join), (key, state.weights.changes)
        if (result := state.deep.reuse(call, conditions, parts, outputs)) is not None:
            return call.answer([result]), True
        result, *features = outputs(parts.giving, {})
        if key not in self._parts and is_finite(result):
            if relative_error(shallow_step(parts, features, outputs), result) > tolerance_of(call):
                raise Refused(Reason(Why.WRONG, f"A cached step of engine {entry.id} differs from a whole one."))
            self._parts[key] = parts
        state.deep.keep(call, conditions, features)
        return call.answer([result]), False

    def weights_for(self, entry: Entry, state: PassState, call: Call) -> Binding:
        """Raises `Refused` where they cannot be had."""
        if entry.features.fp8:
            return state.weights.for_fp8_engine(call, self._calibrations)
        return Binding({}) if entry.fingerprint else state.weights.for_shared_engine(call)

    def release_memory(self) -> None:
        for engine in self.engines.values():
            engine.release_memory()

    def unload(self, unwanted: Callable[[Entry], bool]) -> None:
        for entry in list(filter(unwanted, self.engines)):
            self.engines.pop(entry).close()

    def _outputs(
        self,
        entry: Entry,
        state: PassState,
        call: Call,
        kernels: KernelOptions,
        part: Program | None,
        more: dict[str, Tensor],
    ) -> list[Tensor]:
        weights = self.weights_for(entry, state, call)
        engine = self.engine(entry, call.device)
        run = partial(engine.run, weights=weights, as_graph=call.model.replays, part=part, kernels=kernels)
        outputs = run_by_rows(
            lambda feed: list(run(feed).values()), call.feed() | more, engine.program.inputs[SAMPLE].max[0]
        )
        if state.is_tight_for(call):  # Torch's own allocator mostly gives that block back, so the graph stays valid.
            engine.release_memory()
        return outputs

    def engine(self, entry: Entry, device: torch.device) -> LoadedEngine:
        engine = self.engines.pop(entry, None)
        if engine is None:
            if entry.fingerprint and not room_for(entry.bytes, device):
                raise Refused(Reason(Why.NO_MEMORY, f"Engine {entry.id} takes {entry.bytes / 2**30:.1f} GiB."))
            if len(self.engines) >= _KEPT_ENGINES:
                self.engines.pop(next(iter(self.engines))).close()
            engine = LoadedEngine(partial(_load, self._cache, entry, device))
        self.engines[entry] = engine
        return engine


def _load(cache: EngineCache, entry: Entry, device: torch.device) -> Runner:
    try:
        return open_runner(EngineFile(entry.path), device, keeps_buffers=False)
    except DamagedError:
        cache.damaged.add(entry)
        raise
