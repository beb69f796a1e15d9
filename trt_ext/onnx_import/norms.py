"""Keeps in fp32 the norms that an exporter has written out, since the square of 256 already overflows fp16.

Exporters write a norm in many ways, so no fixed pattern is matched. A norm is a sum of squares, the statistics that
are computed with it, and the nodes that apply those statistics to the full tensor.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, numpy_helper

from .editor import Editor, operator

_WHOLE_NORMS = {"LRN", "LpNormalization", "MeanVarianceNormalization", "RMSNormalization"}
_SUMS_OF_SQUARES = {"GlobalLpPool", "LpPool", "ReduceL2", "ReduceSumSquare"}
_SUMS = {"AveragePool", "GlobalAveragePool", "ReduceMean", "ReduceSum"} | _SUMS_OF_SQUARES
_ARITHMETIC = {"Abs", "Add", "Clip", "Div", "Max", "Min", "Mul", "Neg", "Pow", "Reciprocal", "Relu", "Sqrt", "Sub"}
MOVES = {"Cast", "Expand", "Flatten", "Identity", "Pad", "Reshape", "Squeeze", "Tile", "Transpose", "Unsqueeze"}
_STEPS = _ARITHMETIC | MOVES
_INTEGERS = (TensorProto.INT32, TensorProto.INT64)
_HALF = np.finfo(np.float16)


def norm_nodes(editor: Editor) -> list[NodeProto]:
    """The nodes of the graph's written-out norms, in the graph's order."""
    nodes = [node for node in editor.graph.node if node.input and node.output]
    small = _small_tensors(editor)
    found = {node.output[0] for node in nodes if _kind(node) in _WHOLE_NORMS}
    statistics = [node for node in nodes if _kind(node) in _SUMS_OF_SQUARES]
    for square in filter(lambda node: _is_square(editor, node), nodes):
        for path in _paths_to_sums(editor, square):
            found.update(node.output[0] for node in path)
            statistics.append(path[-1])

    followed = set()
    while statistics:  # Each statistic is followed until it meets a full tensor.
        if (name := statistics.pop().output[0]) not in followed:
            followed.add(name)
            readers = [node for node in editor.consumers[name] if _kind(node) in _STEPS | _SUMS and node.output]
            found.update([name, *(node.output[0] for node in readers)])
            statistics += [node for node in readers if node.output[0] in small or _kind(node) in MOVES]

    for node in reversed(nodes):  # What those nodes read may be a mean, a count of elements, or another product.
        for name in _operands(node) if node.output[0] in found else ():
            maker = editor.producers.get(name)
            if maker is None or _kind(maker) not in _STEPS | _SUMS:
                continue
            is_summed = _kind(node) in _SUMS and _kind(maker) in ("Abs", "Mul", "Pow")
            if name in small or is_summed or _kind(maker) == "Sub":
                found.add(name)
    return [node for node in nodes if node.output[0] in found]


def extreme_constants(editor: Editor) -> dict[str, TensorProto]:
    """The fp32 scalars of the norms that fp16 cannot hold, such as an epsilon of 1e-12, by name."""
    constants = {}
    for name in {name for node in norm_nodes(editor) for name in _operands(node)}:
        value = editor.scalar(name)
        if value is None or value.dtype != np.float32:
            continue
        if 0 < abs(value.item()) < float(_HALF.tiny) or abs(value.item()) > float(_HALF.max):
            constants[name] = numpy_helper.from_array(value)
    return constants


def half_norm_nodes(editor: Editor, converted: bool = False) -> list[NodeProto]:
    """Those of `norm_nodes` that have fp16 tensors."""
    nodes = norm_nodes(editor)
    return [node for node in nodes if any(_is_half(editor, n, converted) for n in (*_operands(node), node.output[0]))]


def widen_norms(editor: Editor, constants: Mapping[str, TensorProto] | None = None) -> None:
    """Computes the norms in fp32. Every tensor keeps its name and its type for the nodes outside them.

    A graph that was converted to fp16 comes with the `extreme_constants` that it had before.
    """
    converted, wide = constants is not None, dict[str, str]()
    for node in half_norm_nodes(editor, converted):
        for index, name in enumerate(_operands(node)):
            if _is_half(editor, name, converted):
                if name not in wide:
                    exact = (constants or {}).get(name)
                    wide[name] = editor.cast(name) if exact is None else editor.add("Constant", value=exact)
                for reader in _squeezes(node) or [node]:
                    reader.input[index] = wide[name]
        if _is_half(editor, name := node.output[0], converted):
            node.output[0] = wide[name] = editor.name()
            editor.add("Cast", wide[name], output=name, to=TensorProto.FLOAT16)
            for target in (each for each in node.attribute if each.name == "to"):
                target.i = TensorProto.FLOAT
            for branch in _branches(node):
                del branch.value_info[:]
                branch.output[0].type.tensor_type.elem_type = TensorProto.FLOAT


def _is_half(editor: Editor, name: str, converted: bool) -> bool:
    """ONNX cannot tell the types behind an operator that it does not know. The converter has made those fp16."""
    element = editor.element_type(name)
    return element == TensorProto.FLOAT16 or (converted and bool(name) and not element)


def _kind(node: NodeProto) -> str:
    return "Squeeze" if _squeezes(node) else operator(node)


def _branches(node: NodeProto) -> list[GraphProto]:
    return [each.g for each in node.attribute] if operator(node) == "If" else []


def _squeezes(node: NodeProto) -> list[NodeProto]:
    """torch exports `squeeze` of a dynamic shape as an If. Returns the nodes of its branches, if this node is one."""
    inner = [each for branch in _branches(node) for each in branch.node if operator(each) != "Constant"]
    is_squeeze = sorted(map(operator, inner)) == ["Identity", "Squeeze"]
    return inner if is_squeeze and len({tuple(each.input[:1]) for each in inner}) == 1 else []


def _operands(node: NodeProto) -> list[str]:
    """The inputs that hold numbers to compute with, each at its own index. Axes and shapes are left out."""
    if inner := _squeezes(node):
        return list(inner[0].input[:1])
    if _kind(node) == "Pad":
        return [name if index in (0, 2) else "" for index, name in enumerate(node.input)]
    return list(node.input if _kind(node) in _ARITHMETIC | _WHOLE_NORMS else node.input[:1])


def _is_square(editor: Editor, node: NodeProto) -> bool:
    """A higher power counts too, and so does one whose exponent is not known."""
    if _kind(node) == "Pow" and len(node.input) == 2:
        exponent = editor.scalar(node.input[1])
        return exponent is None or exponent.item() > 1
    return _kind(node) == "Mul" and len(set(node.input)) == 1


def _paths_to_sums(editor: Editor, node: NodeProto) -> list[list[NodeProto]]:
    """The ways from the node to a sum, along which its values are only moved, scaled or offset."""
    paths = []
    for reader in editor.consumers[node.output[0]]:
        has_scalar = any(editor.scalar(name) is not None for name in reader.input[:2] if name != node.output[0])
        is_step = _kind(reader) in MOVES or (_kind(reader) in ("Add", "Div", "Mul") and has_scalar)
        if _kind(reader) in _SUMS and reader.output:
            paths.append([node, reader])
        elif is_step and reader.output and editor.comes_before(node, reader):
            paths += [[node, *rest] for rest in _paths_to_sums(editor, reader)]
    return paths


def _small_tensors(editor: Editor) -> set[str]:
    """The tensors that depend on the model's inputs only through sums and counts."""
    small = {"", *editor.constants}
    for node in editor.graph.node:
        kind = _kind(node)
        is_count = kind == "Cast" and any(editor.element_type(name) in _INTEGERS for name in node.input)
        if kind in _SUMS or is_count or (kind in _STEPS and small.issuperset(_operands(node))):
            small.update(node.output)
    return small
