"""One TensorRT plan: building it from ONNX, loading it, and compiling its kernels. Needs no torch."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ..errors import BuildError, LoadError, ParseError, ProfileError
from ..files import replacing
from ..runtime.flavours import flavour
from ..runtime.gpu import Gpu
from . import archive, checksums, turing
from .program import Ranges

_log = logging.getLogger("trt_ext")


def build_plan(
    model: bytes,
    profiles: Sequence[Ranges],
    gpu: Gpu | None,
    timings: Path | None = None,
    origin: Path | None = None,
    adjust: Callable[[Any, Any, Any], None] | None = None,
) -> bytes:
    """External weights lie beside `origin`. `adjust` gets the builder, network and config, and adds the profiles."""
    tensorrt = flavour()
    trt, logger = tensorrt.trt, tensorrt.logger
    try:
        builder = trt.Builder(logger)
    except TypeError as error:  # how the bindings report a null builder
        raise BuildError(f"TensorRT cannot start its builder{logger.said()}. Run `trt-ext doctor`.") from error
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)  # owns the weights, so it lives until the build ends
    parsed = parser.parse(model, str(origin)) if origin else parser.parse(model)
    if not parsed or not network.num_outputs:
        causes = [_parser_fault(parser.get_error(index)) for index in range(min(parser.num_errors, 3))]
        raise ParseError(
            f"TensorRT cannot read the ONNX model ({'; '.join(causes) or 'it has no output'}). "
            "Export it with other operators or another opset."
        )
    if tensorrt.target(gpu) == turing.TARGET:
        turing.check_layers(network)
    config = builder.create_builder_config()
    config.max_aux_streams = 0  # side streams would cost scratch memory that the pieces cannot share
    tensorrt.configure_build(config, gpu)
    if adjust:
        adjust(builder, network, config)
    else:
        inputs = {tensor.name: tuple(tensor.shape) for tensor in map(network.get_input, range(network.num_inputs))}
        for ranges in profiles or [{}]:
            _add_profile(builder, config, inputs, ranges)
    cache = tensorrt.use_timing_cache(config, _read_timings(timings)) if timings else None
    plan = builder.build_serialized_network(network, config)
    if plan is None:
        raise BuildError(f"TensorRT could not build the engine{logger.said()}. Try smaller ranges, or free memory.")
    if timings and cache is not None:
        _write_timings(timings, cache.serialize())
    return bytes(plan)


def _write_timings(path: Path, timings: bytes) -> None:
    """Nothing shows whether somebody else's file is a timing cache, so only one that we wrote is replaced."""
    if path.exists() and path.stat().st_size and not checksums.is_ours(path):
        _log.warning("The new timings are not saved, since we did not write %s. Give a new name to keep them.", path)
        return
    with replacing(path) as draft:
        draft.write_bytes(timings)
    checksums.write(path)


def _read_timings(path: Path) -> bytes:
    """Returns the timing cache, or nothing if it is missing or has changed since its checksum was written."""
    saved = path.read_bytes() if path.exists() else b""
    if saved and checksums.recorded(path) not in (None, checksums.of(saved)):
        _log.warning("The timing cache %s does not match its checksum, so its kernels are timed again.", path)
        return b""
    return saved


def _parser_fault(error: Any) -> str:
    cause = "not supported" if error.desc() == "false" else " ".join(error.desc().split())  # it quotes its own assert
    if not error.node_operator():
        return cause
    return f"node {error.node_name() or error.node()}, operator {error.node_operator()}: {cause}"


def _add_profile(builder: Any, config: Any, inputs: Mapping[str, tuple[int, ...]], ranges: Ranges) -> None:
    if unknown := ranges.keys() - inputs.keys():
        raise ProfileError(f"The model has no input {min(unknown)!r}. Its inputs are {', '.join(inputs)}.")
    for name, shape in inputs.items():
        if -1 in shape and name not in ranges:
            raise ProfileError(f"The input {name} {shape} is dynamic. Give its minimum, optimum and maximum shape.")
    if not ranges:
        return
    profile = builder.create_optimization_profile()
    for name, shapes in ranges.items():
        try:
            profile.set_shape(name, *map(tuple, shapes))
        except (TypeError, ValueError) as error:
            raise ProfileError(f"The range {shapes} of {name} is invalid. Give min, opt and max, in order.") from error
    if config.add_optimization_profile(profile) < 0:
        raise ProfileError(f"TensorRT refused the ranges {dict(ranges)}{flavour().logger.said()}. Check them.")


class Context:
    """An execution context, with the configuration that must outlive it."""

    def __init__(self, execution: Any, config: Any) -> None:
        self.execution, self._config = execution, config

    def __del__(self) -> None:
        self.execution = None


class Loader:
    """Loads the plans of one engine file on the current device, and keeps the kernels compiled for them."""

    def __init__(self, file: archive.EngineFile, gpu: Gpu, allocator: Any = None) -> None:
        self._tensorrt = flavour()
        self._path, self._kernels_path = file.path, archive.kernels_path(file.path, gpu.name)
        # Not for our own networks, where kernels for each new shape would stall a picture for seconds.
        self._specialises = file.program is None or bool(file.program.profiles)
        self._allocator = allocator
        try:
            self._runtime = self._tensorrt.trt.Runtime(self._tensorrt.logger)
        except TypeError as error:  # how the bindings report a null runtime
            raise LoadError(f"TensorRT cannot start{self._tensorrt.logger.said()}. Run `trt-ext doctor`.") from error
        if allocator is not None:
            self._runtime.gpu_allocator = allocator
        self._first: Any = None  # the kernel cache is made through a plan, which must then stay
        self._kernels: Any = None
        self._saved_size = 0

    def load(self, serialised: bytes) -> Any:
        plan = self._runtime.deserialize_cuda_engine(serialised)
        if plan is None:
            raise LoadError(
                f"TensorRT cannot load {self._path}{self._tensorrt.logger.said()}. "
                "Free some VRAM or, if it was built for another TensorRT or GPU, build it again."
            )
        if self._first is None:
            saved = archive.read_kernels(self._kernels_path)
            self._first, self._kernels, self._saved_size = plan, self._tensorrt.kernel_cache(plan, saved), len(saved)
        return plan

    def create_context(self, plan: Any) -> Context:
        """Compiles the kernels that are not cached yet."""
        context, config = self._tensorrt.create_context(plan, self._kernels, self._specialises)
        if context is None:
            raise LoadError(f"TensorRT cannot prepare {self._path}{self._tensorrt.logger.said()}. Free some VRAM.")
        return Context(context, config)

    def save_kernels(self) -> None:
        kernels = None if self._kernels is None else self._kernels.serialize()
        if kernels is not None and kernels.nbytes != self._saved_size:
            archive.write_kernels(self._kernels_path, bytes(kernels))
            self._saved_size = kernels.nbytes

    def __del__(self) -> None:
        # TensorRT's objects must go in the reverse of the order in which they were made.
        self._kernels = self._first = self._runtime = None
