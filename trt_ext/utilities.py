"""`Engine`: builds, loads and runs a TensorRT engine on torch tensors."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from .engines import checksums
from .engines.archive import ID, EngineFile, is_replaceable
from .engines.binding import Binding
from .engines.loaded import LoadedEngine, open_runner, section
from .engines.program import Program, TensorInfo, TensorSpec
from .engines.store import ONNX
from .engines.toolchain import REFERENCE, Toolchain, chosen_runner
from .engines.values import as_tensor, check_fits
from .errors import BindError, EngineError, SaveError
from .files import remedy
from .onnx_import.runner import ForeignRunner
from .runtime.plugins import load_plugins

if TYPE_CHECKING:
    from .onnx_import.ranges import Given, Sample

__all__ = ["Engine"]

_log = logging.getLogger("trt_ext")

_PathLike = str | os.PathLike[str]


class Engine:
    """One engine file. Each of `load`, `activate`, `allocate_buffers` and `infer` does the earlier ones if need be.

    A failure raises a `TrtExtError`. One `Engine` serves one thread at a time.
    """

    def __init__(self, engine_path: _PathLike, *, plugins: _PathLike | None = None) -> None:
        """`plugins` is a folder of libraries that the engine needs, both to be built and to be loaded."""
        self.engine_path = engine_path
        # Scripts for NVIDIA's Engine size scratch memory by the one and hand it to the other. Ours needs none.
        self.engine: SimpleNamespace | None = None
        self.context: SimpleNamespace | None = None
        self._plugins = Path(plugins).absolute() if plugins else None
        self._built: Program | None = None  # a bare plan describes itself only on a GPU
        self._engine: LoadedEngine | None = None

    @classmethod
    def from_onnx(
        cls,
        path: _PathLike,
        input_profile: Given | Sequence[Given] | None = None,
        *,
        samples: Sample | Sequence[Sample] | None = None,
        fp16: bool = False,
        workspace: int | None = None,
        enable_refit: bool = False,
        plugins: _PathLike | None = None,
        cache: _PathLike | None = None,
    ) -> Engine:
        """The cached engine for this model, these options and this machine, built first if there is none.

        `input_profile` gives the minimum, optimum and maximum of each dynamic axis or input, by its name; a list gives
        several profiles. What it leaves out spans the inputs in `samples`, the first of which is the optimum.
        `workspace` is in bytes. The engine is loaded at its first use.
        """
        from .engines.jobs import Control  # these import onnx, which running an engine does not need
        from .onnx_import.cache import OnnxCache
        from .onnx_import.recipe import Options, read_for_build

        engine, device = cls("", plugins=plugins), _resolve("cuda").index or 0
        source, profiles = read_for_build(Path(path), input_profile, samples)
        options, toolchain = Options(fp16, workspace, enable_refit, engine._plugins), Toolchain.current(device=device)
        entry, _ = OnnxCache(cache).build(source, profiles, options, toolchain, Control(), device)
        engine.engine_path, engine._built = entry.path, entry.program
        return engine

    def build(
        self,
        onnx_path: _PathLike,
        fp16: bool = False,
        input_profile: Given | Sequence[Given] | None = None,
        enable_refit: bool = False,
        enable_preview: bool = False,
        enable_all_tactics: bool = False,
        timing_cache: _PathLike | None = None,
        update_output_names: Sequence[str] | None = None,
        *,
        samples: Sample | Sequence[Sample] | None = None,
        workspace: int | None = None,
    ) -> int:
        """Builds `onnx_path` into `engine_path`, in a child process. Returns 0, as NVIDIA's does; a failure raises.

        The options are those of `from_onnx`. `enable_preview` and `enable_all_tactics` have no meaning since
        TensorRT 10. `update_output_names` names the tensors to give in place of the model's outputs.
        The engine's checksum goes beside it, into a file of its name with `.sha256` added.
        A file at `engine_path` is replaced only if it is an engine.
        """
        from .engines.jobs import Control, run_build
        from .onnx_import.recipe import OnnxRecipe, Options, read_for_build

        source, profiles = read_for_build(Path(onnx_path), input_profile, samples)
        if Path(self.engine_path).exists() and any(map(Path(self.engine_path).samefile, source.files)):
            raise SaveError(f"The engine would overwrite its own model {self.engine_path}. Give it another path.")
        if not is_replaceable(Path(self.engine_path)):
            raise SaveError(f"{self.engine_path} is no engine, and would be lost. Delete it, or give another path.")
        if fp16 and not find_spec("onnxruntime"):  # NVIDIA's flag only allows fp16, and a WebUI may lack the converter
            _log.warning("%s keeps its own types: converting it to fp16 needs the package onnxruntime.", onnx_path)
            fp16 = False
        options = Options(fp16, workspace, enable_refit, self._plugins, tuple(update_output_names or ()))
        timings = Path(timing_cache).absolute() if timing_cache else None
        recipe = OnnxRecipe(source.path, profiles, chosen_runner(), options, timings)
        program = run_build(recipe, Path(self.engine_path), Control(), _resolve("cuda").index or 0)
        self.reset()
        self._built = Program.from_json(program)
        try:
            checksums.write(Path(self.engine_path))
        except OSError as error:
            raise SaveError(
                f"The checksum of {self.engine_path} cannot be written ({error.strerror}). {remedy(error)}"
            ) from error
        return 0

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The buffers for the latest shapes. Each call overwrites them."""
        return self._engine.tensors if self._engine else {}

    @property
    def inputs(self) -> list[TensorInfo]:
        """Each one's `name`, `dtype`, `shape` (-1 where it varies) and `bytes` at its largest."""
        return (self._known() or self._loaded().program).listed("input")

    @property
    def outputs(self) -> list[TensorInfo]:
        """The outputs, described like `inputs`. `bytes` is None where only a run tells the size."""
        return (self._known() or self._loaded().program).listed("output")

    def load(self, device: str | torch.device = "cuda") -> None:
        """Reads the file onto `device`, by default torch's current GPU."""
        self.reset()
        file, resolved = EngineFile(Path(self.engine_path)), _resolve(device)
        if self._built is None and file.path.suffix == ONNX and ID.fullmatch(file.path.stem):
            from .onnx_import.cache import OnnxCache  # It imports onnx, which other engines do not need.

            OnnxCache(file.path.parent).refuse_outdated(file.path)
        if file.program and (file.program.runner == REFERENCE or not file.program.profiles):
            self._engine = LoadedEngine(partial(open_runner, file, resolved))
        else:
            load_plugins(self._plugins)
            self._engine = LoadedEngine(partial(ForeignRunner, file, resolved))
        self.engine, self.context = SimpleNamespace(device_memory_size=0), SimpleNamespace(device_memory=None)

    def activate(self, reuse_device_memory: object = None) -> None:
        """Compiles or reloads the kernels. Engines always share their scratch memory, whatever the argument."""
        with section("activate"):
            self._loaded().runner.activate()

    def allocate_buffers(
        self, shape_dict: Mapping[str, Any] | None = None, device: str | torch.device = "cuda"
    ) -> None:
        """Prepares for the inputs' shapes, given as sizes or tensors. An input left out gets its optimal shape."""
        engine = self._loaded(None if str(device) == "cuda" else _resolve(device))
        given = {name: tuple(getattr(value, "shape", value)) for name, value in (shape_dict or {}).items()}
        self._refuse_unknown(given)
        engine.prepare({name: given.get(name, spec.opt) for name, spec in engine.program.inputs.items()})

    def infer(
        self,
        feed_dict: Mapping[str, Tensor],
        stream: int | torch.cuda.Stream | None = None,
        use_cuda_graph: bool = True,
        *,
        weights: Mapping[str, Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """Runs once and returns the outputs, which later calls leave alone.

        Inputs are cast to the engine's types, and a value that does not fit raises `BindError`. Only that check
        waits for the GPU, and only for an input whose type has a wider range than the engine's.

        The work is ordered with torch's current stream, and with `stream`. A shared engine's weights come
        in `weights` or in `feed_dict`; they are read in place, and no reference to them is kept.
        """
        engine = self._loaded(_device_of(feed_dict))
        program = engine.program
        self._refuse_unknown(feed_dict)
        inputs = {name: as_tensor(name, feed_dict[name]) for name in program.inputs if name in feed_dict}
        if self._built:  # A bare plan does not know its axes' names.
            self._built.check_axes({name: tuple(value.shape) for name, value in inputs.items()})
        if weights is None:
            weights = {key: value for key, value in feed_dict.items() if key in program.weights}
        binding = weights if isinstance(weights, Binding) else Binding(weights)
        with _ordered_with(stream, engine.device):
            for name, value in inputs.items():  # `stream` may still be writing them before this point.
                check_fits(f"The input {name}", value, getattr(torch, program.inputs[name].dtype))
            return engine.run(inputs, binding, use_cuda_graph)

    def __call__(self, feed_dict: Mapping[str, Tensor | np.ndarray]) -> dict[str, Any]:
        """`infer` for tensors or NumPy arrays. The outputs are arrays where no input is a tensor."""
        feed = {name: as_tensor(name, value) for name, value in feed_dict.items()}
        for name, spec in self._loaded(_device_of(feed)).program.inputs.items():
            if name in feed and feed[name].is_floating_point() and "float" not in spec.dtype:
                raise BindError(f"The input {name} takes {spec.dtype}, not {feed[name].dtype}. Convert it first.")
        outputs = self.infer(feed)
        if any(isinstance(value, Tensor) for value in feed_dict.values()):
            return outputs
        return {name: _as_array(value) for name, value in outputs.items()}

    def refit_from_dict(self, refit_weights: Mapping[str, Tensor | np.ndarray], is_fp16: bool = False) -> None:
        """Replaces weights by their names in the ONNX model, until the next `load` or `reset`: all of them, or none.

        They are cast to the engine's types, whatever `is_fp16`. A value that does not fit raises `BindError`.
        """
        runner = self._loaded().runner
        if not (runner.program.profiles and runner.held):
            raise BindError(f"{self.engine_path} has no weights to refit. Build it from ONNX with enable_refit=True.")
        given = {name: as_tensor(name, value) for name, value in refit_weights.items()}
        for name, value in given.items():
            if name not in runner.held:
                raise BindError(
                    f"This engine has no weight {name!r}. Use the model's names, such as {min(runner.held)}."
                )
            if value.squeeze().shape != (held := runner.held[name]).squeeze().shape:
                raise BindError(f"The weight {name} has shape {tuple(value.shape)}. Give it {tuple(held.shape)}.")
            check_fits(f"The weight {name}", value, held.dtype)
        with section("refit"):
            for name, value in given.items():  # in place, where the CUDA graphs read them
                runner.held[name].copy_(value.reshape(runner.held[name].shape))

    def release_memory(self) -> None:
        """Gives the temporary memory back to torch. The engine stays loaded, and its next call takes it again."""
        if self._engine:
            self._engine.release_memory()

    def reset(self, engine_path: _PathLike | None = None) -> None:
        """Unloads the engine and frees its memory. With a path, the next load reads that file."""
        if self._engine:
            self._engine.close()
        self._engine = None
        self.engine = self.context = None
        if engine_path:
            self.engine_path, self._built = engine_path, None

    def __str__(self) -> str:
        program = None
        with suppress(EngineError):
            program = self._known()
        if program is None:
            return f"Engine {self.engine_path} (not loaded)"
        lines = [f"Engine {self.engine_path} ({program.runner})", *(f"  {spec}" for spec in program.tensors)]
        for index, profile in enumerate(program.profiles[1:], start=1):
            specs = (TensorSpec(name, "input", program.inputs[name].dtype, *profile[name]) for name in profile)
            lines += [f"  profile {index}:", *(f"  {spec}" for spec in specs)]
        return "\n".join(lines)

    def _known(self) -> Program | None:
        """Returns the engine's program where that can be told without loading it."""
        if self._engine:
            return replace(self._engine.program, bounds=self._built.bounds) if self._built else self._engine.program
        return self._built or EngineFile(Path(self.engine_path)).program

    def _loaded(self, device: torch.device | None = None) -> LoadedEngine:
        if self._engine is None:
            self.load(device or "cuda")
        elif self._engine.program.runner != REFERENCE and device and device != self._engine.device:
            refitted = self._engine.runner.held if self._engine.program.profiles else {}
            self.load(device)
            if refitted:
                self.refit_from_dict(refitted)
        assert self._engine is not None
        return self._engine

    def _refuse_unknown(self, given: Mapping[str, object]) -> None:
        program = self._loaded().program
        for name in given:
            if name not in program.inputs and name not in program.weights and name not in program.outputs:
                raise BindError(f"This engine has no tensor {name!r}. Its inputs are {', '.join(program.inputs)}.")


def _as_array(tensor: Tensor) -> np.ndarray:
    unknown_to_numpy = tensor.is_floating_point() and tensor.dtype not in (torch.half, torch.float, torch.double)
    return (tensor.float() if unknown_to_numpy else tensor).cpu().numpy()


def _device_of(feed: Mapping[str, Any]) -> torch.device | None:
    return next((value.device for value in feed.values() if getattr(value, "is_cuda", False)), None)


def _resolve(device: str | torch.device) -> torch.device:
    device = torch.device(device)
    if device.type == "cuda" and device.index is None and torch.cuda.is_available():
        return torch.device("cuda", torch.cuda.current_device())
    return device


@contextmanager
def _ordered_with(stream: int | torch.cuda.Stream | None, device: torch.device) -> Iterator[None]:
    """Puts the work of torch's current stream in line with `stream` too."""
    if stream is None or device.type != "cuda":
        yield
        return
    if isinstance(stream, int):
        stream = torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)
    torch.cuda.current_stream(device).wait_stream(stream)
    yield
    stream.wait_stream(torch.cuda.current_stream(device))
