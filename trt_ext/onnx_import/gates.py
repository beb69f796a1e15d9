"""Keeps TensorRT from fusing the matrix products of a gated unit, such as GEGLU, with the arithmetic after them.

On an H100, TensorRT for RTX 1.6 is off by 0.45 to 0.69 for such units. It treats a `Gemm` and a 2-D `MatMul` alike,
and fuses the bias, the activation and the gate into either. It fuses nothing across a `Gather`, so one that leaves
every column in place gives plain products and one pointwise kernel, which is how our own UNet runs.
"""

from __future__ import annotations

from itertools import product as pairs

from onnx import NodeProto, TensorProto, helper

from .editor import Editor, attribute, operator

ELEMENTWISE = {"Add", "Cast", "Div", "Erf", "Gelu", "Identity", "Mul", "Pow", "Relu", "Sigmoid", "Swish", "Tanh"}
ACTIVATION_DEPTH = 10  # Gelu, written out with tanh, is 8 operators deep.
_ARITHMETIC = ELEMENTWISE | {"Clip", "Elu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish", "Softplus"}
_CUTS = ("Slice", "Split")
_VIEWS = ("Cast", "Flatten", "Identity", "Reshape")


def gated_products(editor: Editor) -> list[NodeProto]:
    """The products that make the value and the gate of a unit, and those that read its result."""
    found = set()
    for node in editor.graph.node:
        if operator(node) != "Mul" or len(node.input) != 2 or not node.output:
            continue
        left, right = (_sources(editor, name) for name in node.input)
        for (one, _), (other, _) in pairs(left - right, right - left):
            first, second = editor.producers[one], editor.producers[other]
            shares_input = _origin(editor, first.input[0]) == _origin(editor, second.input[0])
            if shares_input and not (one == other and _is_known_to_be_right(editor, first)):
                found |= {one, other, *_closing_products(editor, node.output[0])}
    return [node for node in editor.graph.node if found.intersection(node.output)]


def separate_products(editor: Editor) -> None:
    for node in gated_products(editor):
        result, node.output[0] = node.output[0], editor.name()
        columns = editor.constant(list(range(_width(editor, node))))
        if len(node.input) < 3 or not node.input[2]:
            editor.add("Gather", node.output[0], columns, axis=-1, output=result)
            continue
        bias, beta = node.input[2], attribute(node, "beta", 1.0)
        element = editor.element_type(node.input[1])
        if beta != 1:
            bias = editor.add("Mul", bias, editor.cast(editor.add("Constant", value=_scalar(beta)), element))
        if editor.opset >= 11:
            del node.input[2]
        else:  # An older Gemm must have a bias.
            node.input[2] = editor.cast(editor.constant([0]), element)
        editor.add("Add", editor.add("Gather", node.output[0], columns, axis=-1), bias, output=result)


def _scalar(value: float) -> TensorProto:
    return helper.make_tensor("", TensorProto.FLOAT, [], [value])


def _width(editor: Editor, node: NodeProto) -> int:
    """The number of columns of a product with a weight matrix, or 0 for any other node."""
    shape = editor.shape(node.input[1]) if operator(node) in ("Gemm", "MatMul") and len(node.input) > 1 else None
    return shape[0 if attribute(node, "transB") else 1] if shape and len(shape) == 2 else 0


def _sources(editor: Editor, name: str) -> set[tuple[str, str]]:
    """The products of which the tensor is an activation, each with the part that was cut from it, if any."""
    sources, latest = set(), {(name, "")}
    for _ in range(ACTIVATION_DEPTH + 4):  # A bias, a cut and reshapes come before the activation.
        made = [(editor.producers[each], each, part) for each, part in latest if each in editor.producers]
        latest = set()
        for maker, each, part in made:
            if _width(editor, maker):
                sources.add((each, part))
            elif operator(maker) in _ARITHMETIC:
                latest.update((operand, part) for operand in maker.input)
            elif operator(maker) in (*_CUTS, *_VIEWS):
                latest.update((operand, each if maker.op_type in _CUTS else part) for operand in maker.input[:1])
    return sources


def _origin(editor: Editor, name: str) -> str:
    """The tensor of which this one is a cast or a reshape."""
    for _ in range(ACTIVATION_DEPTH):
        if (maker := editor.producers.get(name)) and operator(maker) in _VIEWS and maker.input:
            name = maker.input[0]
    return name


def _closing_products(editor: Editor, name: str) -> list[str]:
    views = [output for node in editor.consumers[name] if operator(node) in _VIEWS for output in node.output]
    readers = [node for each in (name, *views) for node in editor.consumers[each]]
    return [output for node in readers if _width(editor, node) for output in node.output]


def _is_known_to_be_right(editor: Editor, node: NodeProto) -> bool:
    """One product of three or more axes that is then cut in two is right, once `rewrites` has moved its bias."""
    readers = editor.consumers[node.output[0]]
    sums = [output for reader in readers if operator(reader) == "Add" for output in reader.output]
    is_cut = any(operator(cut) in _CUTS for name in (node.output[0], *sums) for cut in editor.consumers[name])
    return editor.is_main and is_cut and len(editor.shape(node.output[0]) or ()) > 2
