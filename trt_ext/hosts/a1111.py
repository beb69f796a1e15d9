"""AUTOMATIC1111's WebUI."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import torch
from modules import sd_hijack, sd_models, sd_unet, shared
from torch import nn

from ..engines.torch_kernels import HostAttention, xformers_attention
from ..models.parts import Part
from ..models.table import Model
from ..swap.call import SAMPLE, Inputs
from ..swap.network import Network
from ..swap.reasons import Reason, Refused, Why, unusable, using
from ..swap.translator import Arguments, Forward, Run
from ..swap.trust import Trust, places_of
from ..swap.watch import Rules
from . import mikubill
from .ldm import (
    TOKEN_MERGING,
    Adapter,
    ControlNetTranslator,
    DenoiserTranslator,
    denoiser_arguments,
    first_used,
    token_merging,
)
from .parts import Given, UNetParts

_HYPERTILE = "__webui_hypertile_params"
_LORA_LAYERS = (nn.Linear, nn.Conv2d, nn.GroupNorm, nn.LayerNorm)


def _is_idle(module: nn.Module, name: str, function: Any) -> bool:
    """Hypertile's wrapper stays when it is off, so each pass asks. lowvram's hooks only move weights."""
    if name == "forward":
        return getattr(getattr(module, _HYPERTILE, None), "forward", None) is getattr(function, "__wrapped__", function)
    return getattr(function, "__module__", "") == "modules.lowvram"


def _is_harmless(module: nn.Module, name: str, function: Any) -> bool:
    return (name == "forward" and mikubill.is_image_attention(function)) or _is_idle(module, name, function)


class A1111(Adapter):
    def __init__(self, root: Path, extensions: Path) -> None:
        """Of its built-in extensions only the one for LoRAs is trusted: we have it merge them before each call."""
        places = [root / "modules", root / "extensions-builtin" / "Lora", *places_of("ldm", "sgm")]
        trust = Trust(places, extensions)
        self.rules = Rules(
            trust, token_merging, ("ipadapter_hacks",), _is_harmless, trims_after_conv=True, features=[TOKEN_MERGING]
        )

    def denoiser(self) -> nn.Module | None:
        return getattr(getattr(sd_models.model_data.sd_model, "model", None), "diffusion_model", None)

    def vae(self) -> nn.Module | None:
        return getattr(sd_models.model_data.sd_model, "first_stage_model", None)

    def attention(self) -> HostAttention:
        name = sd_hijack.model_hijack.optimization_method or "no attention optimisation"
        return HostAttention(name, xformers_attention if name == "xformers" else None)

    def translator(self, denoiser: nn.Module, model: Model) -> DenoiserTranslator:
        return _Translator(denoiser, model, self.rules)


class _Translator(DenoiserTranslator):
    def __init__(self, module: nn.Module, model: Model, rules: Rules) -> None:
        super().__init__(module, model, rules)
        self._merger = _Merger()
        self._images = mikubill.ImagePrompts(module)
        wrapper = sd_models.model_data.sd_model.model
        layers = map(wrapper.get_submodule, getattr(wrapper, "__webui_hypertile_layers", None) or ())
        self._has_hypertile = any(getattr(layer, _HYPERTILE).enabled for layer in layers)
        self.parts = _Parts(rules._replace(harmless=_is_idle), self._merger)

    def knows_forward(self, forward: Forward) -> bool:
        return super().knows_forward(forward) or mikubill.is_its_forward(forward)

    def controlnets(self) -> list[ControlNetTranslator]:
        if not mikubill.is_its_forward(self.module.forward):
            return []
        rules = self.rules._replace(trust=self.rules.trust.including(*mikubill.CONTROLNET_MODULES))
        return [
            ControlNetTranslator(model, rules) for model in dict.fromkeys(mikubill.controlnets(self.module.forward))
        ]

    def call(self, network: Network, forward: Forward, arguments: Arguments, run: Run) -> Any:
        if mikubill.is_its_forward(forward):
            return mikubill.call_unet(network, forward, denoiser_arguments(arguments), run, self._images)
        if self._images.find(network):
            raise unusable("an IP-Adapter that the ControlNet extension has left behind")
        return super().call(network, forward, arguments, run)

    def obstacle(self, extras: Given) -> Reason | None:
        if reason := _obstacle_to_all():
            return reason
        if self._has_hypertile:
            return using("Hypertile")
        if shared.loaded_hypernetworks:
            return using("Hypernetworks")
        return Reason(Why.FEATURE, f"It has {name}.") if (name := first_used(extras)) else None

    def weights_mark(self) -> object:
        return self._merger.mark()

    def offloads(self) -> bool:
        """Under --medvram the UNet leaves VRAM only when the VAE comes."""
        return getattr(sd_models.model_data.sd_model, "lowvram", False) or super().offloads()

    def settle_weights(self, device: torch.device) -> None:
        self._merger.merge(self.module, device)


class _Parts(UNetParts):
    def __init__(self, rules: Rules, merger: _Merger) -> None:
        super().__init__(rules, denoiser_arguments)
        self._merger, self._device = merger, torch.device("cpu")

    def outline(self, arguments: Arguments) -> Inputs | None:
        inputs = None if _obstacle_to_all() else super().outline(arguments)
        if inputs:
            self._device = inputs[SAMPLE].device
        return inputs

    def prepare(self, part: Part, module: Any) -> None:
        """Under --lowvram a hook on the enclosing block has brought the part's weights in by now."""
        if part.kind.attends and shared.loaded_hypernetworks:
            raise Refused(using("Hypernetworks"))
        if part.kind.attends and any(getattr(vars(each).get(_HYPERTILE), "enabled", 0) for each in module.modules()):
            raise Refused(using("Hypertile"))
        if _obstacle_to_all() or not self._merger.merge(module, self._device):
            raise unusable("a LoRA that is not merged")


class _Merger:
    """A1111 merges a LoRA into a layer, or takes it out again, only when that layer runs."""

    def __init__(self) -> None:
        self._mark: object = None
        self._merged: set[nn.Module] = set()

    def mark(self) -> object:
        """Each call asks, also one that the host then makes alone, and so merges by itself."""
        mark = sd_models.model_data.sd_model.sd_checkpoint_info, _loras()
        if mark != self._mark:
            self._mark, self._merged = mark, set()
        return mark

    def merge(self, module: nn.Module, device: torch.device) -> bool:
        """Returns whether the module's weights are now those that PyTorch would compute with."""
        self.mark()
        networks = sys.modules.get("networks")
        if module not in self._merged and hasattr(networks, "network_apply_weights"):
            # A merge in RAM would fail in fp16, yet count as done.
            if any(weight.device.type != device.type for weight in module.parameters()):
                return False
            for layer in module.modules():
                if isinstance(layer, _LORA_LAYERS):
                    networks.network_apply_weights(layer)  # type: ignore[union-attr]
        self._merged.add(module)
        return True


def _obstacle_to_all() -> Reason | None:
    """What keeps every part of the UNet off the engine."""
    if sd_unet.current_unet is not None:
        return Reason(Why.MODIFIED, "Another extension's SD Unet is selected in the settings.")
    if _loras() and shared.opts.lora_functional:
        return Reason(Why.FEATURE, "It has a LoRA, and the setting lora_functional keeps it unmerged.")
    return None


def _loras() -> list[tuple[Any, ...]]:
    loaded = getattr(sys.modules.get("networks"), "loaded_networks", ())
    return [(lora.name, lora.te_multiplier, lora.unet_multiplier, lora.dyn_dim) for lora in loaded]
