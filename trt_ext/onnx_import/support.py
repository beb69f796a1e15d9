"""Which of a model's operators the installed TensorRT lacks, and what to do about them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from onnx import ModelProto, NodeProto, TensorProto

from ..engines.plans import new_parser
from ..errors import ParseError
from ..runtime.flavours import flavour
from .editor import Editor, attribute, operator
from .source import nodes

# The parser of TensorRT for RTX 1.6 and 1.7 claims these, but it has neither a plugin nor a kernel for them.
_CLASSIC_ONLY = {"NonMaxSuppression", "NonZero", "RoiAlign"}
_NEED_A_PLUGIN = _CLASSIC_ONLY | {
    "CausalConvWithState",
    "GroupQueryAttention",
    "LinearAttention",
    "MatMulNBits",
    "QMoE",
}
# The parser goes by an operator's name alone, and takes this one for ONNX's own, which has other inputs.
_MISTAKEN = {"com.microsoft.Attention"}
_QUANTISED = ("Integer", "QLinear", "Quantize", "QAttention", "QGemm", "NBits", "Bnb4")


def lacking_operators(model: ModelProto) -> dict[str, list[NodeProto]]:
    """Returns the nodes of each such operator. The parser itself stops at the first, and misses some."""
    _builder, _network, parser = new_parser()
    own = {(function.domain, function.name) for function in model.functions}
    absent = set() if flavour().has_plugins else _NEED_A_PLUGIN
    lacking = defaultdict(list)
    for node in (node for node in nodes(model) if (node.domain, node.op_type) not in own):
        if node.op_type in absent or operator(node) in _MISTAKEN or not parser.supports_operator(node.op_type):
            lacking[operator(node)].append(node)
    return dict(lacking)


def unsigned_quantiser(model: ModelProto, path: Path) -> NodeProto | None:
    """Returns a node that quantises to uint8, which ONNX also does where no type is given."""
    if not any(node.op_type == "QuantizeLinear" for node in nodes(model)):
        return None
    for editor in Editor(model, path).with_bodies():
        for node in (node for node in editor.graph.node if node.op_type == "QuantizeLinear"):
            zero_point = "".join(node.input[2:3])
            element = editor.element_type(zero_point) if zero_point else attribute(node, "output_dtype")
            if element == TensorProto.UINT8 or not (zero_point or element):
                return node
    return None


def refuse_types(model: ModelProto, path: Path) -> None:
    """Refuses those types which the parser would mistake, or refuse without naming the tensor."""
    for value in (*model.graph.input, *model.graph.output):
        if value.type.tensor_type.elem_type == TensorProto.INT16:
            raise ParseError(f"{value.name} is of type int16, which TensorRT lacks. Export the model with int32 there.")
    if node := unsigned_quantiser(model, path):  # The parser would take it for int8, and cut off half of the values.
        raise ParseError(
            f"TensorRT cannot quantise to uint8, as the node {_name(node)} (QuantizeLinear) does. "
            "Use the model's unquantised file, or quantise it symmetrically to int8."
        )


def explain(lacking: Mapping[str, Sequence[NodeProto]]) -> str:
    """Returns sentences that name each operator with a node that needs it, and the next step."""
    needs = []
    for name, (first, *others) in lacking.items():
        node = _name(first)
        needs.append(
            f"no operator {name}, which the node {node} {f'and {len(others)} more need' if others else 'needs'}"
        )
    return f"{flavour().name} {flavour().version} has {'; '.join(needs)}. {_advice(list(lacking))}"


def _name(node: NodeProto) -> str:
    return node.name or "".join(node.output[:1])


def _advice(names: Sequence[str]) -> str:
    if any(part in name for name in names for part in _QUANTISED):
        return "The model is quantised for ONNX Runtime. Use its unquantised file, with fp16 if you like."
    if any(name.startswith("com.microsoft") for name in names):
        return "The model is optimised for ONNX Runtime. Use the file as it was first exported."
    if _CLASSIC_ONLY.issuperset(names):
        return "Use classic TensorRT (TRT_EXT_TENSORRT=classic), or export the model without that step."
    plugin = ", or name the folder of a plugin for it" if flavour().has_plugins else ""
    return f"Export the model without that step{plugin}."
