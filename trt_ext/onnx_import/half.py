"""fp32 to fp16. A strongly typed TensorRT has no flag for it, so the graph is converted."""

from __future__ import annotations

import logging
from pathlib import Path

from onnx import ModelProto

from ..errors import BuildError
from ..runtime.extras import require
from .editor import Editor, inferred
from .source import load_weights, nodes

_PRODUCTS = {"Attention", "Conv", "ConvTranspose", "Einsum", "GRU", "Gemm", "LSTM", "MatMul", "RNN"}
_log = logging.getLogger("trt_ext")


def to_half(model: ModelProto, path: Path) -> ModelProto:
    """The inputs and outputs keep their types."""
    if _PRODUCTS.isdisjoint(node.op_type for node in nodes(model)):
        _log.info("%s has no matrix product or convolution that fp16 would speed up, so it is not converted.", path)
        return model
    require("onnxruntime", "Converting to fp16")
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model = inferred(model)  # before the weights are loaded: it takes no model above 2 GiB
    stored = {tensor.name for tensor in model.graph.initializer}
    kept = [value.name for value in (*model.graph.input, *model.graph.output) if value.name not in stored]
    load_weights(model, path)
    try:
        model = convert_float_to_float16(model, keep_io_types=kept, disable_shape_infer=True)
    except (AssertionError, ValueError) as error:
        raise BuildError(f"{path} cannot be converted to fp16 ({error!r}). Build it without fp16.") from error
    Editor(model, path).finish()  # the converter leaves its casts at the end
    return model
