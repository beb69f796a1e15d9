"""Opens a safetensors or .ckpt file, by its content, and says what a file is when it is neither."""

from __future__ import annotations

import pickle
import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from safetensors import SafetensorError, safe_open

from ..errors import ModelError

if TYPE_CHECKING:
    from torch import Tensor

_AGAIN = "Download it again."
_IMPOSTORS = (
    (rb"\Z", f"is empty. {_AGAIN}"),
    (rb"version https://git-lfs", "is a Git LFS pointer, not the model itself. Run `git lfs pull`, or download it."),
    (rb"(\xef\xbb\xbf)?\s*<", "is an HTML page, not a model. Download it again from the file's direct link."),
    (rb"GGUF", "is a GGUF file, whose quantised weights we cannot run. Give the .safetensors version."),
    (rb"\x80[\x02-\x05]", "is a bare pickle, which we cannot open safely. Convert it to .safetensors."),
)

# Training leaves these beside the weights of many real .ckpt files. Each is read as an inert object.
_TRAINING_LEFTOVERS = (
    "pytorch_lightning.callbacks.model_checkpoint.ModelCheckpoint",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "numpy.dtype",
)


class TensorFile(NamedTuple):
    shapes: dict[str, tuple[int, ...]]
    read: Callable[[str], Tensor]
    metadata: dict[str, str]
    is_safetensors: bool


def open_tensors(path: Path) -> TensorFile:
    try:
        with path.open("rb") as file:
            start = file.read(256)
    except FileNotFoundError:
        raise ModelError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise ModelError(f"{path} cannot be read ({error.strerror}). Check the path and its permissions.") from error
    if start[5:9] == b"\0\0\0{":  # the header's length, then the header
        return _open_safetensors(path)
    if start.startswith(b"PK\x03\x04"):
        return _open_ckpt(path)
    for pattern, problem in _IMPOSTORS:
        if re.match(pattern, start):
            raise ModelError(f"{path} {problem}")
    raise ModelError(
        f"{path} is damaged, or is not a .safetensors or .ckpt file. Check the path, or download it again."
    )


def _open_safetensors(path: Path) -> TensorFile:
    try:
        with safe_open(path, framework="numpy") as header:  # needs no torch, and touches no weight
            names = header.keys()
            shapes = {name: tuple(header.get_slice(name).get_shape()) for name in names}
            metadata = header.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise ModelError(f"{path} is truncated or damaged ({error}). {_AGAIN}") from error
    weights = cache(lambda: safe_open(path, framework="pt"))

    def read(name: str) -> Tensor:
        try:
            return weights().get_tensor(name)
        except (SafetensorError, OSError) as error:
            raise ModelError(f"{path} has changed or gone ({error}). Check it, and try again.") from error

    return TensorFile(shapes, read, metadata, is_safetensors=True)


def _open_ckpt(path: Path) -> TensorFile:
    import torch

    try:
        with _leftovers_allowed():
            content = torch.load(str(path), map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:
        named = re.search(r"(?:GLOBAL|Unsupported class) (\S+)", str(error))
        raise ModelError(
            f"{path} holds more than weights{f' ({named[1]})' if named else ''}, and opening it could run code. "
            f"Get its .safetensors version{'' if torch.__version__ >= '2.6' else ', or try torch 2.6 or later'}."
        ) from error
    except Exception as error:  # a damaged pickle can raise anything
        raise ModelError(f"{path} is truncated or damaged, or is a zip file but no checkpoint. {_AGAIN}") from error
    if isinstance(content, dict) and isinstance(content.get("state_dict"), dict):
        content = content["state_dict"]
    items = content.items() if isinstance(content, dict) else ()
    tensors = {name: value for name, value in items if isinstance(name, str) and isinstance(value, torch.Tensor)}
    shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items()}
    return TensorFile(shapes, tensors.__getitem__, {}, is_safetensors=False)


class _Inert:
    def __init__(self, *arguments: Any) -> None: ...

    def __setstate__(self, state: Any) -> None: ...


def _leftovers_allowed() -> AbstractContextManager[Any]:
    import torch

    if torch.__version__ < "2.6":  # it cannot substitute a class; such a file is then refused
        return nullcontext()
    return torch.serialization.safe_globals([(_Inert, name) for name in _TRAINING_LEFTOVERS])
