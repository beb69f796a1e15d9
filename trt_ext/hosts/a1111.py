"""AUTOMATIC1111's WebUI."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path
from typing import Any

import torch
from modules import sd_hijack, sd_hijack_unet, sd_models, sd_unet, shared
from torch import nn

from ..swap.reasons import Reason, Why, unusable
from ..swap.watch import Rules
from ..swap.weights import Network
from . import mikubill
from .ldm import Adapter, Forward, Given, Run, first_used, foreign_class

_HYPERTILE = "__webui_hypertile_params"
_LORA_LAYERS = (nn.Linear, nn.Conv2d, nn.GroupNorm, nn.LayerNorm)


def _is_harmless(module: nn.Module, name: str, function: Any) -> bool:
    """Hypertile's wrapper stays when it is off, so `begin_pass` asks. lowvram's hooks only move weights."""
    if name == "forward" and mikubill.is_image_attention(function):
        return True
    if name == "forward":
        return getattr(getattr(module, _HYPERTILE, None), "forward", None) is getattr(function, "__wrapped__", function)
    return getattr(function, "__module__", "") == "modules.lowvram"


class A1111(Adapter):
    def __init__(self, extensions: Path) -> None:
        super().__init__(extensions)
        self._merged: object = None
        self._images = mikubill.ImagePrompts(None)

    @property
    def rules(self) -> Rules:
        objection = partial(foreign_class, packages=("ldm.", "sgm."))
        return Rules(objection, self._extension_of, ("ipadapter_hacks",), _is_harmless, trims_after_conv=True)

    def unet(self) -> nn.Module | None:
        return getattr(getattr(sd_models.model_data.sd_model, "model", None), "diffusion_model", None)

    def vae(self) -> nn.Module | None:
        return getattr(sd_models.model_data.sd_model, "first_stage_model", None)

    def attention(self) -> str:
        return sd_hijack.model_hijack.optimization_method or "no attention optimisation"

    def begin_pass(self) -> Reason | None:
        self._merged, self._images = None, mikubill.ImagePrompts(self.unet())
        wrapper = sd_models.model_data.sd_model.model
        for name in getattr(wrapper, "__webui_hypertile_layers", None) or ():
            if getattr(wrapper.get_submodule(name), _HYPERTILE).enabled:
                return Reason(Why.FEATURE, "Hypertile is on.")
        # FreeU for A1111 replaces the function that joins the skips.
        if extension := self._extension_of(sd_hijack_unet.th.cat):
            return Reason(Why.MODIFIED, f"Its torch.cat is replaced by {extension}.")
        return None

    def end_pass(self) -> None:
        self._images = mikubill.ImagePrompts(None)

    def knows_forward(self, forward: Forward) -> bool:
        return mikubill.is_its_forward(forward)

    def controlnets(self, forward: Forward) -> list[nn.Module]:
        return mikubill.controlnets(forward) if mikubill.is_its_forward(forward) else []

    def call_unet(self, network: Network, forward: Forward, given: Given, run: Run) -> Any:
        if mikubill.is_its_forward(forward):
            return mikubill.call_unet(network, forward, given, run, self._images)
        if self._images.find(network):
            raise unusable("an IP-Adapter that the ControlNet extension has left behind")
        return super().call_unet(network, forward, given, run)

    def obstacle(self, unet: nn.Module, extras: Given) -> Reason | None:
        if sd_unet.current_unet is not None:
            return Reason(Why.MODIFIED, "Another extension's SD Unet is selected in the settings.")
        if shared.loaded_hypernetworks:
            return Reason(Why.FEATURE, "It has a hypernetwork.")
        if _loras() and shared.opts.lora_functional:
            return Reason(Why.FEATURE, "It has a LoRA, and the setting lora_functional keeps it unmerged.")
        return Reason(Why.FEATURE, f"It has {name}.") if (name := first_used(extras)) else None

    def weights_mark(self, unet: nn.Module, device: torch.device) -> object:
        """A1111 merges a LoRA into a layer, or takes it out again, only when that layer runs."""
        mark = (sd_models.model_data.sd_model.sd_checkpoint_info, _loras())
        networks = sys.modules.get("networks")
        if mark != self._merged and hasattr(networks, "network_apply_weights"):
            # Under --lowvram no engine runs, and a merge in RAM would fail in fp16 yet count as done.
            if any(weight.device.type != device.type for weight in unet.parameters()):
                return mark
            for layer in unet.modules():
                if isinstance(layer, _LORA_LAYERS):
                    networks.network_apply_weights(layer)  # type: ignore[union-attr]
        self._merged = mark
        return mark


def _loras() -> list[tuple[Any, ...]]:
    loaded = getattr(sys.modules.get("networks"), "loaded_networks", ())
    return [(lora.name, lora.te_multiplier, lora.unet_multiplier, lora.dyn_dim) for lora in loaded]
