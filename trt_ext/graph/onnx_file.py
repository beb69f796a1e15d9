"""Writes a `Graph` as ONNX, with any onnx from 1.12 up."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx
from onnx import TensorProto, helper, numpy_helper

from .nodes import Dim, Graph, Node

# GroupNormalization takes one gain per channel from opset 21 on. Both are explicit because an old
# onnx would write its own, and its checker, which does not know them, is never called.
_OPSET = 21
_IR_VERSION = 10
_FLOAT8E4M3FN = 17  # onnx 1.12 has no name for it
_ELEMENT_TYPES = {
    "float16": TensorProto.FLOAT16,
    "bfloat16": TensorProto.BFLOAT16,
    "float32": TensorProto.FLOAT,
    "float8_e4m3fn": _FLOAT8E4M3FN,
}


def to_model(graph: Graph, stored: Sequence[TensorProto] = ()) -> onnx.ModelProto:
    """The graph as a model. The weights in `stored` are part of it; the others become inputs."""
    stored_names = {tensor.name for tensor in stored}
    inputs = [*graph.inputs, *(key for key in graph.weights if key not in stored_names)]
    body = helper.make_graph(
        [_node(node) for node in graph.nodes],
        "trt_ext",
        [_value_info(graph, name) for name in inputs],
        [_value_info(graph, name) for name in graph.outputs],
        [*(numpy_helper.from_array(value, name) for name, value in graph.constants.items()), *stored],
    )
    model = helper.make_model(body, producer_name="trt_ext", opset_imports=[helper.make_opsetid("", _OPSET)])
    model.ir_version = _IR_VERSION
    return model


def _node(node: Node) -> onnx.NodeProto:
    types = {name: _ELEMENT_TYPES[node.attributes[name]] for name in ("to", "output_dtype") if name in node.attributes}
    attributes: dict[str, Any] = node.attributes | types
    return helper.make_node(node.op, node.inputs, [node.output], name=f"{node.op}_{node.output}", **attributes)


def _value_info(graph: Graph, name: str) -> onnx.ValueInfoProto:
    dtype, shape = graph.types[name]
    dims = [str(dim) if isinstance(dim, Dim) else dim for dim in shape]
    return helper.make_tensor_value_info(name, _ELEMENT_TYPES[dtype], dims)
