"""What a pass keeps for one of its networks, and lends to the swap with each call."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ..engines import memory
from .blocks.fp8 import Scales
from .call import Call
from .deep_features import DeepFeatures
from .outcome import Need, Outcome
from .part_runner import PartMemory
from .parts import Parts
from .reasons import Reason
from .step_caching import StepCaching
from .weights import FOLLOWED_CHANGES, Weights

# Before each step a Forge wants up to so much free for each latent pixel, and it warns of less than the second in all.
_HOSTS_BYTES_A_PIXEL, _HOSTS_LEAST_BYTES = 56 * 2**10, 1536 * 2**20
_PARTS_BYTES_A_PIXEL = 8 * 2**10  # of workspace


class Options(NamedTuple):
    waits: bool = False  # a call that no engine of today's graph covers waits for one to be built
    baked: bool = False  # only a baked engine ends the wait
    insist: bool = False  # an engine that passed its check is used even where it is slower
    fp8: bool = False
    tensorrt_only: bool = False  # no other library's kernel runs, which shows what TensorRT alone does
    caching: StepCaching = StepCaching()


@dataclass
class Division:
    """What a pass knows of a network that it runs block by block."""

    parts: Parts | None  # None for a transformer, and for a network of an unknown kind
    mark: object  # the host's, for the weights that `checkpoint` tells from others
    checkpoint: str | None = None
    is_precise: bool = False  # The whole network needs kernels that accumulate in fp32 for these weights.
    memory: PartMemory = field(default_factory=PartMemory)
    failure: Reason | None = None  # It holds for the rest of the pass.
    _changes: int = 0

    def follow(self, mark: object) -> None:
        """New weights are compared with PyTorch anew, unless they keep changing within the pass."""
        if mark != self.mark:
            self.mark, self._changes = mark, self._changes + 1
            if self._changes <= FOLLOWED_CHANGES:
                self.checkpoint = None


@dataclass
class PassState:
    options: Options
    weights: Weights
    deep: DeepFeatures
    builds: dict[Need, Reason | None] = field(default_factory=dict)  # those not to wait for, with why they failed
    division: Division | None = None  # It is found at the pass's first call that runs block by block.
    fp8_scales: Scales = field(default_factory=dict)  # of a transformer's weights
    awaiting_build: Outcome | None = None  # that of every call, once one has found no engine of any use
    _free_bytes: int | None = None

    def is_tight_for(self, call: Call, by_parts: bool = False) -> bool:
        """Whether memory that we hold between calls could make the host split its batches, or run out.

        The card's free memory is asked for once a pass: after a whole call, but before the parts' workspace is taken.
        """
        if call.device.type != "cuda":
            return False
        if self._free_bytes is None:
            self._free_bytes = memory.free_bytes(call.device)
        pixels = call.shape.batch * call.shape.height * call.shape.width
        to_be_taken = _PARTS_BYTES_A_PIXEL * pixels if by_parts else 0
        return self._free_bytes - to_be_taken < max(_HOSTS_BYTES_A_PIXEL * pixels, _HOSTS_LEAST_BYTES)

    def release(self) -> None:
        """Frees the copies of weights, and this thread's deep features."""
        self.weights.release()
        self.deep.clear()
        self.fp8_scales.clear()
        self._free_bytes = None
