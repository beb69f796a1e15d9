"""Writes the same arithmetic in forms that cannot meet known faults."""

from __future__ import annotations

import logging
import math
from itertools import combinations
from pathlib import Path

from onnx import ModelProto, NodeProto, TensorProto, helper

from .editor import Editor, attribute, operator
from .gates import ACTIVATION_DEPTH, ELEMENTWISE, separate_products
from .norms import widen_norms

_EPSILON = 1e-5  # ONNX's default. TensorRT for RTX 1.6's fused kernel uses it, whatever it is given.
_LEAST_EPSILON = 1e-20
_log = logging.getLogger("trt_ext")


def rewrite(model: ModelProto, path: Path) -> None:
    """Changes the model in place. A change to what this makes of a graph needs a new number in `revision`."""
    for rewrite_graph in (_apply_rules, widen_norms, separate_products):
        for editor in Editor(model, path).with_bodies():
            rewrite_graph(editor)
            editor.finish()


def _apply_rules(editor: Editor) -> None:
    for node in list(editor.graph.node):
        if (rule := _RULES.get(operator(node))) and node.input and node.output and rule(editor, node):
            _log.debug("Rewrote %s (%s) by %s.", node.name or node.output[0], node.op_type, rule.__name__)


def _instance_norm(editor: Editor, node: NodeProto) -> bool:
    """torch exports group_norm as an InstanceNormalization of the groups."""
    if not (element := _element_of_norm(editor, node)):
        return False
    x, gain, bias = node.input
    _become_reshape(editor, node, _normalised(editor, node, _centred(editor, x, 0, element), gain, bias, element))
    return True


def _group_norm(editor: Editor, node: NodeProto) -> bool:
    """Writes it as an InstanceNormalization, since TensorRT for RTX 1.6 takes one group for one per channel."""
    if not (element := _element_of_norm(editor, node)):
        return False
    (x, gain, bias), count = node.input, attribute(node, "num_groups", 0)
    ones, zeros = (editor.cast(editor.constant([value] * count), element) for value in (1, 0))
    h = _normalised(editor, node, _centred(editor, x, count, element), ones, zeros, element)
    # There is a gain for each channel or, before opset 21, for each group.
    rows = editor.add("Concat", editor.constant([0]), editor.add("Shape", gain), editor.constant([-1]), axis=0)
    gain, bias = (editor.add("Reshape", each, editor.constant([1, -1, 1])) for each in (gain, bias))
    _become_reshape(editor, node, editor.add("Add", editor.add("Mul", editor.add("Reshape", h, rows), gain), bias))
    return True


def _element_of_norm(editor: Editor, node: NodeProto) -> int:
    """Returns the norm's ONNX type, or 0 if the node is malformed or its type is not known."""
    return next(filter(None, map(editor.element_type, node.input)), 0) if len(node.input) == 3 else 0


def _centred(editor: Editor, x: str, count: int, element: int) -> str:
    """Returns `x` as [batch, groups, rest], less each group's mean. A `count` of 0 makes each channel a group.

    ONNX's own definition takes the variance as E[x²] - E[x]², and is then off by 0.2 at a mean of 1000.
    """
    groups = editor.add("Reshape", x, editor.constant([0, count, -1]))
    mean = editor.cast(editor.add("GlobalAveragePool", editor.cast(groups)), element)  # an fp16 sum would overflow
    return editor.add("Sub", groups, mean)


def _normalised(editor: Editor, node: NodeProto, groups: str, gain: str, bias: str, element: int) -> str:
    """Normalises the groups. For an epsilon other than TensorRT's, their values are scaled first, in fp32."""
    epsilon = attribute(node, "epsilon", _EPSILON)
    if math.isclose(epsilon, _EPSILON, rel_tol=1e-3):
        return editor.add("InstanceNormalization", groups, gain, bias)
    factor = helper.make_tensor("", TensorProto.FLOAT, [], [math.sqrt(_EPSILON / max(epsilon, _LEAST_EPSILON))])
    scaled = editor.add("Mul", editor.cast(groups), editor.add("Constant", value=factor))
    return editor.cast(editor.add("InstanceNormalization", scaled, editor.cast(gain), editor.cast(bias)), element)


