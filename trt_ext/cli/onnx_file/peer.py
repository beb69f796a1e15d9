"""The model as its file has it, on ONNX Runtime on the CPU: what engines are compared with."""

from __future__ import annotations

from collections.abc import Callable

from ...errors import RunError, UnavailableError
from ...onnx_import.source import Source
from ...runtime.extras import require
from .engines import Feed


def onnx_runtime(source: Source) -> Callable[[Feed], Feed]:
    ort, inputs = require("onnxruntime", "Comparing with ONNX Runtime"), source.inputs
    ort.set_default_logger_severity(4)  # it raises what matters
    try:
        session = ort.InferenceSession(str(source.path), providers=["CPUExecutionProvider"])
    except Exception as error:  # its exceptions share no base but this
        raise UnavailableError(f"ONNX Runtime cannot load {source.path} ({error}). Use `trt-ext run`.") from error
    names = [output.name for output in session.get_outputs()]

    def infer(feed: Feed) -> Feed:
        try:
            typed = {name: value.astype(inputs[name].dtype, copy=False) for name, value in feed.items()}
            return dict(zip(names, session.run(None, typed), strict=True))
        except Exception as error:
            raise RunError(f"ONNX Runtime failed ({error}). Give inputs that suit the model, by --input.") from error

    return infer
