"""The swap on a diffusers pipeline."""

from __future__ import annotations

import inspect
import os
import weakref
from collections.abc import Callable
from typing import Any

from torch.nn import Module

from ...engines.cache import EngineCache, Entry, Weights
from ...engines.profile import Profile, Shape
from ...engines.progress_bar import ProgressBar
from ...engines.toolchain import chosen_runner
from ...errors import ModelError, TrtExtError
from ...networks.live import recognise_module
from ...swap.call import Call
from ...swap.hook import Hook
from ...swap.reasons import Reason, Refused, Why
from ...swap.swap import Swap
from ...swap.watch import Watch
from ...swap.weights import Network
from .calls import ControlNetCalls, UNetCalls, vector
from .rules import ASIDE, rules_for

__all__ = ["Acceleration", "accelerate", "vector"]


def accelerate(
    pipe: Any, *, cache: str | os.PathLike[str] | None = None, baked: bool = False, build: bool = True
) -> Acceleration:
    """Runs the UNet and ControlNets of a pipeline, or a bare `UNet2DConditionModel`, on TensorRT from now on.

    A call at a size that no engine serves well first builds one for that size, unless `build` is false.
    With `baked`, the UNet's holds the current weights. Accelerating again replaces the earlier settings.
    """
    unet = getattr(pipe, "unet", pipe)
    if hasattr(unet, "_orig_mod"):
        raise ModelError("This UNet is wrapped by torch.compile. Accelerate the pipeline without compiling it.")
    if not isinstance(unet, Module) or not hasattr(unet, "config") or hasattr(unet, "controlnet_mid_block"):
        raise ModelError(f"{type(pipe).__name__} has no diffusers UNet. Give a Stable Diffusion or SDXL pipeline.")
    if not hasattr(unet, "peft_config"):  # with a kind of LoRA that we cannot run, each call says so
        recognise_module(unet, aside=ASIDE.search)
    return Acceleration(pipe, EngineCache(cache), chosen_runner(), baked, build)


