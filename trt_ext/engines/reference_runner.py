"""Runs an engine's pieces on ONNX Runtime on the CPU: slow, but it tells a wrong graph from a wrong engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..errors import LoadError, RunError
from ..runtime.extras import require
from .archive import EngineFile
from .binding import Binding
from .program import Program, Sizes, Step
from .single_pieces import Launch
from .torch_kernels import HostAttention, KernelOptions, by_head


class ReferenceRunner:
    device = torch.device("cpu")

    def __init__(self, file: EngineFile, program: Program) -> None:
        ort = require("onnxruntime", "The reference runner")
        options = ort.SessionOptions()
        options.enable_cpu_mem_arena = False  # each piece would keep its own peak
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # idle pieces would burn the cores
        options.log_severity_level = 4  # it raises what matters
        self.program = program
        self.held = {key: torch.from_numpy(value) for key, value in file.held().items()}
        try:
            self.pieces = [ort.InferenceSession(piece, options, ["CPUExecutionProvider"]) for piece in file.pieces()]
        except LoadError:
            raise
        except Exception as error:  # its exceptions share no base but this
            raise LoadError(f"ONNX Runtime cannot load {file.path} ({error}). Install 1.20 or later.") from error

    def activate(self) -> None:
        """Nothing is compiled."""

    def session(self, program: Program, shapes: Mapping[str, Sizes], options: KernelOptions) -> ReferenceSession:
        return ReferenceSession(self, program, shapes)

    def run_piece(self, step: Step, launches: Sequence[Launch]) -> None:
        piece = self.pieces[step.piece]
        for launch in launches:
            operands = {each.name: launch.tensors[step.names[each.name]] for each in piece.get_inputs()}
            feed = {name: each.detach().flatten(0, -2).float().cpu().numpy() for name, each in operands.items()}
            (result,), (output,) = _run(piece, feed), piece.get_outputs()
            launch.tensors[step.names[output.name]].copy_(torch.from_numpy(result))

    def attend(self, host: HostAttention | None, heads: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return by_head(torch.ops.aten.scaled_dot_product_attention, q, k, v, heads)

    def release(self) -> None:
        """Nothing is kept between calls."""


class ReferenceSession:
    def __init__(self, runner: ReferenceRunner, program: Program, shapes: Mapping[str, Sizes]) -> None:
        self._runner, self._program, inputs = runner, program, program.inputs
        self.tensors = {name: torch.empty(shapes[name], dtype=getattr(torch, inputs[name].dtype)) for name in inputs}

    def run(self, inputs: Mapping[str, Tensor], weights: Binding, as_graph: bool) -> dict[str, Tensor]:
        runner, program = self._runner, self._program
        values = {name: self.tensors[name].copy_(value).numpy() for name, value in inputs.items()}
        values |= {key: value.numpy() for key, value in runner.held.items()}

        def value_of(name: str) -> np.ndarray:
            if name in values:
                return values[name]
            return weights[name].detach().to("cpu", getattr(torch, program.weights[name].dtype)).contiguous().numpy()

        for index, step in enumerate(program.steps):
            piece = runner.pieces[step.piece]
            feed = {local.name: value_of(step.names[local.name]) for local in piece.get_inputs()}
            results = _run(piece, feed)
            values.update(zip((step.names[local.name] for local in piece.get_outputs()), results, strict=True))
            for name in step.names.values():
                if program.last_use[name] == index and name not in program.outputs:
                    values.pop(name, None)
        self.tensors.update({name: torch.from_numpy(values[name]) for name in program.outputs})
        return {name: self.tensors[name].clone() for name in program.outputs}

    def replay(self, inputs: Mapping[str, Tensor], weights: Binding) -> None:
        """It has no CUDA graph."""

    def close(self) -> None:
        """Nothing is in flight."""


def _run(piece: Any, feed: Mapping[str, np.ndarray]) -> list[np.ndarray]:
    try:
        return piece.run(None, feed)
    except Exception as error:  # its exceptions share no base but this
        raise RunError(f"ONNX Runtime failed ({error}). Check the inputs.") from error
