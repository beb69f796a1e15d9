"""An engine in memory. `Engine` wraps one, and the swap runs on one."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any, Protocol

import torch
from torch import Tensor

from ..errors import BindError, LoadError, RunError, drop_frames
from .archive import EngineFile
from .binding import Binding
from .program import Program, Sizes
from .reference_runner import ReferenceRunner
from .single_pieces import launches
from .tensorrt_runner import TensorRtRunner
from .toolchain import REFERENCE
from .torch_kernels import KernelOptions

# For so many shapes the CUDA graph stays ready. An ONNX model's shape has a context too, which is slow to make again.
_KEPT_SHAPES_OF_MODELS, _KEPT_SHAPES, _KEPT_SHAPES_OF_SLICES = 16, 8, 4
_ANY_KERNELS = KernelOptions()

Runner = TensorRtRunner | ReferenceRunner


class Session(Protocol):
    """Runs a program at one set of input shapes."""

    tensors: dict[str, Tensor]

    def run(self, inputs: Mapping[str, Tensor], weights: Binding, as_graph: bool) -> dict[str, Tensor]: ...

    def replay(self, inputs: Mapping[str, Tensor], weights: Binding) -> dict[str, Tensor] | None:
        """As `run`, but None unless the last run's CUDA graph is all that it takes."""

    def close(self) -> None: ...


def open_runner(file: EngineFile, device: torch.device, keeps_buffers: bool = True) -> Runner:
    """Loads the engine of one of our own networks, or any engine that was built for the reference runner."""
    if file.program and file.program.runner == REFERENCE:
        return ReferenceRunner(file, file.program)
    return TensorRtRunner(file, device, keeps_buffers)


