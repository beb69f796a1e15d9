"""The names of a model's dynamic axes, which exporters choose freely and TensorRT takes as promises.

TensorRT requires axes of one name to be of one size, where ONNX Runtime ignores the names. A true promise is worth
keeping: without its names, one of all-MiniLM-L6-v2's six attentions loses its fused kernel.
"""

from __future__ import annotations

import ast
import operator
from collections import defaultdict
from collections.abc import Mapping, Sequence
from contextlib import suppress

from onnx import ModelProto

from ..engines.program import Corners, TensorSpec

_PLACEHOLDERS = {"any", "dyn", "dynamic", "none", "null", "unk", "unknown"}
_ARITHMETIC = {ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}


def names_of(spec: TensorSpec) -> tuple[str, ...]:
    """Returns a name for each axis of an input. It is empty for a fixed axis, and for one called "?" or "None"."""
    return tuple(
        name if any(map(str.isalpha, name)) and name.lower() not in _PLACEHOLDERS else ""
        for name in spec.axes or [""] * len(spec.opt)
    )


def derived(name: str, sizes: Mapping[str, int]) -> int | None:
    """Returns the size of an axis that is named by a formula of others, such as "past + 1" or "2*s0"."""

    def value(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return _ARITHMETIC[type(node.op)](value(node.left), value(node.right))
        return node.value if isinstance(node, ast.Constant) and type(node.value) is int else sizes[ast.unparse(node)]

    with suppress(KeyError, MemoryError, RecursionError, SyntaxError, ValueError, ZeroDivisionError):
        return value(ast.parse(name.strip(), mode="eval").body)
    return None


def declare_axes(
    model: ModelProto, inputs: Mapping[str, TensorSpec], profiles: Sequence[Mapping[str, Corners]]
) -> dict[str, tuple[str, ...]]:
    """Leaves in the model only the names that the profiles bear out, and returns those of each input.

    A name goes if its axes have different ranges, and from an input that has it twice, as a height and a width.
    """
    names = {key: names_of(spec) if spec.axes else ("",) * len(profiles[0][key][0]) for key, spec in inputs.items()}
    ranges = defaultdict(set)
    for key in inputs:
        for axis, name in enumerate(names[key]):
            ranges[name].add(tuple(shape[axis] for profile in profiles for shape in profile[key]))
    kept = {
        key: tuple(name if len(ranges[name]) == 1 and own.count(name) == 1 else "" for name in own)
        for key, own in names.items()
    }
    for value in (value for value in model.graph.input if value.name in inputs):
        shape = value.type.tensor_type.shape
        sizes = [dim.dim_value for dim in shape.dim] or [0] * len(kept[value.name])
        shape.ClearField("dim")
        for size, name in zip(sizes, kept[value.name], strict=True):
            # TensorRT reads an empty name, and the 0 that some exporters write for "any", as an axis of no elements.
            shape.dim.add(dim_value=size if size > 0 else None, dim_param=name or None)
    for value in (*model.graph.value_info, *model.graph.output):  # Inference derives their names from the inputs'.
        for dim in (dim for dim in value.type.tensor_type.shape.dim if dim.dim_value <= 0):
            dim.Clear()
    return kept
