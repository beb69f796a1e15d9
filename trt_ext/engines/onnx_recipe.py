"""The build of somebody's ONNX file."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx

from ..errors import BuildError
from ..runtime.gpu import gpu
from . import archive
from .jobs import Progress
from .plans import Ranges, build_plan
from .program import Program, Role, Step, TensorSpec
from .toolchain import REFERENCE


@dataclass(frozen=True)
class OnnxRecipe:
    """Somebody's ONNX file, as one bare plan that other TensorRT tools can open."""

    model: Path
    profiles: Sequence[Ranges]
    runner: str
    timings: Path | None = None

    def write(self, path: Path, progress: Progress) -> None:
        progress("build", 0)
        if self.runner == REFERENCE:
            self._write_reference(path)
        else:
            path.write_bytes(build_plan(self.model, self.profiles, gpu(), self.timings))
        progress("build", 1)

    def _write_reference(self, path: Path) -> None:
        try:
            model = onnx.load(str(self.model))
            serialised = model.SerializeToString()
        except Exception as error:  # protobuf's errors share no base but this
            raise BuildError(f"{self.model} is no ONNX model under 2 GiB ({error}). Export it again.") from error
        ranges = self.profiles[0] if self.profiles else {}
        stored = {tensor.name for tensor in model.graph.initializer}

        def spec(value: onnx.ValueInfoProto, role: Role) -> TensorSpec:
            declared = [dim.dim_value or -1 for dim in value.type.tensor_type.shape.dim]
            low, best, high = map(tuple, ranges.get(value.name, [declared] * 3))
            element = onnx.TensorProto.DataType.Name(value.type.tensor_type.elem_type).lower()
            dtype = {"float": "float32", "double": "float64"}.get(element, element)
            return TensorSpec(value.name, role, dtype, low, best, high)

        tensors = (
            *(spec(value, "input") for value in model.graph.input if value.name not in stored),
            *(spec(value, "output") for value in model.graph.output),
        )
        with archive.writing(path) as file:
            step = Step(file.add_piece(serialised), {tensor.name: tensor.name for tensor in tensors})
            file.finish(Program(REFERENCE, tensors, (step,)), {})
