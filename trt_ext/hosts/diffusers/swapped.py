"""The swap on one network of a pipeline."""

from __future__ import annotations

import inspect
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from ...engines.cache import EngineCache, Entry, Weights
from ...engines.profile import Profile, Shape
from ...engines.progress_bar import ProgressBar
from ...errors import TrtExtError
from ...models.architecture import Design
from ...swap.check import AnyCall
from ...swap.hook import Hook
from ...swap.reasons import Reason, Refused, Why
from ...swap.swap import Swap
from ...swap.watch import Rules, Watch
from ...swap.weights import Network
from .. import pictures
from .calls import ControlNetCalls, UNetCalls
from .rules import rules_for


class Choices(NamedTuple):
    cache: EngineCache
    runner: str
    build: bool
    insist: bool
    baked: bool = False


class Swapped(ABC):
    def __init__(self, module: Module, network: str, rules: Rules, choices: Choices) -> None:
        self._module, self._baked, self._build = module, choices.baked, choices.build
        for slot in ("forward", "_old_forward"):
            if isinstance(earlier := vars(module).get(slot), Hook) and earlier.handler:
                earlier.handler.__self__.undo()  # type: ignore[attr-defined]
        self._swap = Swap(choices.cache, choices.runner, lambda: _attention_backend(module), True, network)
        self._swap.insist(choices.insist)
        self._watch = Watch(module, rules)
        self._unbuildable: dict[tuple[str, Shape], Reason] = {}
        # Model offloading wraps `forward` in a step that brings the weights in; we belong inside it.
        self._hook = Hook(module, self._forward, "_old_forward" if hasattr(module, "_hf_hook") else "forward")

    @property
    def engine_calls(self) -> int:
        return self._swap.ledger.calls.total() - self.pytorch_calls

    @property
    def pytorch_calls(self) -> int:
        return self._swap.ledger.calls["pytorch"]

    @property
    def runner(self) -> str | None:
        """What ran the latest call: "tensorrt", "onnxruntime" or "pytorch"."""
        last = self._swap.ledger.last
        return last.toolchain.runner if isinstance(last, Entry) else last and "pytorch"

    @property
    def engine(self) -> str | None:
        """The id of the engine that ran the latest call, if one did."""
        return self._swap.ledger.last.id if isinstance(self._swap.ledger.last, Entry) else None

    @property
    def reason(self) -> str | None:
        """Why the latest call ran on PyTorch, if it did."""
        return str(self._swap.ledger.last) if isinstance(self._swap.ledger.last, Reason) else None

    def release_memory(self) -> None:
        self._swap.release_memory()

    def undo(self) -> None:
        self._hook.remove()
        self._swap.close()

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self._swap.with_network(self._watch, lambda network: self._call(network, args, kwargs))
        except Refused as refusal:
            self._swap.ledger.note(refusal.reason)
        return self._hook.original(*args, **kwargs)

    @abstractmethod
    def _call(self, network: Network, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Raises `Refused`, before anything has run, for a call that only PyTorch can make."""

    def _run(self, call: AnyCall, network: Network, design: Design) -> Any:
        return self._swap.run(call, network, design, self._build_if_missing if self._build else None)

    def _build_if_missing(self, call: AnyCall, host: Network) -> Reason | None:
        """An engine for this size is built unless there is one, or another engine of the wanted kind beats PyTorch."""
        swap = self._swap
        if (need := (swap.architecture.id, call.shape)) in self._unbuildable:
            return self._unbuildable[need]
        wanted = [entry for entry in swap.fitting(call, host) if entry.fingerprint or not self._baked]
        wanted = [entry for entry in wanted if entry not in swap.cache.damaged]
        if any(entry.profile.has_one_size and not entry.profile.misses(call.shape) for entry in wanted):
            return None
        if wanted and swap.route(call, host).target in wanted:
            return None
        host.confirm()
        bake = Weights("a pipeline", list(host), host.value) if self._baked else None
        device = call.sample.device.index or 0
        try:
            with ProgressBar() as bar:
                swap.cache.build(swap.architecture, self._profile_for(call.shape), swap.toolchain, bake, bar, device)
        except TrtExtError as error:
            self._unbuildable[need] = Reason(Why.FAILED, str(error))
        swap.refresh()
        return self._unbuildable.get(need)

    def _profile_for(self, shape: Shape) -> Profile:
        """A baked engine for prompts of any length is slower, so it takes a second length to get one."""
        if not self._baked:
            return Profile.for_size(shape)
        others = (entry.profile for entry in self._swap.listed() if entry.profile.has_one_size)
        is_second = any(profile.misses(shape) == ["tokens"] for profile in others)
        return Profile.any_prompt(shape) if is_second else Profile.fixed(shape)


class SwappedDenoiser(Swapped):
    """A UNet or a ControlNet."""

    def __init__(self, calls: UNetCalls | ControlNetCalls, choices: Choices) -> None:
        self._calls, self._signature = calls, inspect.signature(type(calls.module).forward)
        self._lora_scale = 1.0
        self._context: Callable[[], object] = lambda: None
        network = "controlnet" if isinstance(calls, ControlNetCalls) else "unet"
        super().__init__(calls.module, network, rules_for(lambda: self._lora_scale), choices)

    def _call(self, network: Network, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = self._signature.bind(self._module, *args, **kwargs).arguments
        del given["self"]
        if getattr(self._hook.original, "__func__", None) is not type(self._module).forward:
            raise Refused(Reason(Why.MODIFIED, "Its forward was already replaced."))
        self._follow_pass(given)
        call, architecture = self._calls.read(network, given, self._hook.original)
        return self._calls.answer(self._run(call, network, architecture), given)

    def _follow_pass(self, given: dict[str, Any]) -> None:
        """A pipeline keeps one prompt tensor for a pass."""
        context, scale = given["encoder_hidden_states"], (given.get("cross_attention_kwargs") or {}).get("scale", 1.0)
        if self._context() is not context or self._lora_scale != scale:
            self._context = (lambda: None) if isinstance(context, tuple | list | None) else weakref.ref(context)
            self._lora_scale = scale
            self._swap.doubt_weights()
            self._swap.deep.start_pass()
            self._calls.forget()


class SwappedVae(Swapped):
    """Its decoder or its encoder. Each call is a pass, after which the memory goes back."""

    def __init__(self, half: Module, network: str, choices: Choices) -> None:
        super().__init__(half, network, pictures.rules_of(network, rules_for(lambda: 1)), choices)

    def _call(self, network: Network, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        design = network.architecture
        calls = pictures.calls_of(self._module, design, self._hook.original, args, kwargs)
        try:
            return torch.cat([self._run(call, network, design) for call in calls])
        finally:
            self.release_memory()


def _attention_backend(network: Module) -> str:
    processors = (module.processor for module in network.modules() if hasattr(module, "processor"))
    return next((type(processor).__name__ for processor in processors), "no attention")
