"""What a model takes and gives."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx import ModelProto, ValueInfoProto

from ..engines.program import ITEM_BYTES, Sizes, TensorSpec
from ..errors import ParseError
from .editor import inferred
from .ranges import InputProfile
from .source import Source, declared


def outputs_of(model: ModelProto) -> list[TensorSpec]:
    return [declared(value, "output") for value in inferred(model).graph.output]


def check_types(source: Source) -> None:
    for spec in (*source.inputs.values(), *(declared(value, "output") for value in source.model.graph.output)):
        if spec.dtype not in ITEM_BYTES and (spec.role, spec.dtype) != ("output", "undefined"):
            raise ParseError(
                f"The {spec.role} {spec.name} is of type {spec.dtype}, which an engine cannot have. "
                "Export the model with tensors of numbers as its inputs and outputs."
            )


def largest_outputs(model: ModelProto, profiles: Sequence[InputProfile]) -> dict[str, Sizes]:
    """Each output's shape for the largest inputs, where ONNX can tell it."""
    found: list[dict[str, Sizes]] = []
    for profile in profiles:
        fixed = ModelProto()
        fixed.CopyFrom(model)
        del fixed.graph.value_info[:]
        for value in fixed.graph.output:
            value.type.tensor_type.ClearField("shape")
        for value in (value for value in fixed.graph.input if value.name in profile.shapes):
            for dim, size in zip(value.type.tensor_type.shape.dim, profile.shapes[value.name][2], strict=True):
                dim.dim_value = size
        told = [value for value in inferred(fixed).graph.output if value.type.tensor_type.HasField("shape")]
        found.append({value.name: shape for value in told if -1 not in (shape := declared(value, "output").max)})
    names = [name for name in found[0] if all(name in shapes for shapes in found)]
    return {name: max((shapes[name] for shapes in found), key=math.prod) for name in names}


def choose_outputs(model: ModelProto, names: Sequence[str]) -> None:
    made = {name for node in model.graph.node for name in node.output}
    if unknown := [name for name in names if name not in made]:
        raise ParseError(f"No node of the model makes a tensor {unknown[0]!r}. Check the names of the outputs.")
    known = inferred(model).graph
    types = {value.name: value.SerializeToString() for value in (*known.value_info, *known.output)}
    del model.graph.output[:]
    for name in names:
        model.graph.output.append(
            ValueInfoProto.FromString(types[name]) if name in types else ValueInfoProto(name=name)
        )
