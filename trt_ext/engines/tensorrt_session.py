"""Runs a schedule on the GPU, and replays it as one CUDA graph."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from ..errors import BindError
from . import allocations, memory
from .binding import Binding, is_plain
from .capture import BrokenCapture, Graph, Pool
from .choices import Choices
from .plans import Loader
from .program import Program, Sizes
from .schedule import Pieces, Schedule
from .torch_kernels import KernelOptions


class LoadedPlans(Protocol):
    """What all sessions of one engine share."""

    device: torch.device
    workspace: memory.Workspace
    loader: Loader
    program: Program
    choices: Choices
    held: dict[str, Tensor]
    keeps_buffers: bool
    restorable: dict[int, bool]  # by a program's form: whether its graph was right again after other shapes
    slice_bytes: int  # the most workspace that a slice with a CUDA graph has needed


class TensorRtSession:
    """The buffers and CUDA graph for one set of input shapes. `program` is the runner's, or a part of it.

    It runs on the caller's stream. For another, cuBLAS would keep up to 32 MiB, and torch a second cache of memory.
    """

    def __init__(
        self,
        runner: LoadedPlans,
        program: Program,
        pieces: Pieces,
        shapes: Mapping[str, Sizes],
        options: KernelOptions,
    ) -> None:
        self._runner, self._program = runner, program
        self._graph: Graph | None = None
        self._place: object = None  # the workspace's address and the weights' layout at the last run, and the graph's
        self._tied_to: dict[int, int] = {}  # the allocations that its latest graph needed, as of the last run
        self._had_moved = False  # between the last two runs
        self._pool: Pool | None = None
        changes = pieces.changes
        self._schedule = Schedule(program, pieces, shapes, runner.choices, options, not runner.keeps_buffers)
        self._may_compile = pieces.changes != changes  # Most slices find their pieces at these shapes already.
        self.tensors = {  # the buffers for the inputs and outputs, where it keeps its own
            name: torch.empty(shape, dtype=getattr(torch, dtype), device=runner.device)
            for name, (shape, dtype) in self._schedule.ends.items()
            if runner.keeps_buffers
        }

    def run(self, inputs: Mapping[str, Tensor], weights: Binding, as_graph: bool) -> dict[str, Tensor]:
        runner, workspace = self._runner, self._runner.workspace
        with workspace.lock, torch.cuda.device(runner.device):
            block = workspace.block(self._bytes(as_graph))
            buffers = self._buffers(block)
            self._fill(buffers, inputs)
            place = as_graph and (block.data_ptr(), weights.layout)
            before, self._tied_to = self._tied_to, allocations.now_at(self._tied_to)
            has_moved = place != self._place or self._tied_to != before
            if self._graph is None or has_moved or not self._graph.is_intact:
                # Memory that moves at each call, as it does in a full card, would need a new graph for each replay.
                is_worth_a_graph = as_graph and not (has_moved and self._had_moved)
                self._launch(block, weights, is_worth_a_graph)
            elif self._schedule.is_displaced:
                self._restore(self._graph, block, weights)
            self._place, self._had_moved = place, has_moved and bool(self._place)  # the same objects compare at once
            if self._graph is not None:
                self._graph.replay()
            return self._outputs(buffers)

    def replay(self, inputs: Mapping[str, Tensor], weights: Binding) -> dict[str, Tensor] | None:
        workspace = self._runner.workspace
        with workspace.lock:
            buffers, is_in_place = workspace.views.get(self), self._place == (workspace.address, weights.layout)
            if self._graph is None or buffers is None or not is_in_place:
                return None
            if self._schedule.is_displaced or not self._graph.is_intact:
                return None
            self._fill(buffers, inputs)
            self._graph.replay()
            self._had_moved = False
            return self._outputs(buffers)

    def _fill(self, buffers: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> None:
        self._runner.workspace.join()
        for name, value in inputs.items():
            buffers[name].copy_(value)

    def _restore(self, graph: Graph, block: Tensor, weights: Binding) -> None:
        """NVIDIA does not promise that this mends a graph, so the first of each form is compared with a new one."""
        restorable, form, buffers = self._runner.restorable, self._program.form, self._buffers(block)
        if not restorable.get(form, True):
            self._launch(block, weights, as_graph=True)
            return
        self._schedule.restore()
        if form not in restorable:
            graph.replay()
            replayed = self._outputs(buffers)
            self._launch(block, weights, as_graph=True)
            if self._graph is not None:
                self._graph.replay()
            restorable[form] = all(torch.equal(value, buffers[name]) for name, value in replayed.items())

    def _bytes(self, as_graph: bool) -> int:
        """A workspace that grew from slice to slice would move, and void the graphs of all earlier ones."""
        runner = self._runner
        if not (as_graph and len(self._program.weights) < len(runner.program.weights)):
            return self._schedule.bytes
        runner.slice_bytes = max(runner.slice_bytes, self._schedule.bytes)
        return runner.slice_bytes

    def _outputs(self, buffers: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: buffers[name].clone() for name in self._program.outputs}

    def _buffers(self, block: Tensor) -> dict[str, Tensor]:
        if self._runner.keeps_buffers:
            return self.tensors
        views = self._runner.workspace.views
        if self not in views:
            views[self] = self._schedule.ends_in(block)
        return views[self]

    def _launch(self, block: Tensor, weights: Binding, as_graph: bool) -> None:
        """Captures the steps as a graph. Without `as_graph`, or where the capture is broken, it runs them instead."""
        self._graph = None
        placed = self._placed(weights) | self._buffers(block)
        if self._pool is None and (as_graph or self._may_compile):
            memory.leave_room_for_driver(block.device)
        pool = self._runner.workspace.pool() if as_graph else None
        if pool:
            self._pool = pool
            self._runner.workspace.pool_users.add(self)
        stopwatch = GraphStopwatch(self._runner.workspace)

        def enqueue(rehearses: bool = False) -> None:
            with torch.autocast("cuda", enabled=False):  # the caller's could change the type of a kernel's result
                self._schedule.run(block, placed, stopwatch, rehearses)

        enqueue(rehearses=as_graph and not self._schedule.has_contests)
        if self._may_compile:
            self._may_compile = False
            self._runner.loader.save_kernels()
        self._runner.choices.save()
        if pool:
            try:
                self._graph = pool.capture(enqueue)
                self._tied_to = self._graph.allocations
            except BrokenCapture:  # The next call captures again.
                enqueue()

    def _placed(self, weights: Binding) -> dict[str, Tensor]:
        """The weights, which lie outside the workspace."""
        runner = self._runner
        for key, spec in self._program.weights.items():
            weight = weights[key]
            if weight.device != runner.device or not is_plain(weight, getattr(torch, spec.dtype)):
                raise BindError(
                    f"The weight {key} ({weight.dtype} on {weight.device}) cannot be read in place. "
                    f"Give a contiguous {spec.dtype} tensor of its own on {runner.device}."
                )
        return {**{key: weights[key] for key in self._program.weights}, **runner.held}

    def drop_graph(self) -> None:
        self._graph = self._pool = None

    def close(self) -> None:
        """Waits for the GPU to finish with our buffers and contexts, before they go."""
        self._runner.workspace.synchronize()

    def __del__(self) -> None:
        self._graph = None
        vars(self).pop("_schedule", None)  # Its contexts go before the runner.


class GraphStopwatch:
    def __init__(self, workspace: memory.Workspace) -> None:
        self._workspace = workspace

    @cached_property
    def _pool(self) -> Pool:
        return self._workspace.pool()

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        return self._pool.capture(work).replay

    def milliseconds(self, replay: Callable[[], object], count: int) -> list[float]:
        stream = torch.cuda.current_stream()
        marks = [stream.record_event(torch.cuda.Event(enable_timing=True))]
        for _ in range(count):
            replay()
            marks.append(stream.record_event(torch.cuda.Event(enable_timing=True)))
        stream.synchronize()
        return list(map(torch.cuda.Event.elapsed_time, marks, marks[1:]))

    def is_reliable(self) -> bool:
        return not memory.may_spill(self._workspace.device)


class DirectStopwatch(GraphStopwatch):
    """For kernels that run outside any CUDA graph."""

    def record(self, work: Callable[[], object]) -> Callable[[], object]:
        return work
