"""Saves a checkpoint's UNet as one ONNX model with its weights, for other tools."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import BinaryIO

import torch
from onnx import TensorProto, numpy_helper

from ...errors import ModelError
from ...files import remedy, replacing
from ...graph.onnx_file import to_model
from .checkpoint import Checkpoint
from .graph import unet_graph

_INLINE_LIMIT = 2**30  # protobuf stops at 2 GiB, and needs several times a file's size in memory


def export_onnx(checkpoint: Checkpoint, path: Path, dtype: str, progress: Callable[[float], None]) -> list[Path]:
    """Returns the files written: the model and, for a large one, its weights beside it."""
    graph = unet_graph(checkpoint.architecture, dtype)
    element = getattr(torch, dtype)
    data_path = Path(f"{path}.data")
    external = checkpoint.parameters * element.itemsize > _INLINE_LIMIT
    if path.suffix.lower() != ".onnx" or path.is_dir():  # a slip of the hand must not overwrite a checkpoint
        raise ModelError(f"{path} is a folder, or does not end in .onnx. Give a name such as unet.onnx.")
    try:
        if external and data_path.exists() and not _refers_to(path, data_path):
            raise ModelError(f"{data_path} may hold another model's weights. Move it, or give another name.")
        path.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as files:
            draft = files.enter_context(replacing(path))
            data = files.enter_context(files.enter_context(replacing(data_path)).open("wb")) if external else None
            stored = []
            for key in graph.weights:
                tensor = numpy_helper.from_array(checkpoint.read(key).to(element).numpy(), key)
                stored.append(_moved_out(tensor, data, data_path.name) if data else tensor)
                progress(len(stored) / len(graph.weights))
            draft.write_bytes(to_model(graph, stored).SerializeToString())
    except OSError as error:
        raise ModelError(f"{path} cannot be written ({error.strerror}). {remedy(error)}") from error
    return [path, data_path] if external else [path]


def _refers_to(model: Path, data: Path) -> bool:
    """A model that was renamed still keeps its weights under the old name, which the new export would take."""
    return model.is_file() and data.name.encode() in model.read_bytes()


def _moved_out(tensor: TensorProto, data: BinaryIO, location: str) -> TensorProto:
    stub = TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims)
    stub.data_location = TensorProto.EXTERNAL
    data.write(bytes(-data.tell() % 4096))  # so that readers can map it
    for key, value in (("location", location), ("offset", data.tell()), ("length", data.write(tensor.raw_data))):
        stub.external_data.add(key=key, value=str(value))
    return stub
