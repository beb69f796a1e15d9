"""Turns a model's weights into inputs, so that they can be replaced. TensorRT's own refit fails on some GPUs."""

from __future__ import annotations

from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from .source import load_tensor, nodes

# From which of its inputs on an operator takes sizes and settings, which TensorRT needs to know as it builds.
_SETTINGS = {
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
    **dict.fromkeys(("Clip", "DequantizeLinear", "Dropout", "Expand", "OneHot", "Pad", "Pow", "QuantizeLinear"), 1),
    **dict.fromkeys(("Reshape", "Resize", "Slice", "Split", "Tile", "TopK", "Upsample"), 1),
    "NonMaxSuppression": 2,
}


def lift_weights(model: ModelProto, path: Path) -> dict[str, np.ndarray]:
    """Makes the model's weights its inputs, and returns their values by name."""
    graph, weights = model.graph, {}
    fixed = _settings(model) | {value.name for value in graph.output}
    used = {name for node in nodes(model) for name in node.input}
    listed = {value.name for value in graph.input}
    for index in reversed(range(len(graph.initializer))):
        tensor = graph.initializer[index]
        is_float = tensor.data_type in (TensorProto.FLOAT, TensorProto.FLOAT16)
        if is_float and tensor.name in used and tensor.name not in fixed and 0 not in tensor.dims:
            load_tensor(tensor, path)
            weights[tensor.name] = numpy_helper.to_array(tensor)
            if tensor.name not in listed:
                graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, list(tensor.dims)))
            del graph.initializer[index]
    return weights


def _settings(model: ModelProto) -> set[str]:
    """The tensors whose values decide a size or a setting."""
    every = nodes(model)
    producers = {name: node for node in every if node.op_type not in ("Shape", "Size") for name in node.output}
    pending = [name for node in every if node.op_type in _SETTINGS for name in node.input[_SETTINGS[node.op_type] :]]
    found = {""}  # an input that is left out
    while pending:
        if (name := pending.pop()) not in found:
            found.add(name)
            pending += producers[name].input if name in producers else ()
    return found
