"""An engine's pieces on TensorRT, with one context each for all shapes.

TensorRT keeps some MiB of RAM for each context that it has ever made, and takes long to make one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property

import torch

from ..errors import BindError, RunError
from ..runtime.flavours import flavour
from . import memory
from .plans import Context
from .program import Sizes, Step, torch_type
from .schedule import Shaped

_LEAST_SCRATCH_BYTES = 2**16  # A Resize says that it needs none, and then refuses to run without.
_DEFAULT_STREAM = 1  # cudaStreamLegacy. Given its other name, 0, TensorRT waits for the GPU.


class TensorRtPieces:
    def __init__(self, device: torch.device, context_of: Callable[[int], Context]) -> None:
        """`context_of` is asked for each piece at its first use."""
        self.device, self._context_of = device, context_of
        self.changes, self.changed_at = 0, dict[int, int]()
        self._contexts: dict[int, Context] = {}
        self._shaped: dict[int, tuple[Mapping[str, Sizes], Shaped]] = {}  # what each context is set to
        self._scratch: dict[int, tuple[int, int, int]] = {}  # likewise, and as of which change

    def context(self, piece: int) -> Context:
        if piece not in self._contexts:
            self._contexts[piece] = self._context_of(piece)
        return self._contexts[piece]

    def reshape(self, step: Step, inputs: Mapping[str, Sizes]) -> Shaped:
        known = self._shaped.pop(step.piece, None)  # A failure leaves the context set to neither.
        if known is None or known[0] != inputs:
            self.changes = self.changed_at[step.piece] = self.changes + 1
            known = inputs, self._set_shapes(step, inputs)
        self._shaped[step.piece] = known
        return known[1]

    def use_scratch(self, piece: int, address: int, size: int) -> None:
        if self._shaped[piece][1].scratch_bytes == _LEAST_SCRATCH_BYTES:
            address, size = self._least_scratch.data_ptr(), _LEAST_SCRATCH_BYTES
        if self._scratch.get(piece) != (scratch := (address, size, self.changed_at[piece])):
            _said()
            self._contexts[piece].use_scratch(address, size, f"the scratch memory of piece {piece}")
            self._scratch[piece] = scratch

    def run(self, step: Step, address_of: Callable[[str], int]) -> None:
        context = self._contexts[step.piece].execution
        for local, name in step.names.items():
            if not context.set_tensor_address(local, address_of(name)):
                raise BindError(f"TensorRT refused the memory of {name}{_said()}. Rebuild the engine.")
        _said()
        succeeded = context.execute_async_v3(memory.current_stream(self.device) or _DEFAULT_STREAM)
        if (problem := _said()) or not succeeded:  # On Turing it can log a kernel's failure and still report success.
            raise RunError(f"TensorRT failed in piece {step.piece}{problem}. Free some VRAM, or restart.")

    @cached_property
    def _least_scratch(self) -> torch.Tensor:
        """A Resize copies its sizes there. In the workspace, that would void its CUDA graph after each pass."""
        return memory.scratch(_LEAST_SCRATCH_BYTES, self.device)

    def _set_shapes(self, step: Step, inputs: Mapping[str, Sizes]) -> Shaped:
        plan, context = self.context(step.piece).plan, self.context(step.piece).execution
        for local, shape in inputs.items():
            if not context.set_input_shape(local, shape):
                raise BindError(f"TensorRT refused shape {shape} for {step.names[local]}{_said()}. Check it.")
        _said()
        size = context.update_device_memory_size_for_shapes()  # 0 both for "none needed" and for a failure
        if problem := _said():
            raise BindError(f"The shapes {list(inputs.values())} do not fit together{problem}. Check them.")
        outputs = {
            local: (tuple(context.get_tensor_shape(local)), torch_type(plan.get_tensor_dtype(local)))
            for local in step.names
            if plan.get_tensor_mode(local).name == "OUTPUT"
        }
        return Shaped(outputs, max(int(size), _LEAST_SCRATCH_BYTES))


def _said() -> str:
    return flavour().logger.said()
