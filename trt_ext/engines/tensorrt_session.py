"""Runs a schedule on the GPU, and replays it as one CUDA graph."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Protocol

import torch
from torch import Tensor

from ..errors import BindError
from . import memory
from .binding import Binding, is_plain
from .capture import BrokenCapture, Pool
from .choices import Choices
from .plans import Loader
from .program import Program, Sizes
from .schedule import Schedule
from .tensorrt_pieces import TensorRtPieces
from .torch_kernels import KernelOptions

_log = logging.getLogger("trt_ext")


class LoadedPlans(Protocol):
    """What all sessions of one engine share."""

    device: torch.device
    workspace: memory.Workspace
    loader: Loader
    program: Program
    choices: Choices
    held: dict[str, Tensor]
    keeps_buffers: bool
    slice_bytes: int  # the most workspace that a slice with a CUDA graph has needed


class TensorRtSession:
    """The buffers and CUDA graph for one set of input shapes. `program` is the runner's, or a part of it."""

    def __init__(
        self,
        runner: LoadedPlans,
        program: Program,
        pieces: TensorRtPieces,
        shapes: Mapping[str, Sizes],
        options: KernelOptions,
    ) -> None:
        self._runner, self._program, self._pieces = runner, program, pieces
        self._graph: torch.cuda.CUDAGraph | None = None
        self._captured: tuple[int, object] | None = None
        self._pool: Pool | None = None
        self._changes_seen = 0
        self._outlasted: set[int] = set()  # the states of the contexts in which the graph was seen to be right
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
            block, caller = workspace.block(self._bytes(as_graph)), torch.cuda.current_stream(runner.device)
            buffers = self._buffers(block)
            with workspace.borrowed_by(caller):
                for name, value in inputs.items():
                    buffers[name].copy_(value)
                if as_graph and self._graph is not None and self._captured == (block.data_ptr(), weights.layout):
                    self._graph.replay()
                    self._captured = block.data_ptr(), weights.layout  # the same objects compare at once
                    replayed = self._outputs(buffers)
                    if (state := self._unproven_state()) is None:
                        return replayed
                    with workspace.own_stream(caller):
                        self._enqueue(block, self._placed(weights) | buffers)
                    if all(torch.equal(value, buffers[name]) for name, value in replayed.items()):
                        self._outlasted.add(state)
                    else:
                        _log.debug("A CUDA graph did not outlast other shapes.")
                    return self._outputs(buffers)
                with workspace.own_stream(caller):  # TensorRT would wait for the GPU on the default stream
                    self._launch(block, weights, as_graph)
                return self._outputs(buffers)

    def _unproven_state(self) -> int | None:
        """That of the graph's contexts, if other shapes have left them as no replay has found them yet."""
        if self._pieces.changes != self._changes_seen:
            if (state := self._pieces.state_of(self._schedule.pieces_in_use)) not in self._outlasted:
                return state
            self._changes_seen = self._pieces.changes
        return None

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
        """Runs the steps one by one and, with `as_graph`, captures them for the next call."""
        self._graph = None
        placed = self._placed(weights) | self._buffers(block)
        if self._pool is None and (as_graph or self._may_compile):
            memory.leave_room_for_driver(block.device)
        pool = self._runner.workspace.pool() if as_graph else None
        if pool:
            self._pool = pool
            self._runner.workspace.pool_users.add(self)
        enqueue = partial(self._enqueue, block, placed)
        # This run may still compile kernels, which cannot be captured. The GPU works on it during the capture.
        enqueue()
        self._changes_seen = self._pieces.changes
        self._outlasted.add(self._pieces.state_of(self._schedule.pieces_in_use))
        if self._may_compile:
            self._may_compile = False
            self._runner.loader.save_kernels()
        self._runner.choices.save()
        if pool:
            with suppress(BrokenCapture):  # the run above has given the result, and the next call captures again
                self._graph, self._captured = pool.capture(enqueue), (block.data_ptr(), weights.layout)

    def _enqueue(self, block: Tensor, placed: Mapping[str, Tensor]) -> None:
        with torch.autocast("cuda", enabled=False):  # the caller's could change the type of a kernel's result
            self._schedule.run(block, placed, GraphStopwatch(self._runner.workspace))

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
        self._runner.workspace.stream.synchronize()

    def __del__(self) -> None:
        self._graph = None
        for name in ("_schedule", "_pieces"):  # The contexts go before the runner, which holds their plans.
            vars(self).pop(name, None)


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
