"""Libraries of TensorRT plugins. Loading one runs its code."""

from __future__ import annotations

import ctypes
import functools
from pathlib import Path

from ..errors import ReadError, UnavailableError
from .copies import WINDOWS
from .flavours import flavour


def plugin_files(folder: Path) -> list[Path]:
    pattern = "*.dll" if WINDOWS else "*.so*"
    if files := sorted(filter(Path.is_file, folder.glob(pattern))):
        return files
    raise ReadError(f"{folder} holds no plugin library ({pattern}). Name the folder that has them.")


def load_plugins(folder: Path | None) -> None:
    """TensorRT's own, where it has any, and those in `folder`. Both a build and a load need them."""
    tensorrt = flavour()
    if not tensorrt.has_plugins:
        if folder:
            raise UnavailableError(
                f"{tensorrt.name} {tensorrt.version} has no plugin layers, so it cannot use {folder}. "
                "Use classic TensorRT (TRT_EXT_TENSORRT=classic), or leave the plugins out."
            )
        return
    tensorrt.trt.init_libnvinfer_plugins(tensorrt.logger, "")
    for file in plugin_files(folder) if folder else ():
        _load(file.resolve())


@functools.cache
def _load(file: Path) -> None:
    """An older plugin registers itself as it is loaded; a newer one waits to be asked."""
    tensorrt = flavour()
    try:
        library = ctypes.CDLL(str(file))
    except OSError as error:
        raise UnavailableError(f"The plugin {file} cannot be loaded ({error}). Build it for this TensorRT.") from error
    if hasattr(library, "getCreators") and not tensorrt.trt.get_plugin_registry().load_library(str(file)):
        raise UnavailableError(
            f"TensorRT refused the plugin {file}{tensorrt.logger.said()}. Build it for this release."
        )
