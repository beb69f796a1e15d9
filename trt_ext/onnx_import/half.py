"""Converts a graph from fp32 to fp16, for which a strongly typed TensorRT has no flag."""

from __future__ import annotations

import logging
from pathlib import Path

from onnx import ModelProto

from ..errors import BuildError
from ..runtime.extras import require
from .constants import falsified_constant
from .editor import PRODUCTS, Editor, inferred
from .norms import extreme_constants, widen_norms
from .source import load_weights, nodes

_log = logging.getLogger("trt_ext")


def is_worth_converting(model: ModelProto) -> bool:
    return any(node.op_type in PRODUCTS for node in nodes(model))


def to_half(model: ModelProto, path: Path) -> ModelProto:
    """Returns the model in fp16. Its inputs and outputs keep their types, and written-out norms stay in fp32.

    A model that would gain nothing, or whose constants would be falsified, is returned as it is.
    """
    if not is_worth_converting(model):
        _log.info("%s has no matrix product or convolution that fp16 would speed up, so it is not converted.", path)
        return model
    if constant := falsified_constant(model, path):
        _log.warning("%s is not converted to fp16, which cannot hold its constant %s (%g).", path, *constant)
        return model
    require("onnxruntime", "Converting to fp16")
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = inferred(model)  # before the weights are loaded: it takes no model above 2 GiB
    stored = {tensor.name for tensor in model.graph.initializer}
    kept = [value.name for value in (*model.graph.input, *model.graph.output) if value.name not in stored]
    constants = list(map(extreme_constants, Editor(model, path).with_bodies()))
    load_weights(model, path)
    try:
        model = convert_float_to_float16(model, keep_io_types=kept, disable_shape_infer=True)
    except (AssertionError, ValueError) as error:
        raise BuildError(f"{path} cannot be converted to fp16 ({error!r}). Build it without fp16.") from error
    Editor(model, path).finish()  # The converter leaves its casts at the end.
    for editor, exact in zip(Editor(model, path).with_bodies(), constants, strict=True):
        widen_norms(editor, exact)
        editor.finish()
    return model
