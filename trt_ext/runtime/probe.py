"""Tries TensorRT or onnx in a child process, where a crash does no harm and nothing stays loaded."""

from __future__ import annotations

import ctypes
import json
import os
import struct
import subprocess
import sys
from pathlib import Path
from typing import Any

from ..errors import TrtExtError
from .flavours import flavour
from .gpu import Gpu, driver, failure, gpu
from .problems import LoadError

_MARK = "trt-ext probe: "
_FOUR = struct.Struct("4e")  # values in fp16
_PATIENCE = 180  # seconds; an antivirus reads a new library whole before it may be loaded
# The search path goes as an argument, because a portable Python with a ._pth file ignores PYTHONPATH.
_START = f"import json, sys; sys.path[:] = json.loads(sys.argv[1]); import {__name__} as m; m.main(sys.argv[2])"


def probe(subject: str) -> dict[str, str]:
    """What the child found out about "tensorrt" or "onnx". If it died on the way, "crash" tells how."""
    path = [*map(str, sys.path), str(Path(__file__).parents[2])]
    command = [sys.executable, "-X", "faulthandler", "-c", _START, json.dumps(path), subject]
    try:
        child = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_PATIENCE)
    except subprocess.TimeoutExpired:
        return {"crash": f"The check gave no answer in {_PATIENCE} s."}
    facts: dict[str, str] = {}
    for line in child.stdout.decode(errors="replace").splitlines():
        if _MARK in line:
            facts |= json.loads(line.partition(_MARK)[2])
    if not facts.pop("done", ""):
        said = child.stderr.decode(errors="replace").strip().splitlines()
        said = said if len(said) < 8 else [*said[:5], "...", said[-1]]
        facts["crash"] = "\n".join([f"The check ended with exit code {child.returncode}.", *said])
    return facts


def main(subject: str) -> None:
    if sys.platform == "win32":
        ctypes.windll.kernel32.SetErrorMode(0x8003)  # no dialog about a bad DLL, on which a start would wait
    {"tensorrt": _try_tensorrt, "onnx": _try_onnx}[subject]()
    _tell(done="yes")
    os._exit(0)  # unloading is not under test


def _tell(**facts: str) -> None:
    print(_MARK + json.dumps(facts), flush=True)


def _try_onnx() -> None:
    try:
        import onnx.helper

        files = (str(sys.modules[name].__file__) for name in ("onnx", "google.protobuf", "numpy"))
        _tell(version=onnx.__version__, files=os.pathsep.join(files))
    except Exception as error:
        _tell(error=f"{type(error).__name__}: {error}")


def _tell_of_loading(event: str, arguments: tuple[Any, ...]) -> None:
    """An audit hook that names each library before it is loaded, since a damaged one can end the process."""
    file = arguments[0] if event == "ctypes.dlopen" else arguments[1] if event == "import" else None
    if file and Path(file := os.fsdecode(file)).is_absolute():
        _tell(loading=file)


def _try_tensorrt() -> None:
    sys.addaudithook(_tell_of_loading)
    try:
        tensorrt = flavour()
    except LoadError as error:
        _tell(code=error.problem.code, error=error.problem.detail, command=error.problem.command)
        return
    _tell(version=tensorrt.version)
    if device := gpu():
        try:
            _run_an_engine(tensorrt, device)
        except (TrtExtError, TypeError, RuntimeError) as error:  # pybind11 raises TypeError for a null Builder
            _tell(refusal=f"{error}{tensorrt.logger.said(verbatim=True)}")


def _run_an_engine(tensorrt: Any, device: Gpu) -> None:
    """Only this shows whether a release works with this GPU and driver, since kernels compile with the context."""
    trt = tensorrt.trt
    builder = trt.Builder(tensorrt.logger)
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    layer = network.add_activation(network.add_input("x", trt.float16, (1, 4)), trt.ActivationType.RELU)
    layer.get_output(0).name = "y"
    network.mark_output(layer.get_output(0))
    config = builder.create_builder_config()
    tensorrt.configure_build(config, device)
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise RuntimeError("A one-layer engine could not be built")
    runtime = trt.Runtime(tensorrt.logger)
    if (engine := runtime.deserialize_cuda_engine(plan)) is None:
        raise RuntimeError("A one-layer engine could not be loaded")
    if (context := engine.create_execution_context()) is None:
        raise RuntimeError("A one-layer engine's kernel could not be compiled")
    x, y = _on_gpu(-1, 2, -3, 4), _on_gpu(9, 9, 9, 9)
    is_bound = context.set_tensor_address("x", x.value) and context.set_tensor_address("y", y.value)
    if not (is_bound and context.execute_async_v3(0)):
        raise RuntimeError("A one-layer engine could not be run")
    _call("cuCtxSynchronize")
    _call("cuMemcpyDtoH_v2", result := ctypes.create_string_buffer(_FOUR.size), y, ctypes.c_size_t(_FOUR.size))
    if (values := _FOUR.unpack(result.raw)) != (0, 2, 0, 4):
        raise RuntimeError(f"A one-layer engine gave {values} in place of (0, 2, 0, 4)")


def _on_gpu(*values: float) -> ctypes.c_uint64:
    """In the CUDA context that TensorRT has made current."""
    address, size = ctypes.c_uint64(), ctypes.c_size_t(_FOUR.size)
    _call("cuMemAlloc_v2", ctypes.byref(address), size)
    _call("cuMemcpyHtoD_v2", address, _FOUR.pack(*values), size)
    return address


def _call(name: str, *arguments: object) -> None:
    if status := getattr(driver(), name)(*arguments):
        raise RuntimeError(f"A one-layer engine could not be run. {failure(name, status)}")
