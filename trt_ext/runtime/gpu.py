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


@functools.cache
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


def trim_graph_memory(index: int) -> None:
    """Under cudaMallocAsync the driver keeps what CUDA graphs have allocated, even once they are gone."""
    cuda, device = driver(), ctypes.c_int()
    cuda.cuDeviceGet(ctypes.byref(device), index)
    cuda.cuDeviceGraphMemTrim(device)


def driver_error() -> str:
    """Why gpus() is empty, in the loader's or the driver's own words."""
    try:
        cuda = driver()
    except OSError as error:
        return str(error)
    return failure("cuInit", status) if (status := cuda.cuInit(0)) else "The driver lists no GPU."


def failure(function: str, status: int) -> str:
    driver().cuGetErrorString(status, ctypes.byref(text := ctypes.c_char_p()))
    return f"{function} failed with error {status}: {(text.value or b'unknown').decode(errors='replace')}"


def free_memory(index: int = 0) -> int | None:
    """The bytes of VRAM that no program uses, or None where NVML cannot tell. It needs no CUDA context."""
    nvml, sizes = _nvml(), (ctypes.c_ulonglong * 3)()  # total, free and used
    if not (nvml and (handle := _nvml_handle(index))) or nvml.nvmlDeviceGetMemoryInfo(handle, sizes):
        return None
    return sizes[1]


@functools.cache
def _nvml() -> ctypes.CDLL | None:
    try:
        nvml = ctypes.CDLL(_NVML)
    except OSError:
        return None
    return None if nvml.nvmlInit_v2() else nvml


@functools.cache
def _nvml_handle(index: int) -> ctypes.c_void_p:
    """NVML numbers the cards otherwise than CUDA. The handle is null where it does not know this one."""
    nvml, device, bus, handle = _nvml(), ctypes.c_int(), ctypes.create_string_buffer(32), ctypes.c_void_p()
    if nvml and gpu(index):
        driver().cuDeviceGet(ctypes.byref(device), index)
        driver().cuDeviceGetPCIBusId(bus, len(bus), device)
        nvml.nvmlDeviceGetHandleByPciBusId_v2(bus, ctypes.byref(handle))
    return handle


def _driver_version() -> str:
    text = ctypes.create_string_buffer(96)
    if nvml := _nvml():
        nvml.nvmlSystemGetDriverVersion(text, len(text))
    return text.value.decode(errors="replace")
