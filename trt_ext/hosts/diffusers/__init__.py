"""The swap on a diffusers pipeline."""

from __future__ import annotations

import os
from typing import Any, TypeGuard

from torch.nn import Module

from ...engines.cache import EngineCache
from ...engines.toolchain import chosen_runner
from ...errors import ModelError, SettingError
from ...models.unet.live import recognise_module
from ...swap.step_caching import StepCaching
from .calls import ControlNetCalls, UNetCalls, vector
from .rules import ASIDE
from .swapped import Choices, Swapped, SwappedDenoiser, SwappedVae

__all__ = ["Acceleration", "accelerate", "vector"]


def accelerate(
    pipe: Any,
    *,
    cache: str | os.PathLike[str] | None = None,
    baked: bool = False,
    build: bool = True,
    vae: bool = True,
    step_caching: int = 1,
    step_caching_range: tuple[float, float] = (0, 1),
    fp8: bool = False,
) -> Acceleration:
    """Runs the UNet, ControlNets and `vae` of a pipeline, or a bare `UNet2DConditionModel`, on TensorRT from now on.

    A call at a size that no engine serves well first builds one for that size, unless `build` is false.
    With `baked`, the UNet's holds the current weights. `fp8` changes the picture, and so does a
    `step_caching` above 1: see `StepCaching`. Accelerating again replaces the earlier settings.
    """
    caching = StepCaching(step_caching, *step_caching_range)
    if fp8 and baked:
        raise SettingError("A baked engine cannot use FP8. Leave out one of the two.")
    unet = getattr(pipe, "unet", pipe)
    if hasattr(unet, "_orig_mod"):
        raise ModelError("This UNet is wrapped by torch.compile. Accelerate the pipeline without compiling it.")
    if not isinstance(unet, Module) or not hasattr(unet, "config") or hasattr(unet, "controlnet_mid_block"):
        raise ModelError(f"{type(pipe).__name__} has no diffusers UNet. Give a Stable Diffusion or SDXL pipeline.")
    if not hasattr(unet, "peft_config"):  # with a kind of LoRA that we cannot run, each call says so
        recognise_module(unet, aside=ASIDE.search)
    return Acceleration(pipe, EngineCache(cache), chosen_runner(), baked, build, vae=vae, caching=caching, fp8=fp8)


class Acceleration(SwappedDenoiser):
    """What `accelerate` returns. It tells of the UNet. In a `with`, it is undone at the end."""

    def __init__(
        self,
        pipe: Any,
        cache: EngineCache,
        runner: str,
        baked: bool,
        build: bool,
        insist: bool = False,
        vae: bool = True,
        caching: StepCaching | None = None,
        fp8: bool = False,
    ) -> None:
        choices = Choices(cache, runner, build, insist)
        super().__init__(UNetCalls(getattr(pipe, "unet", pipe)), choices._replace(baked=baked))
        self._swap.deep.setting, self._swap.wants_fp8 = caching or StepCaching(), fp8
        control = getattr(pipe, "controlnet", None)
        nets = dict.fromkeys(getattr(control, "nets", [control] if control else []))
        self.controlnets = [SwappedDenoiser(ControlNetCalls(net), choices) for net in nets if _is_eager(net)]
        decoder, encoder = (getattr(getattr(pipe, "vae", None), name, None) for name in ("decoder", "encoder"))
        self.vae_decoder = SwappedVae(decoder, "vae-decoder", choices) if vae and _is_eager(decoder) else None
        self.vae_encoder = SwappedVae(encoder, "vae-encoder", choices) if vae and _is_eager(encoder) else None
        self._others: list[Swapped] = [*self.controlnets, *filter(None, (self.vae_decoder, self.vae_encoder))]
        self._before_decoding = decoder and decoder.register_forward_pre_hook(lambda *_: self.release_memory())

    @property
    def cached_calls(self) -> int:
        """Those of `engine_calls` that reused an earlier step's deep features."""
        return self._swap.deep.reused

    @property
    def fp8_reason(self) -> str | None:
        """Why the latest call did without FP8, where that was asked for."""
        return self._swap.without_fp8 and str(self._swap.without_fp8)

    def release_memory(self) -> None:
        """Gives temporary VRAM back to torch until the next call. A pipeline does this before it decodes."""
        for swapped in self._others:
            swapped.release_memory()
        super().release_memory()

    def undo(self) -> None:
        """Gives the networks their own forward back, and frees the engines' memory."""
        if self._before_decoding:
            self._before_decoding.remove()
        for swapped in self._others:
            swapped.undo()
        super().undo()

    def __enter__(self) -> Acceleration:
        return self

    def __exit__(self, *error: object) -> None:
        self.undo()


def _is_eager(network: object) -> TypeGuard[Module]:
    """Not one for which its owner chose torch.compile."""
    return isinstance(network, Module) and not hasattr(network, "_orig_mod")
