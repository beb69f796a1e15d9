"""Tells which revision of the rewrites a model needs, so that a correction rebuilds only the engines it concerns."""

from __future__ import annotations

from onnx import TensorProto

from ..engines import turing
from ..engines.toolchain import TENSORRT, Toolchain
from .constants import falsified_constant
from .editor import PRODUCTS, Editor, operator
from .gates import gated_products
from .half import is_worth_converting
from .norms import half_norm_nodes, norm_nodes
from .source import Source
from .support import unsigned_quantiser

LATEST = 3
_REWRITTEN = {"GatherElements", "GroupNormalization", "InstanceNormalization"}


def revision(source: Source, fp16: bool, toolchain: Toolchain) -> int:
    """The number of the last change to what a build makes of this model. It is part of an engine's identity.

    Revision 2 keeps written-out norms in fp32, separates gated products, and refuses fp32 products on Turing. It
    also rewrites within branches and loops, and converts no model whose constants fp16 cannot hold.
    Revision 3 refuses quantising to uint8, which TensorRT took for int8.
    """
    if toolchain.runner == TENSORRT and unsigned_quantiser(source.model, source.path):
        return 3
    if source.model.functions:  # They are inlined now, and may hold any of those.
        return 2
    converted = fp16 and is_worth_converting(source.model)
    if converted and falsified_constant(source.model, source.path):
        return 2
    for editor in Editor(source.model, source.path).with_bodies():
        if not editor.is_main and _REWRITTEN.intersection(map(operator, editor.graph.node)):
            return 2
        if gated_products(editor) or (norm_nodes(editor) if converted else half_norm_nodes(editor)):
            return 2
        if toolchain.target == turing.TARGET and not converted and _has_fp32_product(editor):
            return 2
    return 1


def _has_fp32_product(editor: Editor) -> bool:
    products = [node for node in editor.graph.node if operator(node) in PRODUCTS - {"Conv", "ConvTranspose"}]
    return any(editor.element_type(name) != TensorProto.FLOAT16 for node in products for name in node.input[:1])
