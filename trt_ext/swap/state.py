"""What a pass keeps for one of its networks, and lends to the swap with each call."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from .deep_features import DeepFeatures
from .outcome import Need
from .reasons import Reason
from .step_caching import StepCaching
from .weights import Weights


class Options(NamedTuple):
    waits: bool = False  # a call that no engine of today's graph covers waits for one to be built
    baked: bool = False  # only a baked engine ends the wait
    insist: bool = False  # an engine that passed its check is used even where it is slower
    fp8: bool = False
    tensorrt_only: bool = False  # no other library's kernel runs, which shows what TensorRT alone does
    caching: StepCaching = StepCaching()


@dataclass
class PassState:
    options: Options
    weights: Weights
    deep: DeepFeatures
    builds: dict[Need, Reason | None] = field(default_factory=dict)  # those not to wait for, with why they failed
    is_tight: bool | None = None  # the card's free memory is asked for once a pass

    def release(self) -> None:
        """Frees the copies of weights, and this thread's deep features."""
        self.weights.release()
        self.deep.clear()
        self.is_tight = None
