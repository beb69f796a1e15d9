"""An engine's plans, loaded on a GPU."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from ..errors import UnavailableError
from ..runtime.flavours import flavour
from ..runtime.gpu import gpu
from . import memory, twins
from .archive import EngineFile
from .foreign_plans import describe
from .plans import Loader
from .program import Program, Sizes
from .tensorrt_session import TensorRtSession


class TensorRtRunner:
    def __init__(self, file: EngineFile, device: torch.device) -> None:
        self.contexts: list[tuple[Any, Any]] = []  # made ahead, for the next session
        self._common: dict[int, tuple[Any, Any]] = {}  # by piece: one of fixed shapes serves all sessions
        self.plans: list[Any] = []
        card = gpu(device.index or 0) if device.type == "cuda" and torch.cuda.is_available() else None
        if card is None:
            raise UnavailableError(
                f"Running {file.path.name} needs an NVIDIA GPU and a CUDA build of torch, and {device} is none. "
                "Run `trt-ext doctor`."
            )
        self.device, self.workspace = device, memory.workspace(device)
        with torch.cuda.device(device):
            self.loader = Loader(file, card, memory.allocator(flavour().trt, device))
            self.plans = [self.loader.load(piece) for piece in file.pieces()]
        self.program = file.program or describe(self.plans[0])
        self.choices = twins.Choices(file.path, card.name)
        self.held = {key: torch.tensor(value, device=device) for key, value in file.held().items()}

    def activate(self) -> None:
        if not self.contexts:
            with torch.cuda.device(self.device):
                self.contexts = list(map(self._context, range(len(self.plans))))

    def session(self, program: Program, shapes: Mapping[str, Sizes]) -> TensorRtSession:
        self.activate()
        contexts, self.contexts = self.contexts, []
        with torch.cuda.device(self.device):
            return TensorRtSession(self, program, contexts, shapes)

    def _context(self, piece: int) -> tuple[Any, Any]:
        context = self._common.get(piece) or self.loader.create_context(self.plans[piece])
        if not self.program.profiles and _is_fixed(self.plans[piece]):
            self._common[piece] = context
        return context

    def release(self) -> None:
        self.workspace.release()

    def __del__(self) -> None:
        self.contexts.clear()  # before their plans, and those before the loader
        self._common.clear()
        self.plans.clear()


def _is_fixed(plan: Any) -> bool:
    names = map(plan.get_tensor_name, range(plan.num_io_tensors))
    inputs = (name for name in names if plan.get_tensor_mode(name).name == "INPUT")
    ranges = (plan.get_tensor_profile_shape(name, 0) for name in inputs if -1 in tuple(plan.get_tensor_shape(name)))
    return all(tuple(low) == tuple(high) for low, _, high in ranges)
