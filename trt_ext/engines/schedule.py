"""A program at one set of input shapes: where each tensor lies, and which kernel runs each step. Needs no GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ..graph.nodes import ATTENTION
from . import memory, torch_kernels
from .choices import TENSORRT, Choices, case_of
from .contest import Stopwatch, Work, attempt, compete
from .program import ITEM_BYTES, Program, Sizes, Step
from .torch_kernels import Kernel, KernelOptions

_SCRATCH = ""  # the memory that TensorRT uses within a piece; no tensor has this name


class Shaped(NamedTuple):
    """What a piece gives and needs for the shapes of its inputs."""

    outputs: dict[str, tuple[Sizes, str]]  # the shape and type of each
    scratch_bytes: int


class Pieces(Protocol):
    """An engine's pieces. Each serves every shape, one after the other."""

    changes: int  # how often one of them has been given other shapes

    def reshape(self, step: Step, inputs: Mapping[str, Sizes]) -> Shaped: ...

    def use_scratch(self, piece: int, address: int, size: int) -> None: ...

    def run(self, step: Step, address_of: Callable[[str], int]) -> None: ...


class _Slot(NamedTuple):
    """A tensor's part of the workspace."""

    offset: int
    shape: Sizes
    dtype: str


class _Places:
    """Where the tensors of one run lie."""

    def __init__(self, block: Tensor, slots: Mapping[str, _Slot], outside: dict[str, Tensor]) -> None:
        self.outside = outside  # gains the results that PyTorch's kernels put in memory of their own
        self._block, self._base, self._slots = block, block.data_ptr(), slots
        self._views: dict[_Slot, Tensor] = {}

    def address(self, name: str) -> int:
        return self.outside[name].data_ptr() if name in self.outside else self._base + self._slots[name].offset

    def tensor(self, name: str) -> Tensor:
        if name in self.outside:
            return self.outside[name]
        if (slot := self._slots[name]) not in self._views:
            self._views[slot] = memory.typed_view(self._block, getattr(torch, slot.dtype), slot.shape, slot.offset)
        return self._views[slot]


class Schedule:
    def __init__(
        self,
        program: Program,
        pieces: Pieces,
        shapes: Mapping[str, Sizes],
        choices: Choices,
        options: KernelOptions,
        holds_ends: bool,
    ) -> None:
        """With `holds_ends`, the program's inputs and outputs lie in the workspace too."""
        self._program, self._pieces, self._choices, self._options = program, pieces, choices, options
        self._inputs: dict[int, tuple[Step, dict[str, Sizes]]] = {}  # by piece, which has the same shapes at each use
        self._kernels: dict[int, Kernel | None] = {}  # by piece; None stands for the piece itself
        ends = program.inputs | program.outputs
        tensors = {name: (shapes[name], spec.dtype) for name, spec in program.inputs.items()}
        lifetimes: dict[str, tuple[int, int]] = {}
        shaped: dict[int, Shaped] = {}
        for index, step in enumerate(program.steps):
            if step.piece not in shaped:
                given = {local: tensors[name][0] for local, name in step.names.items() if name in tensors}
                self._inputs[step.piece], shaped[step.piece] = (step, given), pieces.reshape(step, given)
            for local, kind in shaped[step.piece].outputs.items():
                tensors[name := step.names[local]] = kind
                if name not in ends:
                    lifetimes[name] = index, program.last_use[name]
        self.ends = {name: (tensors[name][0], spec.dtype) for name, spec in ends.items()}
        self._scratch_bytes = max(each.scratch_bytes for each in shaped.values())
        tensors |= {**self.ends, _SCRATCH: ((self._scratch_bytes,), "uint8")}
        lifetimes |= dict.fromkeys([_SCRATCH, *(ends if holds_ends else ())], (0, len(program.steps)))
        sizes = {name: math.prod(tensors[name][0]) * ITEM_BYTES[tensors[name][1]] for name in lifetimes}
        offsets, self.bytes = memory.lay_out(sizes, lifetimes)
        self._slots = {name: _Slot(offset, *tensors[name]) for name, offset in offsets.items()}

    def ends_in(self, block: Tensor) -> dict[str, Tensor]:
        places = _Places(block, self._slots, {})
        return {name: places.tensor(name) for name in self.ends}

    def run(self, block: Tensor, placed: Mapping[str, Tensor], stopwatch: Stopwatch) -> None:
        """Starts all steps. `placed` has the weights, inputs and outputs. Only the first run may time kernels."""
        places, program = _Places(block, self._slots, dict(placed)), self._program
        for piece, (step, given) in self._inputs.items():
            self._pieces.reshape(step, given)
            self._pieces.use_scratch(piece, places.address(_SCRATCH), self._scratch_bytes)
        for step, finished in zip(program.steps, program.last_used_by, strict=True):
            if step.kernel and step.piece not in self._kernels:
                self._kernels[step.piece] = self._choose(step, places, stopwatch)
            if kernel := self._kernels.get(step.piece):
                name, *_ = operands = _operands(step)
                result = kernel(*map(places.tensor, operands))
                places.outside[name] = places.tensor(name).copy_(result) if name in program.outputs else result
            else:
                self._pieces.run(step, places.address)
            for name in finished:
                places.outside.pop(name, None)

    def _choose(self, step: Step, places: _Places, stopwatch: Stopwatch) -> Kernel | None:
        """The first in its class's ranking that takes these very sizes."""
        kernels = torch_kernels.candidates(step.kernel, self._options)
        if not kernels:
            return None
        out, *operands = map(places.tensor, _operands(step))

        def on_plan() -> Tensor:
            self._pieces.run(step, places.address)
            return out

        works: dict[str, Work] = {name: partial(kernel, out, *operands) for name, kernel in kernels.items()}
        if torch_kernels.is_precise_on_tensorrt(step.kernel) or not self._options.precise:
            works[TENSORRT] = on_plan
        ranking = list(works)
        if len(works) > 1:
            inputs = list(self._inputs[step.piece][1].values())
            weight = tuple(operands[-1].shape) if len(operands) > len(inputs) else ()
            case = case_of(step.kernel, inputs, weight, [f"torch {torch.__version__}", *works])
            if (known := self._choices.get(case)) is None:
                known, was_disturbed = compete(works, stopwatch, always_recorded=step.kernel.startswith(ATTENTION))
                if known:
                    self._choices.put(case, known, for_good=not was_disturbed)
            ranking = known
        winners = (name for name in ranking if name == TENSORRT or attempt(name, works[name]) is not None)
        return kernels.get(next(winners, TENSORRT))


def _operands(step: Step) -> list[str]:
    """A kernel's result, its inputs in their order, and any weight."""
    return [step.names[local] for local in sorted(step.names, key=lambda name: (not name.startswith("value"), name))]
