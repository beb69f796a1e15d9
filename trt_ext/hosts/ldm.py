"""What the four WebUIs have in common: the LDM UNet, and one way of calling it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..swap.call import Call
from ..swap.reasons import Reason, Why
from ..swap.watch import TORCH_LAYERS, Rules

_ARGUMENTS = ("x", "timesteps", "context", "y", "control", "transformer_options")


class Adapter(ABC):
    """`extensions` is the folder of the user's extensions; code from there is not the host's own."""

    def __init__(self, extensions: Path) -> None:
        self._extensions = extensions

    @property
    @abstractmethod
    def rules(self) -> Rules: ...

    @abstractmethod
    def unet(self) -> Module | None:
        """The loaded model's denoiser, whatever its kind. Loads nothing."""

    @abstractmethod
    def attention(self) -> str:
        """The attention backend that PyTorch would use."""

    @abstractmethod
    def weights_mark(self, unet: Module, device: torch.device) -> object:
        """Makes the weights those that PyTorch would compute with. The mark changes when the host rewrites them."""

    @abstractmethod
    def obstacle(self, unet: Module, extras: dict[str, Any]) -> Reason | None:
        """What the engine would ignore in the host's state, or in a call's arguments beyond its tensors."""

    def begin_pass(self) -> Reason | None:
        """What the engine would ignore throughout the pass that is starting."""
        return None

    def call(self, unet: Module, forward: Callable[..., Tensor], args: Any, kwargs: Any) -> Call | Reason:
        given = dict(zip(_ARGUMENTS, args, strict=False), **kwargs)
        sample, timesteps, context, y = (given.pop(name, None) for name in _ARGUMENTS[:4])
        if reason := self.obstacle(unet, given):
            return reason
        if not all(isinstance(value, Tensor) for value in (sample, timesteps, context)):
            return Reason(Why.FEATURE, "Its prompt is not one tensor.")
        rest = {"context": context, **({} if y is None else {"y": y}), **given}
        return Call(sample, timesteps, context, y, partial(forward, **rest))

    def _extension_of(self, function: Any) -> str | None:
        while isinstance(function, partial):
            function = function.func
        file = Path(getattr(getattr(function, "__code__", None), "co_filename", ""))
        if not file.is_relative_to(self._extensions):
            return None
        return f"the extension {file.relative_to(self._extensions).parts[0]}"


def foreign_class(module: Module, packages: tuple[str, ...]) -> str | None:
    kind = type(module)
    if kind in TORCH_LAYERS or (kind.__module__.startswith(packages) and "ToMe" not in kind.__name__):
        return None
    return f"the class {kind.__name__} from {kind.__module__}"


def first_used(values: dict[str, Any]) -> str | None:
    """The name of the first that holds something. The hosts leave empty lists and dictionaries behind."""

    def is_used(value: Any) -> bool:
        if isinstance(value, dict | list | tuple):
            return any(map(is_used, value.values() if isinstance(value, dict) else value))
        return value is not None

    return next((name for name, value in values.items() if is_used(value)), None)
