"""What a model takes and gives."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx import ModelProto, ValueInfoProto

from ..engines.program import ITEM_BYTES, Sizes, TensorSpec
from ..errors import ParseError
from .editor import inferred
from .ranges import Given, InputProfile, Sample, check_profiles
from .source import Source, declared, nodes

# Which inputs of an operator decide the shape of its result.
_SIZES = {
    **dict.fromkeys(("BlackmanWindow", "ConstantOfShape", "HammingWindow", "HannWindow", "Range"), slice(None)),
    **dict.fromkeys(("Expand", "OneHot", "Pad", "Reshape", "Split", "Tile", "TopK"), slice(1, 2)),
    **dict.fromkeys(("Resize", "Slice"), slice(1, None)),
}
_ON_SIZES = {"Add", "Cast", "Concat", "Div", "Gather", "Identity", "Max", "Min", "Mul", "Neg", "Reshape", "Slice"}
_ON_SIZES |= {"Split", "Squeeze", "Sub", "Unsqueeze"}


def profiles_for(
    source: Source, given: Given | Sequence[Given] | None, samples: Sample | Sequence[Sample] | None = None
) -> list[InputProfile]:
    return check_profiles(given, source.inputs, samples, source.shapeless, _sizing(source.model))


def _sizing(model: ModelProto) -> set[str]:
    """Returns the tensors from whose values a shape is worked out."""
    every = nodes(model)
    producers = {name: node for node in every if node.op_type in _ON_SIZES for name in node.output}
    pending = [name for node in every if node.op_type in _SIZES for name in node.input[_SIZES[node.op_type]]]
    found = set()
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += producers[name].input if name in producers else ()
    return found


def outputs_of(model: ModelProto) -> list[TensorSpec]:
    return [declared(value, "output") for value in inferred(model).graph.output]


def check_types(source: Source) -> None:
    for spec in (*source.inputs.values(), *(declared(value, "output") for value in source.model.graph.output)):
        if spec.dtype not in ITEM_BYTES and (spec.role, spec.dtype) != ("output", "undefined"):
            raise ParseError(
                f"The {spec.role} {spec.name} is of type {spec.dtype}, which an engine cannot have. "
                "Export the model with tensors of numbers, such as int64 or float32, as its inputs and outputs."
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
            value.type.tensor_type.shape.ClearField("dim")
            for size in profile.shapes[value.name][2]:
                value.type.tensor_type.shape.dim.add(dim_value=size)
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
