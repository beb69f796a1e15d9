"""Keeps a UNet's deep features from one step for the next ones (Ma et al., DeepCache, arXiv:2312.00858)."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..engines.cache import Entry
from ..engines.profile import Shape
from ..engines.program import Program
from ..engines.shallow import Parts, parts_of
from .call import Call, relative_error
from .check import AnyCall, is_finite
from .reasons import Reason, Refused, Why
from .step_caching import StepCaching
from .weights import Network

_SHALLOW_BLOCKS = 2  # a cached step runs the first two input blocks and the last two output blocks

Outputs = Callable[[Program, dict[str, Tensor]], list[Tensor]]  # of a part of the engine, given more inputs


class _Kept(NamedTuple):
    step: int
    conditions: object
    prompt: list[Tensor]
    features: list[Tensor]


class DeepFeatures:
    """A step is a run of calls at one timestep. A call gets the features of the call at its place in an earlier step,
    and only if that had the same engine, shape and prompt. So the halves of a split guidance batch, the tiles of a
    tiled picture and the two evaluations of a second-order sampler each keep their own.
    """

    def __init__(self) -> None:
        self.setting = StepCaching()
        self.reused = self._reused_before = 0  # calls, since the start
        self._kept: dict[int, _Kept] = {}  # by the call's place in its step
        self._parts: dict[tuple[Entry, Shape], Parts] = {}  # those seen to give what the whole engine gives
        self._timestep, self._step, self._place = float("inf"), 0, 0

    @property
    def is_on(self) -> bool:
        return self.setting.interval > 1

    def begin(self, call: AnyCall) -> None:
        """For every call, also one that PyTorch will make. Waits for the GPU if step caching is on."""
        self._reused_before = self.reused
        if not (self.is_on and isinstance(call, Call)):
            return
        timestep = float(call.timesteps[0])
        if timestep > self._timestep:  # another pass, or a sampler that adds noise again
            self.clear()
        if timestep == self._timestep:
            self._place += 1
        else:
            self._timestep, self._step, self._place = timestep, self._step + 1, 0

    def run(self, call: AnyCall, host: Network, entry: Entry, program: Program, outputs: Outputs) -> Tensor:
        assert isinstance(call, Call)
        key = entry, call.shape
        join = host.architecture.decoder[-_SHALLOW_BLOCKS][0]
        parts = self._parts.get(key) or parts_of(program, f"{join.key}.in_layers.0.weight")

        def shallow(features: list[Tensor]) -> Tensor:
            return outputs(parts.taking, dict(zip(parts.deep, features, strict=True)))[0]

        kept, conditions = self._kept.get(self._place), (key, host.inspection)
        if kept and kept.conditions == conditions and self._is_fresh(kept, call):
            self.reused += 1
            return shallow(kept.features)
        result, *features = outputs(parts.giving, {})
        if key not in self._parts and is_finite(result):
            if relative_error(shallow(features), result) > call.tolerance:
                raise Refused(Reason(Why.WRONG, f"A cached step of engine {entry.id} differs from a whole one."))
            self._parts[key] = parts
        self._kept[self._place] = _Kept(self._step, conditions, [each.clone() for each in _prompt(call)], features)
        return result

    def take_back(self) -> None:
        """The call that has begun will be made again, on a network that has changed."""
        self._kept, self._place, self.reused = {}, self._place - 1, self._reused_before

    def start_pass(self) -> None:
        self._kept, self._timestep = {}, float("inf")

    def clear(self) -> None:
        """May come in the middle of a step, whose later calls keep their places."""
        self._kept = {}

    def _is_fresh(self, kept: _Kept, call: Call) -> bool:
        is_due = self._step - kept.step >= self.setting.interval or not self.setting.covers(self._timestep)
        return not is_due and all(map(torch.equal, kept.prompt, _prompt(call)))


def _prompt(call: Call) -> list[Tensor]:
    return [call.context] if call.y is None else [call.context, call.y]
