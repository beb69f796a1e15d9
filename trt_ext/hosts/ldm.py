"""What the four WebUIs have in common: the LDM UNet and ControlNet, and one way of calling each."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ..engines.torch_kernels import HostAttention
from ..models.controlnet import GUIDE
from ..models.table import CONTROLNET, Model, denoiser_for
from ..models.unet.blocks import TASK
from ..swap.additions import Additions
from ..swap.call import SAMPLE, TIMESTEPS, Call, Inputs, denoiser_inputs, leaves
from ..swap.network import Network
from ..swap.reasons import Reason, Refused, unusable
from ..swap.translator import Arguments, Change, Forward, Run, Translator, parameters_of
from ..swap.watch import Rules
from .hints import Hints
from .parts import Given, UNetParts

TOKEN_MERGING = "Token merging"
_DENOISER_ARGUMENTS = ("x", "timesteps", "context", "y", "control", "transformer_options")
_CONTROLNET_ARGUMENTS = ("x", "hint", "timesteps", "context", "y")


class Adapter(ABC):
    """Finds a WebUI's networks, and gives a translator for each."""

    rules: Rules
    runs_transformers = False

    @abstractmethod
    def denoiser(self) -> Module | None:
        """The loaded model's, whatever its kind. Loads nothing."""

    @abstractmethod
    def vae(self) -> Module | None:
        """The loaded model's. Loads nothing."""

    @abstractmethod
    def attention(self) -> HostAttention:
        """The attention back end that PyTorch would use."""

    @abstractmethod
    def translator(self, denoiser: Module, model: Model) -> Translator:
        """For the pass that is starting."""

    def vae_half(self, network: str) -> Module | None:
        """None beside a denoiser that we leave alone."""
        return getattr(self.vae(), network.removeprefix("vae-"), None) if denoiser_for(self.denoiser()) else None


class DenoiserTranslator(Translator):
    """It lasts for one pass. A host overrides what it has to say about its own state and features."""

    def __init__(self, module: Module, model: Model, rules: Rules) -> None:
        super().__init__(module, model, rules)
        self.parts = UNetParts(rules, denoiser_arguments)
        self._marks: list[object] = []  # the last call's, once there has been one

    def obstacle(self, extras: Given) -> Reason | None:
        """What the engine would ignore in the host's state, or in a call's arguments beyond its tensors."""
        return None

    def settle_weights(self, device: torch.device) -> None:
        """Makes the weights those that PyTorch would compute with."""

    def add_features(self, additions: Additions, network: Network, given: Given) -> None:
        """Raises `Refused` for one that the engine cannot take."""

    def begin_call(self, arguments: Arguments) -> Change:
        earlier, self._marks = self._marks, [self.weights_mark()]
        return Change.WEIGHTS if earlier and earlier != self._marks else Change.NONE

    def prepare(self, arguments: Arguments) -> None:
        given = denoiser_arguments(arguments)
        if reason := self.obstacle({name: given[name] for name in given if name not in _DENOISER_ARGUMENTS[:4]}):
            raise Refused(reason)
        self.settle_weights(given["x"].device)

    def repeatable(self, forward: Forward, arguments: Arguments) -> Callable[[], Any]:
        """The UNet uses the lists of a ControlNet's residuals up."""
        control = denoiser_arguments(arguments).get("control")

        def fresh(value: Any) -> Any:
            is_control = value is control and isinstance(control, dict)
            return {place: list(residuals) for place, residuals in value.items()} if is_control else value

        return lambda: forward(*map(fresh, arguments.args), **{k: fresh(v) for k, v in arguments.kwargs.items()})

    def call(self, network: Network, forward: Forward, arguments: Arguments, run: Run) -> Any:
        given = denoiser_arguments(arguments)

        def on_pytorch(inputs: Inputs) -> Tensor:
            rest = {name: value for name, value in given.items() if name not in ("x", "timesteps")}
            return self.repeatable(forward, Arguments((inputs[SAMPLE], inputs[TIMESTEPS]), rest))()

        inputs, additions = _inputs(given, given.get("y")), Additions(network.architecture)
        self.add_features(additions, network, given)
        return run(Call(network, additions.architecture, inputs | additions.tensors, on_pytorch))


class ControlNetTranslator(Translator):
    def __init__(self, module: Module, rules: Rules, parts: type[UNetParts] = UNetParts) -> None:
        super().__init__(module, CONTROLNET, rules)
        self.parts = parts(rules, _controlnet_arguments)
        self._hints = Hints(module)

    def forget(self) -> None:
        self._hints.clear()

    def call(self, network: Network, forward: Forward, arguments: Arguments, run: Run) -> Any:
        given = _controlnet_arguments(arguments)
        by_place = "out_middle" in type(self.module).forward.__code__.co_varnames  # reForge's answers with a dictionary

        def on_pytorch(inputs: Inputs) -> list[Tensor]:
            result = forward(**given | {"x": inputs[SAMPLE], "timesteps": inputs[TIMESTEPS]})
            return [*result["output"], *result["middle"]] if by_place else result

        known = (*_CONTROLNET_ARGUMENTS, "control_type")  # only a Union model reads the last
        if name := first_used({name: value for name, value in given.items() if name not in known}):
            raise unusable(name)
        inputs = _inputs(given, given.get("y") if network.architecture.y_channels else None)
        inputs |= self._guidance(network, given, inputs[SAMPLE])
        *skips, middle = result = run(Call(network, network.architecture, inputs, on_pytorch))
        return {"middle": [middle], "output": skips} if by_place else result

    def _guidance(self, network: Network, given: Given, sample: Tensor) -> dict[str, Tensor]:
        """Without a kind of control, Neo runs a Union model as a plain one. reForge takes an empty list then."""
        module, hint, is_union = self.module, given["hint"].to(sample.dtype), network.architecture.is_union
        default: list[int] | None = None if "control_type" in parameters_of(type(module).forward) else []
        kinds = given.get("control_type", default) if is_union else None
        if kinds and max(kinds) >= len(module.task_embedding):
            raise unusable("a kind of control that this Union model lacks")

        def guide() -> Tensor:
            if kinds:
                return module.union_controlnet_merge(hint if hint.ndim == 5 else hint[None], kinds, None, None)
            return module.input_hint_block(hint, None, None)

        inputs = {GUIDE: self._hints.guide(network, hint, guide, tuple(kinds or ()))}
        if kinds is not None:
            inputs[TASK] = module.control_add_embedding(kinds, sample.dtype, sample.device)
        elif is_union:
            inputs[TASK] = sample.new_zeros(1, network.architecture.time_channels)
        return inputs


def token_merging(module: Module) -> str | None:
    """The objection to a block whose class tomesd has replaced."""
    return TOKEN_MERGING if "ToMe" in type(module).__name__ else None


def denoiser_arguments(arguments: Arguments) -> Given:
    return arguments.by_name(_DENOISER_ARGUMENTS)


def _controlnet_arguments(arguments: Arguments) -> Given:
    return arguments.by_name(_CONTROLNET_ARGUMENTS)


def _inputs(given: Given, y: Tensor | None) -> dict[str, Tensor]:
    return denoiser_inputs(given.get("x"), given.get("timesteps"), given.get("context"), y)


def first_used(values: dict[str, Any]) -> str | None:
    """The name of the first that holds something. The hosts leave empty lists and dictionaries behind."""
    return next((name for name, value in values.items() if any(leaf is not None for leaf in leaves(value))), None)