def _become_reshape(editor: Editor, node: NodeProto, result: str) -> None:
    """Gives `result` the shape of the node's input, and the name of its output."""
    shape = editor.add("Shape", node.input[0])
    node.CopyFrom(helper.make_node("Reshape", [result, shape], list(node.output), node.name))


def _wrap_indices(editor: Editor, node: NodeProto) -> bool:
    """TensorRT's parser passes negative indices on as they are, to a layer that does not promise to take them."""
    if len(node.input) != 2:
        return False
    indices = editor.cast(node.input[1], TensorProto.INT64)
    size = editor.add("Gather", editor.add("Shape", node.input[0]), editor.constant(attribute(node, "axis", 0)))
    negative = editor.add("Less", indices, editor.constant(0))
    node.input[1] = editor.add("Where", negative, editor.add("Add", indices, size), indices)
    return True


def _bias_after_split(editor: Editor, node: NodeProto) -> bool:
    """Of a gated unit such as GEGLU, TensorRT for RTX 1.6 loses the gate's half of a bias added before the split."""
    whole = node.output[0]
    cuts = [cut for cut in editor.consumers[whole] if operator(cut) in ("Slice", "Split") and cut.input[0] == whole]
    reaches = [_reach(editor, part) for cut in cuts for part in cut.output]
    if not any(one & other for one, other in combinations(reaches, 2)) or not (terms := _terms(editor, node)):
        return False
    product, bias = terms
    shape, bias_shape = editor.shape(whole), editor.shape(bias)
    if shape and bias_shape and bias_shape[-1] > 1 and all(_cuts_last_axis(editor, cut, len(shape)) for cut in cuts):
        bias = editor.add("Reshape", bias, editor.constant([1] * (len(shape) - len(bias_shape)) + bias_shape))
    else:
        bias = editor.add("Expand", bias, editor.add("Shape", product))
    for cut in cuts:
        bias_cut = NodeProto()
        bias_cut.CopyFrom(cut)
        bias_cut.name, bias_cut.input[0], cut.input[0] = editor.name(), bias, product
        for index, part in enumerate(list(cut.output)):
            cut.output[index], bias_cut.output[index] = editor.name(), editor.name()
            editor.add("Add", cut.output[index], bias_cut.output[index], output=part)
        editor.put(bias_cut)
    for reader in editor.consumers[whole]:
        if operator(reader) == "Shape":  # torch's chunk asks; the sum is then left unused
            reader.input[0] = product
    return True


def _terms(editor: Editor, node: NodeProto) -> tuple[str, str] | None:
    """The matrix product and the bias whose sum the node is."""
    if node.op_type == "Gemm":
        if len(node.input) < 3 or not node.input[2] or attribute(node, "beta", 1.0) != 1:
            return None
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        return editor.add("Gemm", *node.input[:2], **attributes), node.input[2]
    for product, bias in zip(node.input, reversed(node.input), strict=True):
        maker, shape = editor.producers.get(product), editor.shape(bias)
        is_bias = shape is not None and set(shape[:-1]) <= {1} and len(shape) <= len(editor.shape(product) or "xx")
        if maker is not None and operator(maker) in ("MatMul", "Gemm") and is_bias:
            return product, bias
    return None


def _cuts_last_axis(editor: Editor, cut: NodeProto, rank: int) -> bool:
    if cut.op_type == "Split":
        return attribute(cut, "axis", 0) in (-1, rank - 1)
    axes = editor.ints(cut.input[3]) if len(cut.input) > 3 else attribute(cut, "axes")
    return axes in ([-1], [rank - 1])


def _reach(editor: Editor, name: str) -> set[str]:
    """The tensors that an activation could make of this one. Those of a gate and of its value meet."""
    reached, latest = set(), {name}
    for _ in range(ACTIVATION_DEPTH):
        readers = [node for each in latest for node in editor.consumers[each] if node.op_type in ELEMENTWISE]
        latest = {output for node in readers for output in node.output}
        reached |= latest
    return reached


_RULES = {
    "Add": _bias_after_split,
    "GatherElements": _wrap_indices,
    "Gemm": _bias_after_split,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
}
