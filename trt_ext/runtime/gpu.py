"""The NVIDIA GPUs of this machine, asked of the driver itself, so that neither torch nor TensorRT is needed."""

from __future__ import annotations

import ctypes
import functools
import sys
from dataclasses import dataclass

_CUDA, _NVML = ("nvcuda.dll", "nvml.dll") if sys.platform == "win32" else ("libcuda.so.1", "libnvidia-ml.so.1")
_CAPABILITY_MAJOR, _CAPABILITY_MINOR = 75, 76  # CUdevice_attribute


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: tuple[int, int]
    cuda: tuple[int, int]  # the newest CUDA that the driver runs
    driver: str


def driver() -> ctypes.CDLL:
    """Raises `OSError` where there is none."""
    return ctypes.CDLL(_CUDA)


@functools.cache
def gpus() -> tuple[Gpu, ...]:
    """The visible GPUs, in the order of torch's device indices. Empty without a working driver."""
    try:
        cuda = driver()
    except OSError:
        return ()
    count, version = ctypes.c_int(), ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)) or cuda.cuDriverGetVersion(ctypes.byref(version)):
        return ()
    newest = (version.value // 1000, version.value % 1000 // 10)
    release = _driver_version() or "for CUDA {}.{}".format(*newest)
    found = []
    for index in range(count.value):
        device, major, minor, name = ctypes.c_int(), ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256)
        cuda.cuDeviceGet(ctypes.byref(device), index)
        cuda.cuDeviceGetName(name, len(name), device)
        cuda.cuDeviceGetAttribute(ctypes.byref(major), _CAPABILITY_MAJOR, device)
        cuda.cuDeviceGetAttribute(ctypes.byref(minor), _CAPABILITY_MINOR, device)
        found.append(Gpu(name.value.decode(errors="replace"), (major.value, minor.value), newest, release))
    return tuple(found)


def gpu(index: int = 0) -> Gpu | None:
    return gpus()[index] if index < len(gpus()) else None


def driver_error() -> str:
    """Why gpus() is empty, in the loader's or the driver's own words."""
    try:
        cuda = driver()
    except OSError as error:
        return str(error)
    status, text = cuda.cuInit(0), ctypes.c_char_p()
    if not status:
        return "The driver lists no GPU."
    cuda.cuGetErrorString(status, ctypes.byref(text))
    return f"cuInit failed with error {status}: {(text.value or b'unknown').decode(errors='replace')}"


def _driver_version() -> str:
    try:
        nvml = ctypes.CDLL(_NVML)
    except OSError:
        return ""
    text = ctypes.create_string_buffer(96)
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlSystemGetDriverVersion(text, len(text))
        nvml.nvmlShutdown()
    return text.value.decode(errors="replace")
