"""What the four WebUIs have in common: the LDM UNet and ControlNet, and one way of calling each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..models.architecture import Architecture
from ..models.controlnet import GUIDE
from ..swap.additions import Additions
from ..swap.call import Call
from ..swap.reasons import Reason, unusable
from ..swap.watch import TORCH_LAYERS, Rules
from ..swap.weights import Network

_UNET_ARGUMENTS = ("x", "timesteps", "context", "y", "control", "transformer_options")
_CONTROLNET_ARGUMENTS = ("x", "hint", "timesteps", "context", "y")

Forward = Callable[..., Any]
Given = dict[str, Any]  # a call's arguments, by name
Run = Callable[[Call, Architecture], Any]  # gives the call's result, from an engine or from PyTorch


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
    def obstacle(self, unet: Module, extras: Given) -> Reason | None:
        """What the engine would ignore in the host's state, or in a call's arguments beyond its tensors."""

    def vae(self) -> Module | None:
        """The loaded model's. Loads nothing."""
        return None

    def vae_half(self, network: str) -> Module | None:
        """None beside a model that we stand aside from."""
        is_supported = hasattr(self.unet(), "input_blocks")
        return getattr(self.vae(), network.removeprefix("vae-"), None) if is_supported else None

    def begin_pass(self) -> Reason | None:
        """What the engine would ignore throughout the pass that is starting."""
        return None

    def end_pass(self) -> None:  # noqa: B027 (a host need keep nothing)
        """Drops what was kept for the pass."""

    def knows_forward(self, forward: Forward) -> bool:
        """Whether `call_unet` can work through this replacement of the UNet's forward."""
        return False

    def controlnets(self, forward: Forward) -> list[Module]:
        """Those of the pass that is starting. `forward` is the UNet's."""
        return []

    def add_features(self, additions: Additions, network: Network, given: Given) -> None:  # noqa: B027 (none by default)
        """Raises `Refused` for one that the engine cannot take."""

    def call_unet(self, network: Network, forward: Forward, given: Given, run: Run) -> Any:
        """Raises `Refused`, before anything has run, for a call that only `forward` can make."""

        def pytorch(sample: Tensor, timesteps: Tensor) -> Tensor:
            rest = {name: value for name, value in given.items() if name not in ("x", "timesteps")}
            if rest.get("control"):  # the UNet uses its lists up
                rest["control"] = {place: list(residuals) for place, residuals in rest["control"].items()}
            return forward(sample, timesteps, **rest)

        additions, call = Additions(network.architecture), _call(given, given.get("y"), pytorch)
        self.add_features(additions, network, given)
        return run(call._replace(more=additions.tensors), additions.architecture)

    def controlnet_rules(self, controlnet: Module) -> Rules:
        """Its own class may come from an extension; what it is made of may not."""
        rules, kind = self.rules, type(controlnet)
        return rules._replace(
            objection=lambda module: None if type(module) is kind else rules.objection(module),
            foreign_code=lambda code: None if _is_from(code, kind) else rules.foreign_code(code),
            aside=lambda name: name.startswith("input_hint_block") or rules.aside(name),
        )

    def call_controlnet(self, controlnet: Any, network: Network, forward: Forward, given: Given, run: Run) -> Any:
        """Raises `Refused` as `call_unet` does."""
        by_place = "out_middle" in type(controlnet).forward.__code__.co_varnames  # reForge's answers with a dictionary

        def pytorch(sample: Tensor, timesteps: Tensor) -> list[Tensor]:
            result = forward(**given | {"x": sample, "timesteps": timesteps})
            return [*result["output"], *result["middle"]] if by_place else result

        known = (*_CONTROLNET_ARGUMENTS, "control_type")  # only a Union model, which never gets here, reads the last
        if name := first_used({name: value for name, value in given.items() if name not in known}):
            raise unusable(name)
        call = _call(given, given.get("y") if network.architecture.y_channels else None, pytorch)
        guide = controlnet.input_hint_block(given["hint"].to(call.sample.dtype), None, None)
        *skips, middle = result = run(call._replace(more={GUIDE: guide}), network.architecture)
        return {"middle": [middle], "output": skips} if by_place else result

    def _extension_of(self, function: Any) -> str | None:
        while isinstance(function, partial):
            function = function.func
        file = Path(getattr(getattr(function, "__code__", None), "co_filename", ""))
        if not file.is_relative_to(self._extensions):
            return None
        return f"the extension {file.relative_to(self._extensions).parts[0]}"


def unet_arguments(args: Any, kwargs: Any) -> Given:
    return dict(zip(_UNET_ARGUMENTS, args, strict=False), **kwargs)


def controlnet_arguments(args: Any, kwargs: Any) -> Given:
    return dict(zip(_CONTROLNET_ARGUMENTS, args, strict=False), **kwargs)


def extras_of(given: Given) -> Given:
    """A UNet call's arguments beyond its tensors."""
    return {name: value for name, value in given.items() if name not in _UNET_ARGUMENTS[:4]}


def _call(given: Given, y: Tensor | None, pytorch: Forward) -> Call:
    if not all(isinstance(given.get(name), Tensor) for name in ("x", "timesteps", "context")):
        raise unusable("a prompt that is not one tensor")
    return Call(given["x"], given["timesteps"], given["context"], y, pytorch)


def _is_from(function: Any, kind: type) -> bool:
    return function.__module__ == kind.__module__ and function.__qualname__.startswith(kind.__qualname__)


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