class LoadedEngine:
    """A runner and its sessions. Threads take turns, and each gets outputs of its own."""

    def __init__(self, load: Callable[[], Runner]) -> None:
        self._lock = threading.RLock()
        self._sessions: dict[object, Session] = {}  # the longest unused comes first
        self._slices: dict[str, tuple[Program, dict[object, Session]]] = {}  # each with sessions of its own
        self._checked_layouts: dict[str, object] = {}  # by the slice's key, which is empty for the whole
        with section("load"):
            self._runner: Runner | None = load()
        self.program, self.device = self.runner.program, self.runner.device
        self._most_shapes = _KEPT_SHAPES_OF_MODELS if self.program.profiles else _KEPT_SHAPES

    @property
    def runner(self) -> Runner:
        if self._runner is None:
            raise RunError("The engine was unloaded by another thread. Load it again.")
        return self._runner

    @property
    def tensors(self) -> dict[str, Tensor]:
        """The buffers of the latest shapes."""
        return next((session.tensors for session in reversed(self._sessions.values())), {})

    def prepare(self, shapes: Mapping[str, Sizes]) -> None:
        with self._lock, section("allocate_buffers"):
            self._session(self.program, shapes, _ANY_KERNELS, self._sessions, self._most_shapes)

    def run(
        self,
        feed: Mapping[str, Tensor],
        weights: Binding,
        as_graph: bool = True,
        part: Program | None = None,
        kernels: KernelOptions = _ANY_KERNELS,
    ) -> dict[str, Tensor]:
        """Runs the engine's program, or a `part` of it. Raises `BindError` for an input that it does not take."""
        program = part or self.program
        if unknown := feed.keys() - program.inputs.keys() - self.program.inputs.keys():
            raise BindError(f"This engine has no input {min(unknown)!r}. Its inputs are {', '.join(program.inputs)}.")
        if missing := [name for name in program.inputs if name not in feed]:
            raise BindError(f"The input {missing[0]} is missing. Give all of {', '.join(program.inputs)}.")
        inputs = {name: feed[name] for name in program.inputs}
        with self._lock, section("infer"):
            self._check_weights("", self.program, weights)
            session = self._session(program, _shapes(inputs), kernels, self._sessions, self._most_shapes)
            return session.run(inputs, weights, as_graph)

    def slice(self, key: str) -> Program:
        """The program of one part of the network."""
        with self._lock:
            if key not in self._slices:
                self._slices[key] = self.program.slice(key), {}
            return self._slices[key][0]

    def run_slice(
        self, key: str, inputs: Mapping[str, Tensor], weights: Binding, as_graph: bool, kernels: KernelOptions
    ) -> Tensor:
        """The caller has checked the shapes against the slice's ranges. `weights` may hold more than it reads."""
        with self._lock:
            program, sessions = self.slice(key), self._slices[key][1]
            shapes, latest = _shapes(inputs), next(reversed(sessions), None)
            is_latest = as_graph and latest == _key(program, shapes, kernels)
            if not (outputs := is_latest and sessions[latest].replay(inputs, weights)):
                with section("infer"):
                    self._check_weights(key, program, weights)
                    session = self._session(program, shapes, kernels, sessions, _KEPT_SHAPES_OF_SLICES)
                    outputs = session.run(inputs, weights, as_graph)
        (result,) = outputs.values()
        return result

    def run_piece(self, name: str, operands: Sequence[Tensor], out: Tensor) -> None:
        """Fills `out`, each of whose rows is contiguous. The caller has checked the shapes and types."""
        step = self.program.steps[self.program.made_at[name]]
        with self._lock:
            self.runner.run_piece(step, launches(self.program, name, operands, out))

    def release_memory(self) -> None:
        """Gives the temporary memory back to torch. The next run takes it again."""
        with self._lock:
            if self._runner:
                self._runner.release()

    def close(self) -> None:
        """Unloads the engine, once the GPU has finished with it."""
        with self._lock:
            for sessions in (self._sessions, *(sessions for _, sessions in self._slices.values())):
                while sessions:
                    sessions.popitem()[1].close()
            self.release_memory()
            self._runner = None

    def _session(
        self,
        program: Program,
        shapes: Mapping[str, Sizes],
        kernels: KernelOptions,
        kept: dict[object, Session],
        most: int,
    ) -> Session:
        key = _key(program, shapes, kernels)
        session = kept.pop(key, None)
        if session is None:
            if program is self.program:
                program.check_shapes(shapes)
            if len(kept) >= most:
                kept.pop(next(iter(kept))).close()
            session = self.runner.session(program, shapes, kernels)
        kept[key] = session
        return session

    def _check_weights(self, key: str, program: Program, binding: Binding) -> None:
        if binding.layout != self._checked_layouts.get(key):
            if extra := binding.keys() - self.program.weights.keys():
                raise BindError(f"This engine takes no weight {min(extra)}: it is baked, or for another architecture.")
            _check_weights(program, binding)
        self._checked_layouts[key] = binding.layout  # the same objects compare at once


def _key(program: Program, shapes: Mapping[str, Sizes], kernels: KernelOptions) -> object:
    return *shapes.items(), *program.outputs, kernels


def _shapes(inputs: Mapping[str, Tensor]) -> dict[str, Sizes]:
    return {name: tuple(value.shape) for name, value in inputs.items()}


def _check_weights(program: Program, binding: Binding) -> None:
    for key, spec in program.weights.items():
        if key not in binding:
            raise BindError(f"The weight {key} is missing. A shared engine needs all its weights at each call.")
        if binding[key].shape != spec.opt:
            raise BindError(
                f"The weight {key} has shape {tuple(binding[key].shape)}, not {spec.opt}. "
                "Build an engine for this architecture."
            )


@contextmanager
def section(name: str) -> Iterator[None]:
    """An NVTX range. Buffers made in it are ordinary tensors, so that calls in and out of inference mode can mix."""
    nvtx: Any = torch.cuda.nvtx.range(f"trt_ext.{name}") if torch.cuda.is_available() else nullcontext()
    with nvtx, torch.inference_mode(False), torch.no_grad():
        try:
            yield
        except torch.cuda.OutOfMemoryError as error:
            kind = LoadError if name in ("load", "activate") else RunError
            drop_frames(error)
            raise kind("The GPU has no memory left for the engine. Free some, or use a smaller size.") from error
