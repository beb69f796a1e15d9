"""Runs an engine's pieces on TensorRT, as one CUDA graph."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..errors import BindError, RunError, UnavailableError
from ..runtime.flavours import flavour
from ..runtime.gpu import gpu
from . import memory
from .archive import EngineFile
from .binding import Binding, is_plain
from .foreign_plans import describe
from .plans import Loader
from .program import Program, Sizes, Step

_SCRATCH = ""  # the memory that TensorRT uses within a piece; no tensor has this name


class TensorRtRunner:
    def __init__(self, file: EngineFile, device: torch.device) -> None:
        self.contexts: list[tuple[Any, Any]] = []  # made ahead, for the next session
        self.plans: list[Any] = []
        card = gpu(device.index or 0) if device.type == "cuda" and torch.cuda.is_available() else None
        if card is None:
            raise UnavailableError(
                f"Running {file.path.name} needs an NVIDIA GPU and a CUDA build of torch, and {device} is none. "
                "Run `trt-ext doctor`."
            )
        self.device, self.workspace = device, memory.workspace(device)
        with torch.cuda.device(device):
            self.loader = Loader(file.path, card, memory.allocator(flavour().trt, device))
            self.plans = [self.loader.load(piece) for piece in file.pieces()]
        self.program = file.program or describe(self.plans[0])
        self.held = {key: torch.tensor(value, device=device) for key, value in file.held().items()}

    def activate(self) -> None:
        if not self.contexts:
            with torch.cuda.device(self.device):
                self.contexts = [self.loader.create_context(plan) for plan in self.plans]

    def session(self, program: Program, shapes: Mapping[str, Sizes]) -> TensorRtSession:
        self.activate()
        contexts, self.contexts = self.contexts, []
        with torch.cuda.device(self.device):
            return TensorRtSession(self, program, contexts, shapes)

    def release(self) -> None:
        self.workspace.release()

    def __del__(self) -> None:
        self.contexts.clear()  # before their plans, and those before the loader
        self.plans.clear()


class TensorRtSession:
    """The contexts, buffers and CUDA graph for one set of input shapes. `program` is the runner's, or a part of it."""

    def __init__(
        self, runner: TensorRtRunner, program: Program, contexts: list[tuple[Any, Any]], shapes: Mapping[str, Sizes]
    ) -> None:
        self._runner, self._program, self._contexts = runner, program, contexts
        self._graph: torch.cuda.CUDAGraph | None = None
        self._captured: tuple[int, object] | None = None
        self._has_run = False
        shapes, sizes, lifetimes = dict(shapes), {}, {}
        scratch: dict[int, int] = {}
        for index, step in enumerate(program.steps):
            plan, context = runner.plans[step.piece], contexts[step.piece][0]
            outputs = [name for name in step.names if plan.get_tensor_mode(name).name == "OUTPUT"]
            if step.piece not in scratch:  # a piece has the same shapes wherever it is used
                scratch[step.piece] = _set_shapes(context, step, shapes)
            for local in outputs:
                name, shape = step.names[local], tuple(context.get_tensor_shape(local))
                shapes[name] = shape
                if name not in program.outputs:
                    sizes[name] = math.prod(shape) * plan.get_tensor_dtype(local).itemsize
                    lifetimes[name] = (index, program.last_use[name])
        self._scratch_size = sizes[_SCRATCH] = max(scratch.values())
        lifetimes[_SCRATCH] = (0, len(program.steps))
        self._offsets, self._size = memory.lay_out(sizes, lifetimes)
        self.tensors = {
            name: torch.empty(shapes[name], dtype=getattr(torch, spec.dtype), device=runner.device)
            for name, spec in (program.inputs | program.outputs).items()
        }

    def run(self, inputs: Mapping[str, Tensor], weights: Binding, as_graph: bool) -> dict[str, Tensor]:
        runner, workspace = self._runner, self._runner.workspace
        with workspace.lock, torch.cuda.device(runner.device):
            caller = torch.cuda.current_stream()
            base = workspace.address(self._size)
            outputs = {name: torch.empty_like(self.tensors[name]) for name in self._program.outputs}
            workspace.stream.wait_stream(caller)
            try:
                with torch.cuda.stream(workspace.stream):
                    for name, value in inputs.items():
                        self.tensors[name].copy_(value)
                    self._launch(base, weights, as_graph)
                    for name, output in outputs.items():
                        output.copy_(self.tensors[name])
            finally:
                caller.wait_stream(workspace.stream)
        return outputs

    def _launch(self, base: int, weights: Binding, as_graph: bool) -> None:
        if as_graph and self._graph is not None and self._captured == (base, weights.layout):
            self._graph.replay()
            return
        self._graph = None
        addresses = self._addresses(base, weights)
        # This run may still compile kernels, which cannot be captured. The GPU works on it during the capture.
        self._enqueue(addresses)
        if not self._has_run:
            self._has_run = True
            self._runner.loader.save_kernels()
        if as_graph:
            graph = torch.cuda.CUDAGraph()
            graph.capture_begin(capture_error_mode="thread_local")  # other threads of the host go on using CUDA
            try:
                self._enqueue(addresses)
            finally:
                graph.capture_end()
            self._graph, self._captured = graph, (base, weights.layout)

    def _addresses(self, base: int, weights: Binding) -> dict[str, int]:
        runner = self._runner
        for key, spec in runner.program.weights.items():
            weight = weights[key]
            if weight.device != runner.device or not is_plain(weight, getattr(torch, spec.dtype)):
                raise BindError(
                    f"The weight {key} ({weight.dtype} on {weight.device}) cannot be read in place. "
                    f"Give a contiguous {spec.dtype} tensor of its own on {runner.device}."
                )
        tensors = {**{key: weights[key] for key in runner.program.weights}, **runner.held, **self.tensors}
        addresses = {name: tensor.data_ptr() for name, tensor in tensors.items()}
        return addresses | {name: base + offset for name, offset in self._offsets.items()}

    def _enqueue(self, addresses: Mapping[str, int]) -> None:
        logger, stream = flavour().logger, self._runner.workspace.stream.cuda_stream
        for piece in {step.piece for step in self._program.steps}:
            self._contexts[piece][0].set_device_memory(addresses[_SCRATCH], self._scratch_size)
        for index, step in enumerate(self._program.steps):
            context = self._contexts[step.piece][0]
            for local, name in step.names.items():
                if not context.set_tensor_address(local, addresses[name]):
                    raise BindError(f"TensorRT refused the memory of {name}{logger.said()}. Rebuild the engine.")
            if not context.execute_async_v3(stream):
                raise RunError(f"TensorRT failed in step {index}{logger.said()}. Free some VRAM, or restart.")

    def close(self) -> None:
        """Waits for the GPU to finish with our buffers and contexts, before they go."""
        self._runner.workspace.stream.synchronize()

    def __del__(self) -> None:
        self._graph = None
        self._contexts.clear()  # before the runner, which holds their plans


def _set_shapes(context: Any, step: Step, shapes: Mapping[str, Sizes]) -> int:
    """Returns the bytes of scratch memory that the piece needs for them."""
    logger = flavour().logger
    given = {local: shapes[name] for local, name in step.names.items() if name in shapes}
    for local, shape in given.items():
        if not context.set_input_shape(local, shape):
            raise BindError(f"TensorRT refused shape {shape} for {step.names[local]}{logger.said()}. Check it.")
    logger.said()
    size = context.update_device_memory_size_for_shapes()  # 0 both for "none needed" and for a failure
    if problem := logger.said():
        raise BindError(f"The shapes {list(given.values())} do not fit together{problem}. Check them.")
    return int(size)
