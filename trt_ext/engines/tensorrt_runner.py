"""An engine's plans, loaded on a GPU."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..errors import LoadError, UnavailableError
from ..runtime.flavours import flavour
from ..runtime.gpu import gpu
from . import memory
from .archive import EngineFile
from .attention import attend_fastest
from .choices import Choices
from .cuda import nvrtc
from .plans import Context, Loader
from .program import Program, Sizes, Step
from .single_pieces import Lanes, Launch
from .tensorrt_pieces import TensorRtPieces
from .tensorrt_session import DirectStopwatch, TensorRtSession
from .torch_kernels import HostAttention, KernelOptions


class TensorRtRunner:
    def __init__(self, file: EngineFile, device: torch.device, keeps_buffers: bool = True) -> None:
        """Without `keeps_buffers`, each shape borrows those for its inputs and outputs from the workspace."""
        self.keeps_buffers, self.slice_bytes = keeps_buffers, 0
        self.restorable: dict[int, bool] = {}
        self._pieces: TensorRtPieces | None = None
        self.plans: list[Any] = []  # That of a piece which other kernels can run stays bytes until it is needed.
        card = gpu(device.index or 0) if device.type == "cuda" and torch.cuda.is_available() else None
        if card is None:
            raise UnavailableError(
                f"Running {file.path.name} needs an NVIDIA GPU and a CUDA build of torch, and {device} is none. "
                "Run `trt-ext doctor`."
            )
        self.device, self.workspace = device, memory.workspace(device)
        with torch.cuda.device(device):
            memory.leave_room_for_driver(device)
            self.loader = Loader(file, card, memory.allocator(flavour().trt, device))
            optional = {step.piece for step in file.program.steps if step.kernel} if file.program else set()
            if optional:
                nvrtc.compiling(device)
            self.plans = [each if i in optional else self.loader.load(each) for i, each in enumerate(file.pieces())]
        self.program = self._program_of(file)
        self.choices = Choices(file.path, card.name)
        self._lanes = Lanes(
            partial(TensorRtPieces, device, partial(_context, self.loader, self.plans)), self.workspace.block
        )
        self.held = {key: torch.tensor(value, device=device) for key, value in file.held().items()}

    def activate(self) -> None:
        """Makes the contexts that every call needs, which compiles the kernels that are not cached."""
        with torch.cuda.device(self.device):
            for piece in {step.piece for step in self.program.steps if not step.kernel}:
                self._shared_pieces().context(piece)

    def session(self, program: Program, shapes: Mapping[str, Sizes], options: KernelOptions) -> TensorRtSession:
        with torch.cuda.device(self.device):
            memory.leave_room_for_driver(self.device)
            return TensorRtSession(self, program, self._shared_pieces(), shapes, options)

    def run_piece(self, step: Step, launches: Sequence[Launch]) -> None:
        """On the caller's stream, since changing to another and back takes several times as long as a launch."""
        with self.workspace.lock, torch.cuda.device(self.device.index):
            self.workspace.join()
            for launch in launches:
                self._lanes.run(step, launch)

    def attend(self, host: HostAttention | None, heads: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return attend_fastest(self.choices, DirectStopwatch(self.workspace), host, heads, q, k, v)

    def _shared_pieces(self) -> TensorRtPieces:
        if self._pieces is None:
            self._pieces = TensorRtPieces(self.device, partial(_context, self.loader, self.plans))
        return self._pieces

    def _program_of(self, file: EngineFile) -> Program:
        if file.program is None:
            raise LoadError(f"{file.path} is a bare plan, not an engine of ours. Open it with `Engine`.")
        return file.program

    def release(self) -> None:
        with self.workspace.lock:
            self.workspace.release()
            if self.workspace.has_pool and not self.workspace.pool_users:  # It has only timed kernels, or is left over.
                self.workspace.vacate()
        self._lanes.end_pass()

    def __del__(self) -> None:
        self._pieces = None  # The contexts go before their plans, and those before the loader.
        vars(self).pop("_lanes", None)
        self.plans.clear()


def _context(loader: Loader, plans: list[Any], piece: int) -> Context:
    return loader.create_context(loader.load(plans[piece]) if isinstance(plans[piece], bytes) else plans[piece], piece)
