"""Finds the constants that a conversion to fp16 would falsify.

The converter clamps every constant to fp16's range, so `x / 1e6` would become `x / 65504`. That does no harm to an
attention mask, to a bound or to most epsilons, and `norms` gives a norm its own constants back.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, numpy_helper

from .editor import PRODUCTS, Editor, constant_value, operator
from .norms import MOVES, norm_nodes
from .source import graphs, load_tensor

_LARGEST = float(np.finfo(np.float16).max)
_SMALLEST = 3e-6  # Below this, fp16 rounds a number by more than 1%.
_CARRIERS = MOVES | {"Concat", "Gather", "ScatterND", "Slice", "Split", "Trilu", "Where"}
_COMPARISONS = {"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"}
_VALUE_BLIND = _COMPARISONS | {"Shape", "Size"}  # They give the same for 65504 as for anything larger.
_MASK_INPUTS = {"Attention": 3, "Softmax": 0}


def falsified_constant(model: ModelProto, path: Path) -> tuple[str, float] | None:
    """Returns the name and the extreme value of the first such constant."""
    flow = _Flow(model, path)
    for name, tensor in _constants(model):
        values = _values(tensor, path)
        low, high = float(values.min(initial=0)), float(values.max(initial=0))
        in_norms = flow.in_norms if values.size == 1 else set()
        for value in (low, high):
            if abs(value) > _LARGEST and not flow.takes_large(name, value > 0, in_norms):
                return name, value
        if 0 < max(high, -low) < _SMALLEST and values.size == 1 and not flow.takes_small(name):
            return name, low or high
    return None


class _Flow:
    """Follows a constant through the nodes that read it, in all of a model's graphs."""

    def __init__(self, model: ModelProto, path: Path) -> None:
        editors = list(Editor(model, path).with_bodies())
        self.in_norms = {node.output[0] for editor in editors for node in norm_nodes(editor)}
        self._outputs = {value.name for graph in graphs(model.graph) for value in graph.output}
        self._readers: dict[str, list[tuple[NodeProto, int]]] = defaultdict(list)
        self._activations: set[str] = set()  # These are computed from a product's result, which a mask is not.
        for node in (node for graph in graphs(model.graph) for node in graph.node if node.output):
            for index, name in enumerate(node.input):
                self._readers[name].append((node, index))
            reads_one = operator(node) not in _VALUE_BLIND and self._activations.intersection(node.input)
            if reads_one or operator(node) in PRODUCTS:
                self._activations.update(node.output)

    def takes_large(self, constant: str, is_positive: bool, in_norms: set[str]) -> bool:
        """Whether the value serves only as a bound, in a comparison, or as a mask before a softmax."""
        pending: list[tuple[str, bool | None]] = [(constant, is_positive)]  # The sign is None after arithmetic.
        seen = set(pending)
        while pending:
            name, sign = pending.pop()
            if name in self._outputs:
                return False
            for node, index in self._readers[name]:
                kind = operator(node)
                is_restored = name == constant and node.output[0] in in_norms
                if is_restored or kind in _VALUE_BLIND or _MASK_INPUTS.get(kind) == index:
                    continue
                if sign is not None and _is_bound(kind, index, sign) and name not in self._activations:
                    continue
                scales_a_mask = kind == "Mul" and self._activations.isdisjoint(node.input)
                if not (kind in _CARRIERS or kind in ("Add", "Max", "Min", "Neg", "Sub") or scales_a_mask):
                    return False
                following = {(output, sign if kind in _CARRIERS else None) for output in node.output}
                pending += following - seen
                seen |= following
        return True

    def takes_small(self, constant: str) -> bool:
        """Whether the value is no factor, no divisor, and no floor under a logarithm."""
        for node in self._computing_with(constant):
            if node.output[0] in self.in_norms:
                continue
            after = map(operator, self._computing_with(node.output[0]))
            if operator(node) in ("Div", "Log", "Mul", "Pow", "Reciprocal") or "Log" in after:
                return False
        return True

    def _computing_with(self, name: str) -> list[NodeProto]:
        """Returns the nodes that read a tensor, past those that only move it."""
        found, pending, seen = [], [name], {name}
        while pending:
            for node, _ in self._readers[pending.pop()]:
                if operator(node) not in _CARRIERS:
                    found.append(node)
                elif node.output[0] not in seen:
                    seen.add(node.output[0])
                    pending.append(node.output[0])
        return found


def _is_bound(kind: str, index: int, is_positive: bool) -> bool:
    """Whether the input limits values only on the side where fp16 ends anyway."""
    return kind == ("Min" if is_positive else "Max") or (kind, index) == ("Clip", 2 if is_positive else 1)


def _constants(model: ModelProto) -> Iterator[tuple[str, TensorProto]]:
    for graph in graphs(model.graph):
        yield from ((tensor.name, tensor) for tensor in graph.initializer)
        for node in graph.node:
            is_constant = operator(node) in ("Constant", "ConstantOfShape") and node.output
            if is_constant and (tensor := constant_value(node)) is not None:
                yield node.output[0], tensor


def _values(tensor: TensorProto, path: Path) -> np.ndarray:
    """Returns the finite values of an fp32 tensor. External weights are read into a copy, so that they do not stay."""
    if tensor.data_type != TensorProto.FLOAT:
        return np.empty(0)
    if tensor.data_location == TensorProto.EXTERNAL:
        load_tensor(tensor := TensorProto.FromString(tensor.SerializeToString()), path)
    try:
        values = numpy_helper.to_array(tensor)
    except (TypeError, ValueError):  # The parser explains a malformed tensor.
        return np.empty(0)
    finite = np.isfinite(values)
    return values if finite.all() else values[finite]
