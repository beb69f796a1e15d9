"""An ONNX file, and the files of its external weights."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from ..engines.program import Role, TensorSpec
from ..errors import ReadError

_CAFFE = (".caffemodel", ".prototxt")
_DTYPES = {"float": "float32", "double": "float64", "float8e4m3fn": "float8_e4m3fn"}


@dataclass(frozen=True)
class Source:
    path: Path
    model: ModelProto  # its external weights are not loaded
    data_files: list[Path]

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        """With -1 and its name for each dynamic size. Before IR version 4, weights are listed among the inputs."""
        stored = {tensor.name for tensor in self.model.graph.initializer}
        return {
            value.name: declared(value, "input")._replace(
                axes=tuple(dim.dim_param for dim in value.type.tensor_type.shape.dim)
            )
            for value in self.model.graph.input
            if value.name not in stored
        }

    @property
    def shapeless(self) -> set[str]:
        """The inputs that do not even declare their number of axes. `inputs` shows them as scalars."""
        return {value.name for value in self.model.graph.input if not value.type.tensor_type.HasField("shape")}

    @property
    def files(self) -> list[Path]:
        return [self.path, *self.data_files]

    def digest(self) -> str:
        return digest(self.files)


def read_source(path: Path) -> Source:
    path = path.absolute()
    if path.suffix.lower() in _CAFFE:
        raise ReadError(
            f"{path} is a Caffe model, and TensorRT 10 dropped its Caffe parser. Convert the .prototxt and "
            ".caffemodel to ONNX, with caffe2onnx for example, and give the .onnx file."
        )
    try:
        content = path.read_bytes()
    except FileNotFoundError as error:
        raise ReadError(f"The ONNX model {path} does not exist. Check the path.") from error
    except OSError as error:
        raise ReadError(f"The ONNX model {path} cannot be opened ({error.strerror}). Check the path.") from error
    try:
        model = ModelProto.FromString(content)
    except DecodeError:
        model = ModelProto()
    if not (model.graph.output and model.opset_import):
        cause = "it is cut short, or of another format" if content else "it is empty"
        if content.startswith(b"version https://git-lfs"):
            cause = "it is only a Git LFS pointer"
        raise ReadError(f"trt-ext cannot read the ONNX model {path}: {cause}. Download or export it again.")
    files = {_place(tensor, path)[0] for tensor in _external(model)}
    return Source(path, model, sorted(files))


def load_weights(model: ModelProto, path: Path) -> None:
    """onnx's own loader refuses links, of which Hugging Face's cache is made."""
    for tensor in _external(model):
        load_tensor(tensor, path)


def load_tensor(tensor: TensorProto, path: Path) -> None:
    if tensor.data_location == TensorProto.EXTERNAL:
        file, offset, length = _place(tensor, path)
        with file.open("rb") as stream:
            stream.seek(offset)
            tensor.raw_data = stream.read(length or -1)
        tensor.data_location = TensorProto.DEFAULT
        del tensor.external_data[:]


def digest(files: Iterable[Path]) -> str:
    """Of the contents: names and dates do not identify a model."""
    total = hashlib.sha256()
    for file in files:
        try:
            with file.open("rb") as stream:
                while block := stream.read(1 << 20):
                    total.update(block)
        except OSError as error:
            raise ReadError(f"{file} cannot be read ({error.strerror}). Check its permissions.") from error
    return total.hexdigest()


def declared(value: ValueInfoProto, role: Role) -> TensorSpec:
    kind = value.type.WhichOneof("value")
    element = TensorProto.DataType.Name(value.type.tensor_type.elem_type).lower()
    dtype = _DTYPES.get(element, element) if kind in ("tensor_type", None) else str(kind).removesuffix("_type")
    shape = tuple(dim.dim_value if dim.dim_value > 0 else -1 for dim in value.type.tensor_type.shape.dim)
    return TensorSpec(value.name, role, dtype, shape, shape, shape)


def parameters(model: ModelProto) -> int:
    return sum(math.prod(tensor.dims) for graph in graphs(model.graph) for tensor in graph.initializer)


def graphs(graph: GraphProto) -> Iterator[GraphProto]:
    """The graph, and the bodies of its branches and loops."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        for body in [attribute.g] if attribute.type == onnx.AttributeProto.GRAPH else attribute.graphs:
            yield from graphs(body)


def nodes(model: ModelProto) -> list[NodeProto]:
    bodies = [*graphs(model.graph), *model.functions]
    return [node for body in bodies for node in body.node]


def _external(model: ModelProto) -> list[TensorProto]:
    stored = [tensor for graph in graphs(model.graph) for tensor in graph.initializer]
    constants = [attribute.t for node in nodes(model) for attribute in node.attribute if attribute.HasField("t")]
    return [tensor for tensor in (*stored, *constants) if tensor.data_location == TensorProto.EXTERNAL]


def _place(tensor: TensorProto, path: Path) -> tuple[Path, int, int]:
    """The file, the offset and the length, which is 0 for all the rest."""
    fields = {entry.key: entry.value for entry in tensor.external_data}
    location, numbers = fields.get("location", ""), [fields.get(key) or "0" for key in ("offset", "length")]
    if PureWindowsPath(location).anchor or ".." in PureWindowsPath(location).parts:
        raise ReadError(f"{path} keeps its weights outside its own folder, in {location}. Export it again.")
    if not all(map(str.isdecimal, numbers)):
        raise ReadError(f"{path} gives no valid place for its weight {tensor.name}. Export it again.")
    file, (offset, length) = path.parent / location, map(int, numbers)
    if not file.is_file():
        raise ReadError(f"The weights of {path} are in {location}, which is missing. Put that file beside it.")
    if file.stat().st_size < offset + max(length, 1):
        raise ReadError(f"{file} is cut short: it lacks the weight {tensor.name}. Download or export it again.")
    return file, offset, length
