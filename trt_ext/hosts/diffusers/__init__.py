"""The swap on a diffusers pipeline."""

from __future__ import annotations

import os
from typing import Any

from torch.nn import Module

from ...engines.cache import EngineCache
from ...engines.toolchain import chosen_runner
from ...errors import ModelError, SettingError
from ...models.table import transformer_for
from ...models.unet.live import recognise_module
from ...swap.step_caching import StepCaching
from .acceleration import Acceleration, denoiser_of, is_compiled
from .calls import vector
from .rules import ASIDE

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
    """Runs a pipeline's UNet or transformer, a UNet's ControlNets, and the `vae` on TensorRT from now on.

    `pipe` may also be the bare UNet or transformer.

    A network's first call builds its engine, which serves every size, unless `build` is false. With `baked`, the
    UNet's is for one size and holds the current weights. `fp8` changes the picture, and so does a
    `step_caching` above 1: see `StepCaching`. Accelerating again replaces the earlier settings.
    """
    caching = StepCaching(step_caching, *step_caching_range)
    if fp8 and baked:
        raise SettingError("A baked engine cannot use FP8. Leave out one of the two.")
    denoiser = denoiser_of(pipe)
    if is_compiled(denoiser):
        raise ModelError("This network is compiled with torch.compile. Accelerate the pipeline without compiling it.")
    if model := transformer_for(denoiser):
        if baked or caching.interval > 1:
            raise SettingError(f"{model.title} has neither a baked engine nor step caching. Leave them out.")
    elif (
        not isinstance(denoiser, Module)
        or not hasattr(denoiser, "down_blocks")
        or hasattr(denoiser, "controlnet_mid_block")
    ):
        raise ModelError(
            f"{type(pipe).__name__} has no diffusers UNet, and no transformer that we know. "
            "Give a pipeline of Stable Diffusion, SDXL, Flux, Z-Image, Anima or Krea 2."
        )
    elif not hasattr(denoiser, "peft_config"):  # with a kind of LoRA that we cannot run, each call says so
        recognise_module(denoiser, aside=ASIDE.search)
    return Acceleration(pipe, EngineCache(cache), chosen_runner(), baked, build, vae=vae, caching=caching, fp8=fp8)
