"""Runs the plan of somebody's model on TensorRT, under whichever of its profiles fits."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from ..engines.archive import EngineFile
from ..engines.binding import Binding
from ..engines.memory import scratch, typed_view
from ..engines.plans import Context
from ..engines.program import Program, Sizes
from ..engines.tensorrt_pieces import TensorRtPieces
from ..engines.tensorrt_runner import TensorRtRunner
from ..engines.tensorrt_session import TensorRtSession
from ..engines.torch_kernels import KernelOptions
from ..errors import BindError, LoadError, RunError
from ..runtime.flavours import flavour
from .plans import UNCAPTURABLE, describe


class ForeignRunner(TensorRtRunner):
    """Each shape has a context of its own, since a context is tied to one profile and specialises its kernels."""

    _spare: Context | None = None

    def activate(self) -> None:
        with torch.cuda.device(self.device):
            self._spare = self.loader.create_context(self.plans[0])

    def _program_of(self, file: EngineFile) -> Program:
        return file.program or describe(self.plans[0])

    def session(  # type: ignore[override]
        self, program: Program, shapes: Mapping[str, Sizes], options: KernelOptions
    ) -> TensorRtSession | WaitingSession:
        with torch.cuda.device(self.device):
            own, self._spare = self._spare or self.loader.create_context(self.plans[0]), None
            plan, context, logger = self.plans[0], own.execution, flavour().logger
            if profile := self.program.check_shapes(shapes):
                if not context.set_optimization_profile_async(profile, self.workspace.stream.cuda_stream):
                    raise LoadError(f"TensorRT refused profile {profile}{logger.said()}. Rebuild the engine.")
                self.workspace.stream.synchronize()
            for name, shape in shapes.items():
                if not context.set_input_shape(name, shape):
                    raise BindError(f"TensorRT refused shape {shape} for {name}{logger.said()}. Check it.")
            reads_shapes = any(plan.is_shape_inference_io(spec.name) for spec in self.program.tensors)
            try:
                outputs = () if reads_shapes else [tuple(context.get_tensor_shape(n)) for n in self.program.outputs]
            except RuntimeError as error:  # how the bindings report shapes that contradict each other
                raise BindError(f"The shapes {dict(shapes)} do not fit together{logger.said()}. Check them.") from error
            if plan.name == UNCAPTURABLE or reads_shapes or any(-1 in shape for shape in outputs):
                return WaitingSession(self, own, shapes)
            return TensorRtSession(self, program, TensorRtPieces(self.device, [own].__getitem__), shapes, options)

    def __del__(self) -> None:
        self._spare = None  # before its plan
        super().__del__()


class WaitingSession:
    """Runs a plan whose sizes follow from the data. Each call sizes its own memory, and waits for the GPU."""

    def __init__(self, runner: ForeignRunner, context: Context, shapes: Mapping[str, Sizes]) -> None:
        self._runner, self._context = runner, context
        self._allocator = _output_allocator(flavour().trt, runner.device)
        self._has_run = False
        self.tensors = {name: self._empty(name, shape) for name, shape in shapes.items()}

    def run(self, inputs: Mapping[str, Tensor], weights: Binding, as_graph: bool) -> dict[str, Tensor]:
        runner, workspace = self._runner, self._runner.workspace
        context, logger = self._context.execution, flavour().logger
        with workspace.lock, torch.cuda.device(runner.device):
            for name, value in inputs.items():
                self.tensors[name].copy_(value)
            for name, tensor in ({name: self.tensors[name] for name in inputs} | runner.held).items():
                self._bind(name, tensor)
            logger.said()
            size = context.update_device_memory_size_for_shapes()
            if problem := logger.said():
                raise BindError(f"The inputs do not fit together, or not their ranges{problem}. Check them.")
            outputs = self._bind_outputs()
            self._context.use_scratch(workspace.block(size).data_ptr(), size)
            workspace.join()
            with workspace.own_stream():
                succeeded = context.execute_async_v3(workspace.stream.cuda_stream)
            workspace.stream.synchronize()
            blocks, self._allocator.blocks = self._allocator.blocks, {}
            if (problem := logger.said()) or not succeeded:  # It can log a kernel's failure and still report success.
                raise RunError(f"TensorRT failed{problem}. Check the inputs, or free some VRAM.")
            for name, block in blocks.items():
                outputs[name] = typed_view(block, self._dtype(name), self._allocator.shapes[name])
        if not self._has_run:
            self._has_run = True
            runner.loader.save_kernels()
        self.tensors.update(outputs)
        return {name: outputs[name].to(runner.device) for name in runner.program.outputs}

    def replay(self, inputs: Mapping[str, Tensor], weights: Binding) -> None:
        """It has no CUDA graph."""

    def close(self) -> None:
        """Nothing is in flight."""

    def _bind_outputs(self) -> dict[str, Tensor]:
        """Returns those whose size is known already. The others come from the allocator."""
        context, outputs = self._context.execution, {}
        for name in self._runner.program.outputs:
            if -1 not in (shape := tuple(context.get_tensor_shape(name))):
                outputs[name] = self.tensors[name] = self._empty(name, shape)  # the context keeps its address
                self._bind(name, outputs[name])
            elif not context.set_output_allocator(name, self._allocator):
                raise BindError(f"TensorRT refused an allocator for {name}{flavour().logger.said()}. Rebuild it.")
        return outputs

    def _bind(self, name: str, tensor: Tensor) -> None:
        if not self._context.execution.set_tensor_address(name, tensor.untyped_storage().data_ptr()):
            raise BindError(f"TensorRT refused the memory of {name}{flavour().logger.said()}. Rebuild the engine.")

    def _empty(self, name: str, shape: Sizes) -> Tensor:
        """TensorRT reads a shape on the CPU, and wants an address even for a tensor of no elements."""
        device = "cpu" if self._runner.plans[0].get_tensor_location(name).name == "HOST" else self._runner.device
        count = math.prod(shape)
        return torch.empty(max(count, 1), dtype=self._dtype(name), device=device)[:count].view(shape)

    def _dtype(self, name: str) -> torch.dtype:
        program = self._runner.program
        return getattr(torch, (program.inputs | program.outputs)[name].dtype)

    def __del__(self) -> None:
        del self._context  # before the allocator, and before the runner, which holds their plan


def _output_allocator(trt: Any, device: torch.device) -> Any:
    class Allocator(trt.IOutputAllocator):
        def __init__(self) -> None:
            trt.IOutputAllocator.__init__(self)
            self.blocks: dict[str, Tensor] = {}
            self.shapes: dict[str, Sizes] = {}

        def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int | None:
            try:  # our stream has waited for all that may have used this block
                self.blocks[name] = scratch(max(size, 1), device)
            except torch.cuda.OutOfMemoryError:
                return None
            return self.blocks[name].data_ptr()

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shapes[name] = tuple(shape)

    return Allocator()
