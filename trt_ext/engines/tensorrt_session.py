"""Runs an engine's pieces at one set of input shapes, as one CUDA graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from ..errors import BindError, RunError
from ..runtime.flavours import flavour
from . import memory, torch_kernels
from .binding import Binding, is_plain
from .capture import BrokenCapture, Pool
from .plans import Context, Loader
from .program import Program, Sizes, Step, torch_type

_SCRATCH = ""  # the memory that TensorRT uses within a piece; no tensor has this name


class LoadedPlans(Protocol):
    """What all sessions of one engine share."""

    device: torch.device
    workspace: memory.Workspace
    loader: Loader
    plans: list[Any]
    program: Program
    choices: torch_kernels.Choices
    held: dict[str, Tensor]
    keeps_buffers: bool


class _Slot(NamedTuple):
    """A tensor's part of the workspace."""

    offset: int
    shape: Sizes
    dtype: str  # as PyTorch's kernels see it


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


class TensorRtSession:
    """The contexts, buffers and CUDA graph. `program` is the runner's, or a part of it."""

    def __init__(
        self,
        runner: LoadedPlans,
        program: Program,
        context_for: Callable[[int, Mapping[str, Sizes]], Context],
        shapes: Mapping[str, Sizes],
    ) -> None:
        """`context_for` gets a piece, and the shapes of its inputs."""
        self._runner, self._program = runner, program
        self._contexts: dict[int, Context] = {}
        self._graph: torch.cuda.CUDAGraph | None = None
        self._captured: tuple[int, object] | None = None
        self._pool: Pool | None = None
        self._has_run = False
        self._on_torch: dict[int, bool] = {}  # by piece
        self._shapes = dict(shapes)
        sizes, lifetimes, dtypes = {}, {}, {}
        scratch: dict[int, int] = {}
        for index, step in enumerate(program.steps):
            plan = runner.plans[step.piece]
            outputs = [name for name in step.names if plan.get_tensor_mode(name).name == "OUTPUT"]
            if step.piece not in scratch:  # a piece has the same shapes wherever it is used
                given = {local: self._shapes[name] for local, name in step.names.items() if name in self._shapes}
                self._contexts[step.piece] = context_for(step.piece, given)
                scratch[step.piece] = _set_shapes(self._contexts[step.piece].execution, step, given)
            for local in outputs:
                name, dtype = step.names[local], plan.get_tensor_dtype(local)
                self._shapes[name] = tuple(self._contexts[step.piece].execution.get_tensor_shape(local))
                if name not in program.outputs:
                    sizes[name] = math.prod(self._shapes[name]) * dtype.itemsize
                    lifetimes[name] = (index, program.last_use[name])
                dtypes[name] = torch_type(dtype)
        self._ends = {name: spec.dtype for name, spec in (program.inputs | program.outputs).items()}
        self.tensors: dict[str, Tensor] = {}  # the buffers for the inputs and outputs, where it keeps its own
        for name, dtype in self._ends.items():
            element = getattr(torch, dtype)
            if runner.keeps_buffers:
                self.tensors[name] = torch.empty(self._shapes[name], dtype=element, device=runner.device)
            else:
                sizes[name], dtypes[name] = math.prod(self._shapes[name]) * element.itemsize, dtype
                lifetimes[name] = (0, len(program.steps))
        self._scratch_size = sizes[_SCRATCH] = max(scratch.values())
        lifetimes[_SCRATCH] = (0, len(program.steps))
        offsets, self._size = memory.lay_out(sizes, lifetimes)
        self._slots = {
            name: _Slot(offset, self._shapes.get(name, ()), dtypes.get(name, "uint8"))
            for name, offset in offsets.items()
        }

    def run(self, inputs: Mapping[str, Tensor], weights: Binding, as_graph: bool) -> dict[str, Tensor]:
        runner, workspace = self._runner, self._runner.workspace
        with workspace.lock, torch.cuda.device(runner.device):
            block, caller = workspace.block(self._size), torch.cuda.current_stream(runner.device)
            buffers = self._buffers(block)
            with workspace.borrowed_by(caller):
                for name, value in inputs.items():
                    buffers[name].copy_(value)
                if as_graph and self._graph is not None and self._captured == (block.data_ptr(), weights.layout):
                    self._graph.replay()
                    self._captured = block.data_ptr(), weights.layout  # the same objects compare at once
                else:
                    with workspace.own_stream(caller):  # TensorRT would wait for the GPU on the default stream
                        self._launch(block, weights, as_graph)
                return {name: buffers[name].clone() for name in self._program.outputs}

    def _buffers(self, block: Tensor) -> dict[str, Tensor]:
        if self._runner.keeps_buffers:
            return self.tensors
        views = self._runner.workspace.views
        if self not in views:
            views[self] = dict(zip(self._ends, map(_Places(block, self._slots, {}).tensor, self._ends), strict=True))
        return views[self]

    def _launch(self, block: Tensor, weights: Binding, as_graph: bool) -> None:
        """Runs the steps one by one and, with `as_graph`, captures them for the next call."""
        self._graph = None
        placed = self._placed(weights) | self._buffers(block)
        if self._pool is None:
            memory.leave_room_for_driver(block.device)
        self._pool = pool = self._runner.workspace.pool()
        self._runner.workspace.pool_users.add(self)

        def enqueue() -> None:
            with torch.autocast("cuda", enabled=False):  # the caller's could change the type of a kernel's result
                self._enqueue(block, placed, pool)

        # This run may still compile kernels, which cannot be captured. The GPU works on it during the capture.
        enqueue()
        if not self._has_run:
            self._has_run = True
            self._runner.loader.save_kernels()
            self._runner.choices.save()
        if as_graph:
            with suppress(BrokenCapture):  # the run above has given the result, and the next call captures again
                self._graph, self._captured = pool.capture(enqueue), (block.data_ptr(), weights.layout)

    def _placed(self, weights: Binding) -> dict[str, Tensor]:
        """The weights, which lie outside the workspace."""
        runner = self._runner
        for key, spec in runner.program.weights.items():
            weight = weights[key]
            if weight.device != runner.device or not is_plain(weight, getattr(torch, spec.dtype)):
                raise BindError(
                    f"The weight {key} ({weight.dtype} on {weight.device}) cannot be read in place. "
                    f"Give a contiguous {spec.dtype} tensor of its own on {runner.device}."
                )
        return {**{key: weights[key] for key in runner.program.weights}, **runner.held}

    def _enqueue(self, block: Tensor, placed: Mapping[str, Tensor], pool: Pool) -> None:
        places = _Places(block, self._slots, dict(placed))
        for context in self._contexts.values():
            context.execution.set_device_memory(places.address(_SCRATCH), self._scratch_size)
        for index, step in enumerate(self._program.steps):
            if self._prefers_torch(step, places, pool):
                result, *operands = _kernel_operands(step)
                places.outside[result] = torch_kernels.run(
                    step.kernel, places.tensor(result), *map(places.tensor, operands)
                )
            else:
                self._on_plan(step, places)
            for name in step.names.values():
                if self._program.last_use[name] == index:
                    places.outside.pop(name, None)

    def _prefers_torch(self, step: Step, places: _Places, pool: Pool) -> bool:
        if step.kernel and step.piece not in self._on_torch:
            out, *operands = map(places.tensor, _kernel_operands(step))
            case = " ".join([step.kernel, *(str(tuple(operand.shape)) for operand in operands)])
            plan, on_torch = (
                partial(self._on_plan, step, places),
                partial(torch_kernels.run, step.kernel, out, *operands),
            )
            self._on_torch[step.piece] = self._runner.choices.prefers_torch(case, plan, on_torch, pool)
        return self._on_torch.get(step.piece, False)

    def _on_plan(self, step: Step, places: _Places) -> None:
        context = self._contexts[step.piece].execution
        for local, name in step.names.items():
            if not context.set_tensor_address(local, places.address(name)):
                raise BindError(f"TensorRT refused the memory of {name}{_said()}. Rebuild the engine.")
        _said()
        succeeded = context.execute_async_v3(torch.cuda.current_stream().cuda_stream)
        if (problem := _said()) or not succeeded:  # On Turing it can log a kernel's failure and still report success.
            raise RunError(f"TensorRT failed in piece {step.piece}{problem}. Free some VRAM, or restart.")

    def drop_graph(self) -> None:
        self._graph = self._pool = None

    def close(self) -> None:
        """Waits for the GPU to finish with our buffers and contexts, before they go."""
        self._runner.workspace.stream.synchronize()

    def __del__(self) -> None:
        self._graph = None
        self._contexts.clear()  # before the runner, which holds their plans


def _kernel_operands(step: Step) -> list[str]:
    """The result, the inputs in their order, and any weight."""
    return [step.names[local] for local in sorted(step.names, key=lambda name: (not name.startswith("value"), name))]


def _said() -> str:
    return flavour().logger.said()


def _set_shapes(context: Any, step: Step, given: Mapping[str, Sizes]) -> int:
    """Returns the bytes of scratch memory that the piece needs for them."""
    for local, shape in given.items():
        if not context.set_input_shape(local, shape):
            raise BindError(f"TensorRT refused shape {shape} for {step.names[local]}{_said()}. Check it.")
    _said()
    size = context.update_device_memory_size_for_shapes()  # 0 both for "none needed" and for a failure
    if problem := _said():
        raise BindError(f"The shapes {list(given.values())} do not fit together{problem}. Check them.")
    return int(size)
