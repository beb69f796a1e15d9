"""The build of somebody's ONNX file."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ..engines import archive
from ..engines.jobs import Progress
from ..engines.program import Program, Step, TensorSpec
from ..engines.toolchain import REFERENCE
from ..errors import BuildError, ParseError, UnavailableError
from ..runtime.extras import require
from .axes import declare_axes
from .half import to_half
from .plans import build_foreign_plan
from .ranges import Given, InputProfile, Sample
from .refit import lift_weights
from .rewrites import rewrite
from .signature import check_types, choose_outputs, largest_outputs, outputs_of, profiles_for
from .source import Source, load_weights, nodes, read_source


@dataclass(frozen=True)
class Options:
    """All that an engine depends on, besides its model, its profiles and the toolchain."""

    fp16: bool = False
    workspace: int | None = None
    refit: bool = False
    plugins: Path | None = None
    outputs: tuple[str, ...] = ()  # in place of the model's own

    def __post_init__(self) -> None:
        if self.workspace is not None and not (isinstance(self.workspace, int) and 0 <= self.workspace < 2**63):
            raise BuildError(f"The workspace limit {self.workspace!r} is invalid. Give a whole number of bytes.")


def read_for_build(
    path: Path, ranges: Given | Sequence[Given] | None, samples: Sample | Sequence[Sample] | None = None
) -> tuple[Source, list[InputProfile]]:
    """Refuses what can be refused without starting a build."""
    source = read_source(path)
    check_types(source)
    return source, profiles_for(source, ranges, samples)


def inlined(model: onnx.ModelProto) -> onnx.ModelProto:
    """Writes the model's own functions out, since neither the rewrites nor the fp16 converter look into them."""
    try:
        from onnx.inliner import inline_local_functions

        return inline_local_functions(model)
    except (ImportError, RuntimeError, onnx.checker.ValidationError) as error:
        raise ParseError(
            f"onnx {onnx.__version__} cannot inline the model's functions ({error}). "
            "Install onnx 1.16 or later, or export the model without functions."
        ) from error


@dataclass(frozen=True)
class OnnxRecipe:
    """Makes one bare plan that other TensorRT tools can open. A refittable one goes into a zip, with its weights."""

    model: Path
    profiles: Sequence[InputProfile]
    runner: str
    options: Options
    timings: Path | None = None

    def write(self, path: Path, progress: Progress) -> dict[str, Any]:
        """Returns the engine's program, as JSON."""
        progress("graph", 0)
        source, origin = read_source(self.model), self.model
        model, inputs = source.model, source.inputs
        axes = declare_axes(model, inputs, [profile.shapes for profile in self.profiles])
        if self.options.outputs:
            choose_outputs(model, self.options.outputs)
        bounds, outputs = largest_outputs(model, self.profiles), outputs_of(model)
        if model.functions:
            model = inlined(model)
        if self.options.fp16:
            model = to_half(model, origin)
        rewrite(model, origin)
        held = lift_weights(model, origin) if self.options.refit else {}
        progress("build", 0)
        if self.runner == REFERENCE:
            piece, tensors = self._reference_piece(model), [*inputs.values(), *outputs]
        else:
            if self.options.fp16 and source.data_files:  # its weights are loaded, and may be too large for one file
                load_weights(model, origin)
                origin = path.with_name("model.onnx")
                onnx.external_data_helper.convert_model_to_external_data(model, location="weights")
                onnx.external_data_helper.write_external_data_tensors(model, str(path.parent))
            piece, tensors = build_foreign_plan(
                model, origin, self.profiles, self.options.workspace, self.options.plugins, self.timings
            )
        program = self._program(tensors, held, bounds, axes)
        if held or self.runner == REFERENCE:
            with archive.writing(path) as file:
                file.add_piece(piece)
                file.finish(program, held)
        else:
            path.write_bytes(piece)
        progress("build", 1)
        return asdict(program)

    def _program(
        self,
        tensors: Sequence[TensorSpec],
        held: Mapping[str, np.ndarray],
        bounds: dict[str, tuple[int, ...]],
        axes: Mapping[str, tuple[str, ...]],
    ) -> Program:
        first = self.profiles[0].shapes
        specs = [
            TensorSpec(spec.name, spec.role, spec.dtype, *first[spec.name], axes[spec.name])
            if spec.role == "input"
            else spec
            for spec in tensors
            if spec.name not in held
        ]
        step = Step(0, {name: name for name in (*(spec.name for spec in specs), *held)})
        return Program(self.runner, tuple(specs), (step,), tuple(each.shapes for each in self.profiles), bounds)

    def _reference_piece(self, model: onnx.ModelProto) -> bytes:
        if self.options.plugins:
            raise UnavailableError("The reference runner has no TensorRT plugins. Unset TRT_EXT_RUNNER.")
        ort = require("onnxruntime", "The reference runner")
        ort.set_default_logger_severity(4)  # it raises what matters
        load_weights(model, self.model)
        try:
            piece = model.SerializeToString()
            ort.InferenceSession(piece, providers=["CPUExecutionProvider"])
        except Exception as error:  # its exceptions, and protobuf's, share no base but this
            unknown = (n for n in nodes(model) if n.op_type in str(error) and not onnx.defs.has(n.op_type, n.domain))
            where = next((f" at node {node.name or node.output[0]} ({node.op_type})" for node in unknown), "")
            raise ParseError(
                f"ONNX Runtime cannot take {self.model}{where}: {' '.join(str(error).split())} "
                "Export it with other operators or another opset."
            ) from error
        return piece
