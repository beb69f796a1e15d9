"""A program at one set of input shapes: where each tensor lies, and which kernel runs each step. Needs no GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache, partial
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

    device: torch.device
    changes: int  # how often one of them has been given other shapes
    changed_at: dict[int, int]  # that count, as of each one's last change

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

    def __init__(self, block: Tensor, slots: Mapping[str, _Slot], outside: Mapping[str, Tensor]) -> None:
        self.results: dict[str, Tensor] = {}  # those that kernels have put in memory of their own
        self._block, self._base, self._slots, self._outside = block, block.data_ptr(), slots, outside
        self._views: dict[_Slot, Tensor] = {}

    def address(self, name: str) -> int:
        own = self.results.get(name, self._outside.get(name))
        return self._base + self._slots[name].offset if own is None else own.data_ptr()

    def put(self, name: str, result: Tensor) -> None:
        if name not in self._outside:
            self.results[name] = result
        elif result is not self._outside[name]:
            self._outside[name].copy_(result)

    def tensor(self, name: str) -> Tensor:
        if (own := self.results.get(name, self._outside.get(name))) is not None:
            return own
        if (slot := self._slots[name]) not in self._views:
            self._views[slot] = memory.typed_view(self._block, getattr(torch, slot.dtype), slot.shape, slot.offset)
        return self._views[slot]


class _Case(NamedTuple):
    """One piece at these shapes. It has the same at each use."""

    step: Step  # its first
    operands: list[str]
    inputs: dict[str, Sizes]
    kernels: dict[str, Kernel]
    entrants: list[str]  # the names of those that compete, which may include TensorRT
    name: str  # of its class of shapes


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
        self._cases: dict[int, _Case] = {}
        self._kernels: dict[int, Kernel | None] = {}  # by piece; None stands for the piece itself
        # The pieces that may run on TensorRT. One that has to step in for a kernel has scratch memory of its own.
        self._on_tensorrt: dict[int, Tensor | None] = {}
        self._addresses: dict[str, int] = {}  # of each case's operands, as of the last run
        self._scratch_at = self._changes_seen = 0
        ends = program.inputs | program.outputs
        tensors = {name: (shapes[name], spec.dtype) for name, spec in program.inputs.items()}
        lifetimes: dict[str, tuple[int, int]] = {}
        shaped: dict[int, Shaped] = {}
        for index, step in enumerate(program.steps):
            if step.piece not in shaped:
                shaped[step.piece] = self._plan(step, program.operands[index], tensors)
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
        slot = cache(_Slot)  # Few differ, and each object that stays brings the next full garbage collection nearer.
        self._slots = {name: slot(offset, *tensors[name]) for name, offset in offsets.items()}

    @property
    def has_contests(self) -> bool:
        """Whether kernels have yet to be timed, for which they need a whole run's real operands."""
        open_cases = (case for piece, case in self._cases.items() if piece not in self._kernels)
        return any(len(case.entrants) > 1 and self._choices.get(case.name) is None for case in open_cases)

    def ends_in(self, block: Tensor) -> dict[str, Tensor]:
        places = _Places(block, self._slots, {})
        return {name: places.tensor(name) for name in self.ends}

    def run(self, block: Tensor, placed: Mapping[str, Tensor], stopwatch: Stopwatch, rehearses: bool = False) -> None:
        """Starts all steps. `placed` has the weights, inputs and outputs. Only the first run may time kernels.

        A rehearsal runs each piece once, on whatever lies in the workspace, and so does all that cannot be captured.
        """
        places, program = _Places(block, self._slots, placed), self._program
        self._scratch_at = places.address(_SCRATCH)
        self._addresses = {name: places.address(name) for case in self._cases.values() for name in case.operands}
        for piece in self._on_tensorrt:
            self._set_up(piece)
        steps: Iterable[tuple[Step, list[str], list[str]]]
        if rehearses:
            steps = ((case.step, case.operands, case.operands[:1]) for case in self._cases.values())
        else:
            steps = zip(program.steps, program.operands, program.last_used_by, strict=True)
        for step, operands, finished in steps:
            if step.kernel and step.piece not in self._kernels:
                self._kernels[step.piece] = self._choose(self._cases[step.piece], places, stopwatch)
            if kernel := self._kernels.get(step.piece):
                places.put(operands[0], kernel(*map(places.tensor, operands)))
            else:
                self._pieces.run(step, places.address)
            for name in finished:
                places.results.pop(name, None)
        self._changes_seen = self._pieces.changes

    @property
    def is_displaced(self) -> bool:
        """Whether one of its pieces has had other shapes since it last ran here."""
        pieces = self._pieces
        if pieces.changes != self._changes_seen:
            if any(pieces.changed_at[piece] > self._changes_seen for piece in self._on_tensorrt):
                return True
            self._changes_seen = pieces.changes
        return False

    def restore(self) -> None:
        """Makes the last run's CUDA graph right again, which must be for the same workspace and weights.

        A piece that computes with sizes, as a Resize does, reads them from its context's memory when it is replayed.
        Only a run outside a graph writes them there.
        """
        for piece in self._on_tensorrt:
            if self._pieces.changed_at[piece] > self._changes_seen:
                self._set_up(piece)
                self._pieces.run(self._cases[piece].step, self._addresses.__getitem__)
        self._changes_seen = self._pieces.changes

    def _plan(self, step: Step, operands: list[str], tensors: Mapping[str, tuple[Sizes, str]]) -> Shaped:
        """A piece that is known to lose is left alone, which spares its context and its scratch memory."""
        inputs = {local: tensors[name][0] for local, name in step.names.items() if name in tensors}
        kernels: dict[str, Kernel] = {}
        if step.kernel:
            kernels = torch_kernels.candidates(step.kernel, self._options, self._pieces.device, inputs["input_0"])
        competes = not kernels or torch_kernels.tensorrt_competes(step.kernel, self._options)
        entrants = [*kernels, *[TENSORRT] * competes]
        spec = self._program.weights.get(step.names.get("weight_0", ""))
        weight, conditions = spec.opt if spec else (), [f"torch {torch.__version__}", *entrants]
        name = case_of(step.kernel, list(inputs.values()), weight, conditions) if kernels else ""
        self._cases[step.piece] = _Case(step, operands, inputs, kernels, entrants, name)
        if not kernels or (competes and (self._choices.get(name) or [TENSORRT])[0] == TENSORRT):
            self._on_tensorrt[step.piece] = None
            return self._pieces.reshape(step, inputs)
        result = torch_kernels.result_of(step.kernel, *tensors[step.names["input_0"]], weight)
        return Shaped({local: result for local in step.names if local.startswith("value")}, 0)

    def _set_up(self, piece: int) -> None:
        case, own = self._cases[piece], self._on_tensorrt[piece]
        self._pieces.reshape(case.step, case.inputs)
        scratch = (self._scratch_at, self._scratch_bytes) if own is None else (own.data_ptr(), len(own))
        self._pieces.use_scratch(piece, *scratch)

    def _choose(self, case: _Case, places: _Places, stopwatch: Stopwatch) -> Kernel | None:
        """The first in its class's ranking that takes these very sizes."""
        step, (out, *operands) = case.step, map(places.tensor, case.operands)

        def on_plan() -> Tensor:
            self._pieces.run(step, places.address)
            return out

        works: dict[str, Work] = {name: partial(kernel, out, *operands) for name, kernel in case.kernels.items()}
        ranking = self._choices.get(case.name) if len(case.entrants) > 1 else case.entrants
        if ranking is None:
            entrants = {name: works.get(name, on_plan) for name in case.entrants}
            ranking, was_disturbed = compete(entrants, stopwatch, always_recorded=step.kernel.startswith(ATTENTION))
            if ranking:
                self._choices.put(case.name, ranking, for_good=not was_disturbed)
        ranking = ranking or case.entrants  # Operands that are not finite leave none.
        winners = (name for name in ranking if name == TENSORRT or attempt(name, works[name]) is not None)
        if kernel := case.kernels.get(next(winners, TENSORRT)):
            self._on_tensorrt.pop(step.piece, None)
        elif step.piece not in self._on_tensorrt:
            size = self._pieces.reshape(step, case.inputs).scratch_bytes
            self._on_tensorrt[step.piece] = memory.scratch(size, self._pieces.device)
            self._set_up(step.piece)
        return kernel
