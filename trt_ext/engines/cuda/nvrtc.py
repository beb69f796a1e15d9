"""Compiles and launches the sources beside this file, with the NVRTC that every CUDA build of torch brings along."""

from __future__ import annotations

import ctypes
import functools
import logging
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path

import torch

from ...errors import RunError
from ...runtime.gpu import driver
from ..memory import current_stream

# They are read as one, and include no header, since torch brings NVRTC without any.
_SOURCES = ("halves.cu", "group_norm.cu", "windows.cu", "rounding.cu", "head_norm.cu")
_OUT_OF_MEMORY = 2  # a CUresult
_log = logging.getLogger("trt_ext")


class Module:
    """The kernels, loaded on one device."""

    def __init__(self, image: bytes, device: torch.device) -> None:
        self.processors = torch.cuda.get_device_properties(device).multi_processor_count
        self._cuda, self._module, self._device = driver(), c_void_p(), device
        with torch.cuda.device(device):
            torch.cuda.current_stream().query()  # It makes the device's context the current one of a new thread.
            status = self._cuda.cuModuleLoadData(byref(self._module), image)
        if status == _OUT_OF_MEMORY:  # A later call tries again.
            raise torch.cuda.OutOfMemoryError("There is no VRAM left for our kernels.")
        _require(status, "load")
        self._function = functools.cache(self._look_up)

    def launch(self, name: str, grid: tuple[int, int], threads: int, argument: ctypes.Structure) -> None:
        """On torch's current stream."""
        stream, sizes = c_void_p(current_stream(self._device)), (*grid, 1, threads, 1, 1, 0)
        arguments = byref(ctypes.pointer(argument))
        with torch.cuda.device(self._device.index):
            _require(self._cuda.cuLaunchKernel(self._function(name), *sizes, stream, arguments, None), "launch")

    def _look_up(self, name: str) -> c_void_p:
        function = c_void_p()
        _require(self._cuda.cuModuleGetFunction(byref(function), self._module, name.encode()), "find")
        return function


@functools.cache
def module(device: torch.device) -> Module | None:
    """None where the kernels cannot be had."""
    if device.type != "cuda":
        return None
    try:
        return Module(compiling(device).result(), device)
    except (OSError, RunError) as error:
        _log.warning("Each step will be slower, since norms must run on TensorRT's general kernels. %s", error)
        return None


@functools.cache
def compiling(device: torch.device) -> Future[bytes]:
    """It takes about half a second, which passes while an engine is being built or loaded."""
    capability, pool = torch.cuda.get_device_capability(device), ThreadPoolExecutor(1, "trt-ext NVRTC")
    image = pool.submit(lambda: compiled(_library(), capability))
    pool.shutdown(wait=False)
    return image


def compiled(nvrtc: ctypes.CDLL, capability: tuple[int, int]) -> bytes:
    """Machine code, since a driver that is older than NVRTC cannot read its PTX."""
    source = b"\n".join(Path(__file__).with_name(name).read_bytes() for name in _SOURCES)
    program, size = c_void_p(), c_size_t()
    _require(nvrtc.nvrtcCreateProgram(byref(program), source, None, 0, None, None), "read")
    try:
        options = (c_char_p * 2)(b"--gpu-architecture=sm_%d%d" % capability, b"--std=c++17")
        _require(nvrtc.nvrtcCompileProgram(program, len(options), options), "compile")
        _require(nvrtc.nvrtcGetCUBINSize(program, byref(size)), "compile")
        image = ctypes.create_string_buffer(size.value)
        _require(nvrtc.nvrtcGetCUBIN(program, image), "compile")
        return image.raw
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def _library() -> ctypes.CDLL:
    """On Linux it lies in a wheel of its own, and is reached through the library with which torch calls it."""
    libraries = Path(torch.__file__).with_name("lib")
    if sys.platform == "win32":
        return ctypes.CDLL(str(min(libraries.glob("nvrtc64_*_0.dll"), default="nvrtc64.dll")))
    return ctypes.CDLL(str(libraries / "libcaffe2_nvrtc.so"))


def _require(status: int, action: str) -> None:
    if status:
        raise RunError(f"CUDA cannot {action} a kernel of ours (error {status}). Restart, or update the driver.")
