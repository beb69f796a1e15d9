"""Looking things up in a model's main graph, and adding nodes to it."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper, shape_inference

from .source import graphs, load_tensor


def inferred(model: ModelProto) -> ModelProto:
    """A copy with the types and shapes that can be told. A graph that is wrong is left for the parser to explain."""
    with suppress(shape_inference.InferenceError, ValueError):
        return shape_inference.infer_shapes(model, data_prop=True)
    return model


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    return next((helper.get_attribute_value(each) for each in node.attribute if each.name == name), default)


def operator(node: NodeProto) -> str:
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


class Editor:
    """Its look-ups describe the graph as it was at first. `path` is the file beside the external weights."""

    def __init__(self, model: ModelProto, path: Path) -> None:
        self.graph, self._path = model.graph, path
        self.opset = max((each.version for each in model.opset_import if each.domain in ("", "ai.onnx")), default=0)
        self.producers = {name: node for node in self.graph.node for name in node.output}
        self.consumers: dict[str, list[NodeProto]] = defaultdict(list)
        for node in self.graph.node:
            for name in node.input:
                self.consumers[name].append(node)
        self._stored = {tensor.name: tensor for tensor in self.graph.initializer}
        known = inferred(model).graph
        self._types = {value.name: value.type.tensor_type for value in (*known.value_info, *known.input, *known.output)}
        taken = {name for body in graphs(self.graph) for node in body.node for name in (*node.input, *node.output)}
        self._names = (name for name in map("trt_ext/{}".format, count()) if name not in taken)
        self._added: list[NodeProto] = []

    def element_type(self, name: str) -> int:
        """0 where it is not known."""
        if name in self._stored:
            return self._stored[name].data_type
        return self._types[name].elem_type if name in self._types else 0

    def shape(self, name: str) -> list[int] | None:
        """With 0 for a size that is not known."""
        if name in self._stored:
            return list(self._stored[name].dims)
        known = name in self._types and self._types[name].HasField("shape")
        return [dim.dim_value for dim in self._types[name].shape.dim] if known else None

    def ints(self, name: str) -> list[int] | None:
        """The values of a constant."""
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
        """A node, since an old graph would have to list an initializer among its inputs."""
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


def _reads(node: NodeProto) -> list[str]:
    bodies = [body for each in node.attribute if each.HasField("g") for body in graphs(each.g)]
    inner = [name for body in bodies for each in body.node for name in each.input]
    return [*node.input, *inner, *(value.name for body in bodies for value in body.output)]
