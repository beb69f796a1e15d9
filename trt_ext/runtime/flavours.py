"""All that differs between TensorRT for RTX and classic TensorRT 10.9 to 11."""

from __future__ import annotations

import functools
import logging
from typing import Any

from ..errors import BuildError, LoadError, UnavailableError
from .gpu import Gpu
from .libraries import import_tensorrt
from .messages import plain

_log = logging.getLogger("trt_ext.tensorrt")
_LEVELS = {
    "INTERNAL_ERROR": logging.CRITICAL,
    "ERROR": logging.ERROR,
    "WARNING": logging.WARNING,
    "INFO": logging.INFO,
    "VERBOSE": logging.DEBUG,
}
_TURING = (7, 5)


class Classic:
    """Kernels are chosen by timing them during the build, so a build needs the GPU and fits only its model."""

    name = "tensorrt"
    builds_at_once = 1  # others would disturb the timing

    def __init__(self, trt: Any) -> None:
        self.trt = trt
        self.version: str = trt.__version__
        self.logger = _logger(trt)
        self.has_plugins = hasattr(trt.INetworkDefinition, "add_plugin_v3")

    def target(self, gpu: Gpu | None) -> str:
        """The GPUs that run an engine built on this one."""
        return gpu.name if gpu else "no GPU"

    def configure_build(self, config: Any, gpu: Gpu | None) -> None:
        """Classic TensorRT builds for the current GPU without being told."""

    def use_timing_cache(self, config: Any, saved: bytes) -> Any:
        """The cache that the build will fill, or None where there is no such thing."""
        cache = config.create_timing_cache(saved)
        if cache is None or not config.set_timing_cache(cache, False):
            cache = config.create_timing_cache(b"")  # the saved one is from another GPU or version
            if not config.set_timing_cache(cache, False):
                raise BuildError(f"TensorRT refused an empty timing cache{self.logger.said()}. Build without one.")
        return cache

    def kernel_cache(self, engine: Any, saved: bytes) -> Any:
        """The cache of kernels compiled at run time, or None where there is no such thing."""
        return None

    def create_context(self, engine: Any, kernel_cache: Any, specialises: bool) -> tuple[Any, Any]:
        """A context that takes its scratch memory from us, and whatever must outlive it.

        One that `specialises` compiles kernels for each new shape of a dynamic input, before it runs.
        """
        return engine.create_execution_context(self.trt.ExecutionContextAllocationStrategy.USER_MANAGED), None


class Rtx(Classic):
    """Builds on the CPU for many GPUs at once, and compiles the kernels when a context is made."""

    name = "tensorrt-rtx"
    builds_at_once = 4

    def target(self, gpu: Gpu | None) -> str:
        if gpu and gpu.capability < _TURING:
            return "a GPU older than Turing"
        return "Turing" if gpu and gpu.capability == _TURING else "Ampere and later"

    def configure_build(self, config: Any, gpu: Gpu | None) -> None:
        if gpu and gpu.capability == _TURING:  # the default targets leave it out
            config.num_compute_capabilities = 1
            if not config.set_compute_capability(self.trt.ComputeCapability.SM75, 0):
                raise BuildError(f"TensorRT refused to build for {gpu.name}{self.logger.said()}. Use classic TensorRT.")

    def use_timing_cache(self, config: Any, saved: bytes) -> Any:
        return None  # it would do nothing but demand a GPU

    def kernel_cache(self, engine: Any, saved: bytes) -> Any:
        cache = self._runtime_config(engine).create_runtime_cache()
        if saved and not cache.deserialize(saved):
            _log.info("The saved kernels are from another GPU or driver, and will be compiled again.")
        return cache

    def create_context(self, engine: Any, kernel_cache: Any, specialises: bool) -> tuple[Any, Any]:
        config = self._runtime_config(engine)
        config.set_execution_context_allocation_strategy(self.trt.ExecutionContextAllocationStrategy.USER_MANAGED)
        # LAZY would change kernels, and so pixels, between steps, and a CUDA graph would keep the slow ones.
        config.dynamic_shapes_kernel_specialization_strategy = (
            self.trt.DynamicShapesKernelSpecializationStrategy.EAGER
            if specialises
            else self.trt.DynamicShapesKernelSpecializationStrategy.NONE
        )
        if not config.set_runtime_cache(kernel_cache):
            raise LoadError(f"TensorRT refused the kernel cache{self.logger.said()}. Rebuild the engine.")
        return engine.create_execution_context(config), config

    def _runtime_config(self, engine: Any) -> Any:
        config = engine.create_runtime_config()
        if config is None:
            raise LoadError(f"TensorRT gave no runtime configuration{self.logger.said()}. Rebuild the engine.")
        return config


@functools.cache
def flavour() -> Classic:
    """The TensorRT of this process."""
    trt = import_tensorrt()
    if hasattr(trt, "IRuntimeCache"):
        return Rtx(trt)
    if tuple(int(part) for part in trt.__version__.split(".")[:2]) < (10, 9):
        raise UnavailableError(f"TensorRT {trt.__version__} is too old. Install TensorRT for RTX, or 10.9 or later.")
    return Classic(trt)


def _logger(trt: Any) -> Any:
    class Logger(trt.ILogger):
        """TensorRT fails by returning False or None, and gives the cause only to its logger."""

        def __init__(self) -> None:
            trt.ILogger.__init__(self)
            self.errors: list[str] = []

        def log(self, severity: Any, message: str) -> None:
            level = _LEVELS[severity.name]
            if level >= logging.ERROR:
                self.errors = [*self.errors[-1:], message.strip()]
            if not _log.level:  # nobody asked to hear TensorRT, and an exception gives the cause of its errors
                level = logging.INFO if level >= logging.ERROR else logging.DEBUG
            _log.log(level, message)

        def said(self, verbatim: bool = False) -> str:
            """The latest errors, in brackets, to put into a message. The log has them verbatim."""
            if not self.errors:  # It is asked twice for each launch.
                return ""
            errors, self.errors = self.errors, []
            errors = errors if verbatim else list(dict.fromkeys(map(plain, errors)))
            return f" ({'; '.join(errors)})"

    return Logger()