class _Swapped:
    """The swap on one network."""

    def __init__(
        self,
        calls: UNetCalls | ControlNetCalls,
        cache: EngineCache,
        runner: str,
        baked: bool,
        build: bool,
        insist: bool,
    ) -> None:
        self._calls, self._baked, self._build = calls, baked, build
        module = self._module = calls.module
        for slot in ("forward", "_old_forward"):
            if isinstance(earlier := vars(module).get(slot), Hook) and earlier.handler:
                earlier.handler.__self__.undo()  # type: ignore[attr-defined]
        self._signature = inspect.signature(type(module).forward)
        self._swap = Swap(cache, runner, lambda: _attention_backend(module), True, isinstance(calls, ControlNetCalls))
        self._swap.insist(insist)
        self._lora_scale = 1.0
        self._watch = Watch(module, rules_for(lambda: self._lora_scale))
        self._unbuildable: dict[tuple[str, Shape], Reason] = {}
        self._context: Callable[[], object] = lambda: None
        # Model offloading wraps `forward` in a step that brings the weights in; we belong inside it.
        self._hook = Hook(module, self._forward, "_old_forward" if hasattr(module, "_hf_hook") else "forward")

    @property
    def engine_calls(self) -> int:
        return self._swap.calls.total() - self.pytorch_calls

    @property
    def pytorch_calls(self) -> int:
        return self._swap.calls["pytorch"]

    @property
    def runner(self) -> str | None:
        """What ran the latest call: "tensorrt", "onnxruntime" or "pytorch"."""
        last = self._swap.last
        return last.toolchain.runner if isinstance(last, Entry) else last and "pytorch"

    @property
    def engine(self) -> str | None:
        """The id of the engine that ran the latest call, if one did."""
        return self._swap.last.id if isinstance(self._swap.last, Entry) else None

    @property
    def reason(self) -> str | None:
        """Why the latest call ran on PyTorch, if it did."""
        return str(self._swap.last) if isinstance(self._swap.last, Reason) else None

    def release_memory(self) -> None:
        self._swap.release_memory()

    def undo(self) -> None:
        self._hook.remove()
        self._swap.close()

    def _forward(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        given = self._signature.bind(self._module, *args, **kwargs).arguments
        del given["self"]
        try:
            network = self._swap.look(self._watch)
            if getattr(self._hook.original, "__func__", None) is not type(self._module).forward:
                raise Refused(Reason(Why.MODIFIED, "Its forward was already replaced."))
            self._follow_pass(given)
            call, architecture = self._calls.read(network, given, self._hook.original)
        except Refused as refusal:
            self._swap.note(refusal.reason)
            return self._hook.original(*args, **kwargs)
        result = self._swap.run(call, network, architecture, self._build_if_missing if self._build else None)
        return self._calls.answer(result, given)

    def _follow_pass(self, given: dict[str, Any]) -> None:
        """A pipeline keeps one prompt tensor for a pass."""
        context, scale = given["encoder_hidden_states"], (given.get("cross_attention_kwargs") or {}).get("scale", 1.0)
        if self._context() is not context or self._lora_scale != scale:
            self._context = (lambda: None) if isinstance(context, tuple | list | None) else weakref.ref(context)
            self._lora_scale = scale
            self._swap.doubt_weights()
            self._calls.forget()

    def _build_if_missing(self, call: Call, host: Network) -> Reason | None:
        """A fixed-shape engine is built unless there is one, or another engine of the wanted kind beats PyTorch."""
        swap = self._swap
        if (need := (swap.architecture.id, call.shape)) in self._unbuildable:
            return self._unbuildable[need]
        wanted = [entry for entry in swap.fitting(call, host) if entry.fingerprint or not self._baked]
        if any(entry.profile.is_fixed and not entry.profile.misses(call.shape) for entry in wanted):
            return None
        if wanted and swap.route(call, host).target in wanted:
            return None
        bake = Weights("a pipeline", list(host), host.value) if self._baked else None
        device = call.sample.device.index or 0
        try:
            with ProgressBar() as bar:
                swap.cache.build(swap.architecture, Profile.fixed(call.shape), swap.toolchain, bake, bar, device)
        except TrtExtError as error:
            self._unbuildable[need] = Reason(Why.FAILED, str(error))
        swap.refresh()
        return self._unbuildable.get(need)


class Acceleration(_Swapped):
    """What `accelerate` returns. It tells of the UNet. In a `with`, it is undone at the end."""

    def __init__(
        self, pipe: Any, cache: EngineCache, runner: str, baked: bool, build: bool, insist: bool = False
    ) -> None:
        super().__init__(UNetCalls(getattr(pipe, "unet", pipe)), cache, runner, baked, build, insist)
        control = getattr(pipe, "controlnet", None)
        nets = dict.fromkeys(getattr(control, "nets", [control] if control else []))
        self.controlnets = [
            _Swapped(ControlNetCalls(net), cache, runner, False, build, insist)
            for net in nets
            if not hasattr(net, "_orig_mod")  # its owner chose torch.compile for it
        ]
        decoder = getattr(getattr(pipe, "vae", None), "decoder", None)
        self._before_decoding = decoder and decoder.register_forward_pre_hook(lambda *_: self.release_memory())

    def release_memory(self) -> None:
        """Gives temporary VRAM back to torch until the next call. A pipeline does this before it decodes."""
        for swapped in self.controlnets:
            swapped.release_memory()
        super().release_memory()

    def undo(self) -> None:
        """Gives the networks their own forward back, and frees the engines' memory."""
        if self._before_decoding:
            self._before_decoding.remove()
        for swapped in self.controlnets:
            swapped.undo()
        super().undo()

    def __enter__(self) -> Acceleration:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def _attention_backend(network: Module) -> str:
    processors = (module.processor for module in network.modules() if hasattr(module, "processor"))
    return next((type(processor).__name__ for processor in processors), "no attention")
