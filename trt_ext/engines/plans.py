"""One TensorRT plan: building it from ONNX, loading it, and compiling its kernels. Needs no torch."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import BuildError, LoadError, ParseError, ProfileError, RunError
from ..files import replacing
from ..runtime.flavours import flavour
from ..runtime.gpu import Gpu
from ..runtime.messages import plain
from . import archive, checksums, turing
from .program import Ranges

_log = logging.getLogger("trt_ext")
_COMPILING_SECONDS = 0.03  # A context that is made sooner has found its kernels cached, so they are not saved again.
# The next step after a failure, by a part of its cause. The last row matches any.
_QUANTISED = {"quantiz": "Use the model's unquantised file."}
_PARSE_ADVICE = {
    **_QUANTISED,
    "on a GPU": "Build it where there is a GPU and its driver, or export it with constants for that node's sizes.",
    "": "Export it with other operators or another opset.",
}
_BUILD_ADVICE = {
    "workspace": "Raise the workspace limit, or try smaller ranges.",
    "memory|alloc": "Try smaller ranges, or free memory.",
    **_QUANTISED,
    "an Attention": "Build it with fp16, or export it with an opset below 23.",
    "profile|dimension|shape|volume": "Check that the inputs' ranges suit the model and each other.",
    "": "Try smaller ranges, or the other TensorRT. The logger trt_ext.tensorrt has TensorRT's own words.",
}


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
    builder, network, _parser = parse(model, origin)  # The parser owns the weights, so it lives until the build ends.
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
        said = tensorrt.logger.said()
        raise BuildError(f"TensorRT could not build the engine{said}. {_advice(said, _BUILD_ADVICE)}")
    if timings and cache is not None:
        _write_timings(timings, cache.serialize())
    return bytes(plan)


def new_parser() -> tuple[Any, Any, Any]:
    """Returns a builder, its empty network, and the parser that fills it."""
    trt, logger = flavour().trt, flavour().logger
    logger.said()  # Earlier errors are not this model's.
    try:
        builder = trt.Builder(logger)
    except TypeError as error:  # how the bindings report a null builder
        raise BuildError(f"TensorRT cannot start its builder{logger.said()}. Run `trt-ext doctor`.") from error
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    return builder, network, trt.OnnxParser(network, logger)


def parse(model: bytes, origin: Path | None = None) -> tuple[Any, Any, Any]:
    """Returns what `new_parser` does, with the model in the network."""
    builder, network, parser = new_parser()
    parsed = parser.parse(model, str(origin)) if origin else parser.parse(model)
    if not parsed or not network.num_outputs:
        causes = list(dict.fromkeys(_parser_fault(parser.get_error(index)) for index in range(parser.num_errors)))
        said = "; ".join(causes[:3]) or "it has no output"
        raise ParseError(f"TensorRT cannot read the ONNX model ({said}). {_advice(said, _PARSE_ADVICE)}")
    return builder, network, parser


def _advice(said: str, table: Mapping[str, str]) -> str:
    return next(advice for pattern, advice in table.items() if re.search(pattern, said, re.IGNORECASE))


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
    cause = plain(error.desc())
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
    """An execution context, with what must outlive it."""

    def __init__(self, execution: Any, config: Any, plan: Any, loader: Loader) -> None:
        self.execution, self._config, self.plan, self._loader = execution, config, plan, loader

    def use_scratch(self, address: int, size: int, name: str = "the scratch memory") -> None:
        """TensorRT only logs a refusal, and would go on writing to the memory that the context had before."""
        self.execution.set_device_memory(address, size)
        if problem := flavour().logger.said():
            raise RunError(f"TensorRT refused {name}{problem}. Restart.")

    def __del__(self) -> None:
        self.execution = self._config = self.plan = None  # in this order


@dataclass
class _Shard:
    """One file of compiled kernels."""

    path: Path
    kernels: Any
    plan: Any  # The cache is made through a plan, which must then stay.
    saved_size: int
    may_have_grown: bool


class Loader:
    """Loads the plans of one engine file on the current device, and keeps the kernels compiled for them."""

    def __init__(self, file: archive.EngineFile, gpu: Gpu, allocator: Any = None) -> None:
        self._shards: dict[int, _Shard] = {}
        self._tensorrt, self._file, self._gpu = flavour(), file, gpu
        # Not for our own networks, where kernels for each new shape would stall a picture for seconds.
        self._specialises = file.program is None or bool(file.program.profiles)
        self._allocator = allocator
        try:
            self._runtime = self._tensorrt.trt.Runtime(self._tensorrt.logger)
        except TypeError as error:  # how the bindings report a null runtime
            raise LoadError(f"TensorRT cannot start{self._tensorrt.logger.said()}. Run `trt-ext doctor`.") from error
        if allocator is not None:
            self._runtime.gpu_allocator = allocator

    def load(self, serialised: bytes) -> Any:
        plan = self._runtime.deserialize_cuda_engine(serialised)
        if plan is None:
            raise LoadError(
                f"TensorRT cannot load {self._file.path}{self._tensorrt.logger.said()}. "
                "Free some VRAM or, if it was built for another TensorRT or GPU, build it again."
            )
        return plan

    def create_context(self, plan: Any, piece: int = 0) -> Context:
        """Compiles the kernels that are not cached yet."""
        shard = self._shard(self._file.program.shards[piece] if self._file.program else 0, plan)
        started = time.perf_counter()
        context, config = self._tensorrt.create_context(plan, shard.kernels, self._specialises)
        shard.may_have_grown |= time.perf_counter() - started > _COMPILING_SECONDS
        if context is None:
            said = self._tensorrt.logger.said()
            raise LoadError(f"TensorRT cannot prepare {self._file.path}{said}. Free some VRAM.")
        return Context(context, config, plan, self)

    def save_kernels(self) -> None:
        for shard in self._shards.values():
            if shard.kernels is not None and (shard.may_have_grown or self._specialises):
                kernels, shard.may_have_grown = shard.kernels.serialize(), False
                if kernels is not None and kernels.nbytes != shard.saved_size:
                    archive.write_kernels(shard.path, bytes(kernels))
                    shard.saved_size = kernels.nbytes

    def _shard(self, index: int, plan: Any) -> _Shard:
        if index not in self._shards:
            path = archive.kernels_path(self._file.path, self._gpu.name, index)
            saved = archive.read_kernels(path)
            self._shards[index] = _Shard(path, self._tensorrt.kernel_cache(plan, saved), plan, len(saved), not saved)
        return self._shards[index]

    def __del__(self) -> None:
        # TensorRT's objects must go in the reverse of the order in which they were made.
        for shard in self._shards.values():
            shard.kernels = shard.plan = None
        self._runtime = None
