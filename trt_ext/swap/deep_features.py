"""Keeps a UNet's deep features from one step for the next ones (Ma et al., DeepCache, arXiv:2312.00858)."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..engines.program import Program
from ..engines.shallow import Parts
from .call import PROMPT, TIMESTEPS, Call
from .step_caching import StepCaching

Outputs = Callable[[Program, dict[str, Tensor]], list[Tensor]]  # runs a part of the engine, given more inputs


class _Kept(NamedTuple):
    step: int
    conditions: object
    prompt: list[Tensor]
    features: list[Tensor]


class DeepFeatures(threading.local):
    """A step is a run of calls at one timestep. A call gets the features of the call at its place in an earlier step,
    and only if that had the same engine, shape, weights and prompt. So the halves of a split guidance batch, the tiles
    of a tiled picture and the two evaluations of a second-order sampler each keep their own, and so does each thread.
    """

    def __init__(self, setting: StepCaching) -> None:
        self._setting = setting
        self.start_pass()

    @property
    def is_on(self) -> bool:
        return self._setting.interval > 1

    def start_pass(self) -> None:
        self._kept: dict[int, _Kept] = {}  # by the call's place in its step
        self._timestep, self._step, self._place = float("inf"), 0, 0

    def advance(self, call: Call) -> None:
        """Counts a call, also one that PyTorch will make. It waits for the GPU."""
        timestep = float(call.inputs[TIMESTEPS].flatten()[0])
        if timestep > self._timestep:  # another pass, or a sampler that adds noise again
            self.clear()
        if timestep == self._timestep:
            self._place += 1
        else:
            self._timestep, self._step, self._place = timestep, self._step + 1, 0

    def take_back(self) -> None:
        """The call that was counted last will be made again."""
        self._place -= 1

    def clear(self) -> None:
        """It may come in the middle of a step, whose later calls keep their places."""
        self._kept = {}

    def reuse(self, call: Call, conditions: object, parts: Parts, outputs: Outputs) -> Tensor | None:
        """The result of a cached step, or None where a whole one is due."""
        kept = self._kept.get(self._place)
        if kept is None or kept.conditions != conditions:
            return None
        is_due = self._step - kept.step >= self._setting.interval or not self._setting.covers(self._timestep)
        if is_due or not all(map(torch.equal, kept.prompt, _prompt(call))):
            return None
        return shallow_step(parts, kept.features, outputs)

    def keep(self, call: Call, conditions: object, features: list[Tensor]) -> None:
        self._kept[self._place] = _Kept(self._step, conditions, [each.clone() for each in _prompt(call)], features)


def shallow_step(parts: Parts, features: list[Tensor], outputs: Outputs) -> Tensor:
    return outputs(parts.taking, dict(zip(parts.deep, features, strict=True)))[0]


def _prompt(call: Call) -> list[Tensor]:
    return [call.inputs[name] for name in (PROMPT, "y") if name in call.inputs]
