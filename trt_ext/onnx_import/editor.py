"""Looks things up in one graph of a model, and adds nodes to it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from itertools import count
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, numpy_helper, shape_inference

from .source import graphs, load_tensor

PRODUCTS = {"Attention", "Conv", "ConvTranspose", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}


def inferred(model: ModelProto) -> ModelProto:
    """Returns a copy with the types and shapes that ONNX can tell. A wrong graph is left for the parser to explain."""
    with suppress(shape_inference.InferenceError, ValueError):
        return shape_inference.infer_shapes(model, data_prop=True)
    return model


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def operator(node: NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


class Editor:
    """Edits a model's main graph. Its look-ups describe the graph as it was when the editor was made."""

    def __init__(self, model: ModelProto, path: Path) -> None:
        """The model's external weights lie beside `path`."""
        self._path, self.is_main = path, True
        self.opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)
        taken = {name for body in graphs(model.graph) for node in body.node for name in (*node.input, *node.output)}
        taken |= {node.name for body in graphs(model.graph) for node in body.node}
        self._names = (name for name in map("trt_ext/{}".format, count()) if name not in taken)
        self.constants: dict[str, TensorProto] = {}
        self._stored: dict[str, TensorProto] = {}
        self._types: dict[str, Any] = {}
        self._enter(model.graph, inferred(_without_weights(model)).graph)

    def _enter(self, graph: GraphProto, known: GraphProto) -> None:
        """Turns to `graph`, whose types are in `known`. The tensors of the graphs around it stay visible."""
        self.graph, self._known = graph, known
        self.producers = {name: node for node in graph.node for name in node.output}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in graph.node:
            for name in _reads(node):
                self.consumers[name].append(node)
        self._places = {name: index for index, node in enumerate(graph.node) for name in node.output}
        stored = {tensor.name: tensor for tensor in graph.initializer}
        given = {name: constant_value(node) for name, node in self.producers.items() if operator(node) == "Constant"}
        self._stored = self._stored | stored
        self.constants = self.constants | stored | {name: value for name, value in given.items() if value is not None}
        values = (*known.value_info, *known.input, *known.output)
        self._types = self._types | {value.name: value.type.tensor_type for value in values}
        self._added: list[NodeProto] = []

    def with_bodies(self) -> Iterator[Editor]:
        """Yields an editor for each body of a branch or a loop, innermost first, and then this one."""
        for body, known in zip(_bodies(self.graph), _bodies(self._known), strict=True):
            inner = copy(self)
            inner.is_main = False
            inner._enter(body, known)
            yield from inner.with_bodies()
        yield self

    def comes_before(self, node: NodeProto, other: NodeProto) -> bool:
        return self._places[node.output[0]] < self._places[other.output[0]]

    def scalar(self, name: str) -> np.ndarray | None:
        """The value of a constant of one element, or None for any other tensor."""
        tensor = self.constants.get(name)
        if tensor is None or prod(tensor.dims) != 1:
            return None
        load_tensor(tensor, self._path)
        try:
            value = numpy_helper.to_array(tensor)
        except (KeyError, TypeError, ValueError):  # The parser explains a malformed tensor.
            return None
        return value if value.dtype.kind in "iuf" else None

    def element_type(self, name: str) -> int:
        """Returns the tensor's ONNX type, or 0 where it is not known."""
        if name in self._stored:
            return self._stored[name].data_type
        return self._types[name].elem_type if name in self._types else 0

    def shape(self, name: str) -> list[int] | None:
        """Returns the tensor's sizes, with 0 for one that is not known, or None where not even its rank is."""
        if name in self._stored:
            return list(self._stored[name].dims)
        known = name in self._types and self._types[name].HasField("shape")
        return [dim.dim_value for dim in self._types[name].shape.dim] if known else None

    def ints(self, name: str) -> list[int] | None:
        """Returns the values of a constant, or None for any other tensor."""
        node = self.producers.get(name)
        if node is not None and operator(node) in ("Identity", "Unsqueeze"):
            return self.ints(node.input[0])
        tensor = attribute(node, "value") if node is not None and operator(node) == "Constant" else None
        if (tensor := self._stored.get(name, tensor)) is None:
            return None if node is None else attribute(node, "value_ints")
        load_tensor(tensor, self._path)
        return numpy_helper.to_array(tensor).ravel().tolist()

    def name(self) -> str:
        return next(self._names)

    def add(self, op: str, *inputs: str, output: str = "", **attributes: Any) -> str:
        output = output or self.name()
        self.put(helper.make_node(op, inputs, [output], self.name(), **attributes))
        return output

    def put(self, node: NodeProto) -> None:
        self._added.append(node)

    def constant(self, values: int | list[int]) -> str:
        """Adds a Constant node, since an old graph would have to list an initializer among its inputs."""
        return self.add("Constant", value=numpy_helper.from_array(np.array(values, np.int64)))

    def cast(self, name: str, to: int = TensorProto.FLOAT) -> str:
        return self.add("Cast", name, to=to)

    def finish(self) -> None:
        """Puts each node after those that it reads, as ONNX requires."""
        pending = [*self.graph.node, *self._added]
        makers = {name: index for index, node in enumerate(pending) for name in node.output if name}
        order: dict[int, None] = {}
        entered, stack = set(), [(index, False) for index in reversed(range(len(pending)))]
        while stack:  # not recursive: graphs are thousands of nodes deep
            index, ready = stack.pop()
            if ready:
                order[index] = None
            elif index not in entered:
                entered.add(index)
                stack += [(index, True), *((makers[name], False) for name in _reads(pending[index]) if name in makers)]
        ordered = [NodeProto.FromString(pending[index].SerializeToString()) for index in order]
        del self.graph.node[:]
        self.graph.node.extend(ordered)


def _without_weights(model: ModelProto) -> ModelProto:
    """Returns a copy whose large weights have only a type and a shape, so that inference need not copy gigabytes."""
    graph = model.graph
    stored = [
        TensorProto(name=each.name, data_type=each.data_type, dims=each.dims) if _is_weight(each) else each
        for each in graph.initializer
    ]
    light = helper.make_graph(graph.node, graph.name, graph.input, graph.output, stored, value_info=graph.value_info)
    return ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, functions=model.functions, graph=light
    )


def constant_value(constant: NodeProto) -> TensorProto | None:
    number = attribute(constant, "value_float")
    return attribute(constant, "value") if number is None else numpy_helper.from_array(np.array(number, np.float32))


def _is_weight(tensor: TensorProto) -> bool:
    """Inference reads the values of integers and of short tensors, which may be sizes or scales."""
    return tensor.data_type not in (TensorProto.INT32, TensorProto.INT64) and prod(tensor.dims) > 64


def _bodies(graph: GraphProto) -> list[GraphProto]:
    return [each.g for node in graph.node for each in node.attribute if each.HasField("g")]


def _reads(node: NodeProto) -> list[str]:
    bodies = [body for each in node.attribute if each.HasField("g") for body in graphs(each.g)]
    inner = [name for body in bodies for each in body.node for name in each.input]
    return [*node.input, *inner, *(value.name for body in bodies for value in body.output)]
