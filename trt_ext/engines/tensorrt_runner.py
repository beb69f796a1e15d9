"""An engine's plans, loaded on a GPU."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any
from weakref import WeakValueDictionary

import torch

from ..errors import LoadError, UnavailableError
from ..runtime.flavours import flavour
from ..runtime.gpu import gpu
from . import memory, torch_kernels
from .archive import EngineFile
from .plans import Context, Loader
from .program import Program, Sizes
from .tensorrt_session import TensorRtSession

_CONTEXTS_BEFORE_RELOAD = 300  # about five sizes of a dynamic UNet, and 1.7 GiB of RAM
_SIZES_BEFORE_RELOAD = 4  # for an engine of very many pieces, such as a baked one


class TensorRtRunner:
    def __init__(self, file: EngineFile, device: torch.device, keeps_buffers: bool = True) -> None:
        """Without `keeps_buffers`, each shape borrows those for its inputs and outputs from the workspace."""
        self.keeps_buffers = keeps_buffers
        self._spare: dict[int, Context] = {}  # made ahead, by piece
        self._in_use: WeakValueDictionary[object, Context] = WeakValueDictionary()
        self._contexts_made = 0
        self.plans: list[Any] = []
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
            self.plans = [self.loader.load(piece) for piece in file.pieces()]
        self.program = self._program_of(file)
        self.choices = torch_kernels.Choices(file.path, card.name)
        self.held = {key: torch.tensor(value, device=device) for key, value in file.held().items()}

    @property
    def needs_reload(self) -> bool:
        """TensorRT keeps some MiB of RAM for each context that it has made, until the engine is unloaded."""
        return self._contexts_made >= max(_CONTEXTS_BEFORE_RELOAD, _SIZES_BEFORE_RELOAD * len(self.plans))

    def activate(self) -> None:
        with torch.cuda.device(self.device):
            self._spare = {piece: self.new_context(piece) for piece in range(len(self.plans))}

    def session(self, program: Program, shapes: Mapping[str, Sizes]) -> TensorRtSession:
        with torch.cuda.device(self.device):
            memory.leave_room_for_driver(self.device)
            return TensorRtSession(self, program, self._context_for, shapes)

    def new_context(self, piece: int) -> Context:
        if piece in self._spare:
            return self._spare.pop(piece)
        self._contexts_made += 1
        return self.loader.create_context(self.plans[piece])

    def _program_of(self, file: EngineFile) -> Program:
        if file.program is None:
            raise LoadError(f"{file.path} is a bare plan, not an engine of ours. Open it with `Engine`.")
        return file.program

    def _context_for(self, piece: int, shapes: Mapping[str, Sizes]) -> Context:
        """Sessions share one where a piece's shapes are equal, so another prompt length needs few new ones."""
        key = piece, *shapes.items()
        context = self._in_use[key] = self._in_use.get(key) or self.new_context(piece)
        return context

    def release(self) -> None:
        self.workspace.release()

    def __del__(self) -> None:
        self._spare.clear()  # before their plans, and those before the loader
        self.plans.clear()
