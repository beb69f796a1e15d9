"""`Engine`: builds, loads and runs a TensorRT engine on torch tensors."""

from __future__ import annotations

import logging
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .engines.archive import EngineFile
from .engines.binding import Binding
from .engines.program import Sizes
from .engines.reference_runner import ReferenceRunner, ReferenceSession
from .engines.tensorrt_runner import TensorRtRunner, TensorRtSession
from .engines.toolchain import REFERENCE, chosen_runner
from .errors import BuildError, EngineError

__all__ = ["Engine"]

_KEPT_SHAPES = 6  # for each, the contexts and the CUDA graph stay ready
_log = logging.getLogger("trt_ext")

_PathLike = str | os.PathLike[str]
_Ranges = Mapping[str, Sequence[Sequence[int]]]


class Engine:
    """One engine file. Each of `load`, `activate`, `allocate_buffers` and `infer` does the earlier ones if need be.

    A failure raises a `TrtExtError`. One `Engine` serves one thread at a time.
    """

    def __init__(self, engine_path: _PathLike) -> None:
        self.engine_path = engine_path
        self.tensors: dict[str, Tensor] = {}  # the buffers for the latest shapes; each call overwrites them
        self._runner: TensorRtRunner | ReferenceRunner | None = None
        self._sessions: dict[tuple[Sizes, ...], TensorRtSession | ReferenceSession] = {}
        self._checked_layout: object = None

    def build(
        self,
        onnx_path: _PathLike,
        fp16: bool = False,
        input_profile: _Ranges | Sequence[_Ranges] | None = None,
        enable_refit: bool = False,
        enable_preview: bool = False,
        enable_all_tactics: bool = False,
        timing_cache: _PathLike | None = None,
        update_output_names: None = None,
    ) -> None:
        """Builds `onnx_path` into `engine_path`, in a child process.

        `input_profile` gives each dynamic input's minimum, optimum and maximum shape. The model's own
        types decide the precision, so `fp16` converts nothing. `enable_preview` and `enable_all_tactics`
        have no meaning since TensorRT 10.
        """
        from .engines.jobs import Control, run_build  # these import onnx, which running an engine does not need
        from .engines.onnx_recipe import OnnxRecipe

        if enable_refit or update_output_names:
            raise BuildError("This release has no enable_refit or update_output_names. Build without them.")
        model = Path(onnx_path).absolute()
        if not model.is_file():
            raise BuildError(f"The ONNX model {model} does not exist. Check the path.")
        if Path(self.engine_path).exists() and model.samefile(self.engine_path):
            raise BuildError(f"The engine would overwrite its own model {model}. Give it another path.")
        if fp16:
            _log.info("%s is built in the types that it declares; fp16=True converts nothing.", model.name)
        given = [input_profile] if isinstance(input_profile, Mapping) else input_profile or []
        profiles = [{name: [tuple(shape) for shape in shapes] for name, shapes in each.items()} for each in given]
        recipe = OnnxRecipe(model, profiles, chosen_runner(), Path(timing_cache).absolute() if timing_cache else None)
        run_build(recipe, Path(self.engine_path), Control(), _resolve("cuda").index or 0)
        self.reset()

    def load(self, device: str | torch.device = "cuda") -> None:
        """Reads the file onto `device`, by default torch's current GPU."""
        self.reset()
        with _section("load"):
            file = EngineFile(Path(self.engine_path))
            if file.program and file.program.runner == REFERENCE:
                self._runner = ReferenceRunner(file, file.program)
            else:
                self._runner = TensorRtRunner(file, _resolve(device))

    def activate(self, reuse_device_memory: object = None) -> None:
        """Compiles or reloads the kernels. Engines always share their scratch memory, whatever the argument."""
        with _section("activate"):
            self._loaded().activate()

    def allocate_buffers(
        self, shape_dict: Mapping[str, Any] | None = None, device: str | torch.device = "cuda"
    ) -> None:
        """Prepares for the inputs' shapes, given as sizes or tensors. An input left out gets its optimal shape."""
        runner = self._loaded(None if str(device) == "cuda" else _resolve(device))
        given = {name: tuple(getattr(value, "shape", value)) for name, value in (shape_dict or {}).items()}
        self._refuse_unknown(given)
        with _section("allocate_buffers"):
            self._session({name: given.get(name, spec.opt) for name, spec in runner.program.inputs.items()})

    def infer(
        self,
        feed_dict: Mapping[str, Tensor],
        stream: int | torch.cuda.Stream | None = None,
        use_cuda_graph: bool = True,
        *,
        weights: Mapping[str, Tensor] | None = None,
    ) -> dict[str, Tensor]:
        """Runs once and returns the outputs, which later calls leave alone. Does not wait for the GPU.

        The work is ordered with torch's current stream, and with `stream`. A shared engine's weights come
        in `weights` or in `feed_dict`; they are read in place, and no reference to them is kept.
        """
        runner = self._loaded(next((x.device for x in feed_dict.values() if getattr(x, "is_cuda", False)), None))
        program = runner.program
        self._refuse_unknown(feed_dict)
        if missing := [name for name in program.inputs if name not in feed_dict]:
            raise EngineError(f"The input {missing[0]} is missing. Give all of {', '.join(program.inputs)}.")
        inputs = {name: torch.as_tensor(feed_dict[name]) for name in program.inputs}
        if weights is None:
            weights = {key: value for key, value in feed_dict.items() if key in program.weights}
        binding = weights if isinstance(weights, Binding) else Binding(weights)
        self._check_weights(binding)
        with _section("infer"), _ordered_with(stream, runner.device):
            session = self._session({name: tuple(value.shape) for name, value in inputs.items()})
            return session.run(inputs, binding, use_cuda_graph)

    def release_memory(self) -> None:
        """Gives the temporary memory back to torch. The engine stays loaded, and its next call takes it again."""
        if self._runner:
            self._runner.release()

    def reset(self, engine_path: _PathLike | None = None) -> None:
        """Unloads the engine and frees its memory. With a path, the next load reads that file."""
        while self._sessions:
            self._sessions.popitem()[1].close()
        self.release_memory()
        self._runner, self._checked_layout, self.tensors = None, None, {}
        self.engine_path = engine_path or self.engine_path

    def __str__(self) -> str:
        try:
            program = self._runner.program if self._runner else EngineFile(Path(self.engine_path)).program
        except EngineError:
            program = None
        if program is None:
            return f"Engine {self.engine_path} (not loaded)"
        return "\n".join([f"Engine {self.engine_path} ({program.runner})", *(f"  {spec}" for spec in program.tensors)])

    def _loaded(self, device: torch.device | None = None) -> TensorRtRunner | ReferenceRunner:
        elsewhere = isinstance(self._runner, TensorRtRunner) and device not in (None, self._runner.device)
        if self._runner is None or elsewhere:
            self.load(device or "cuda")
        assert self._runner is not None
        return self._runner

    def _session(self, shapes: Mapping[str, Sizes]) -> TensorRtSession | ReferenceSession:
        key = tuple(shapes.values())
        session = self._sessions.pop(key, None)
        if session is None:
            self._loaded().program.check_shapes(shapes)
            if len(self._sessions) >= _KEPT_SHAPES:
                self._sessions.pop(next(iter(self._sessions))).close()
            session = self._loaded().session(shapes)
        self._sessions[key], self.tensors = session, session.tensors
        return session

    def _refuse_unknown(self, given: Mapping[str, object]) -> None:
        program = self._loaded().program
        for name in given:
            if name not in program.inputs and name not in program.weights and name not in program.outputs:
                raise EngineError(f"This engine has no tensor {name!r}. Its inputs are {', '.join(program.inputs)}.")

    def _check_weights(self, binding: Binding) -> None:
        if binding.layout == self._checked_layout:
            return
        expected = self._loaded().program.weights
        if extra := binding.keys() - expected.keys():
            raise EngineError(f"This engine takes no weight {min(extra)}: it is baked, or for another architecture.")
        for key, spec in expected.items():
            if key not in binding:
                raise EngineError(f"The weight {key} is missing. A shared engine needs all its weights at each call.")
            if binding[key].shape != spec.opt:
                raise EngineError(
                    f"The weight {key} has shape {tuple(binding[key].shape)}, not {spec.opt}. "
                    "Build an engine for this architecture."
                )
        self._checked_layout = binding.layout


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


@contextmanager
def _section(name: str) -> Iterator[None]:
    """An NVTX range. Buffers made in it are ordinary tensors, so that calls in and out of inference mode can mix."""
    nvtx = torch.cuda.nvtx.range(f"trt_ext.{name}") if torch.cuda.is_available() else nullcontext()
    with nvtx, torch.inference_mode(False), torch.no_grad():
        try:
            yield
        except torch.cuda.OutOfMemoryError as error:
            raise EngineError("The GPU has no memory left for the engine. Free some, or use a smaller size.") from error
