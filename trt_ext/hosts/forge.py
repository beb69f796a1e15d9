"""Forge, reForge and Forge Neo. They are told apart by their attributes, never by name."""

from __future__ import annotations

import sys
from typing import Any

import torch
from modules import sd_models, sd_samplers_common
from torch.nn import Module

from ..swap.reasons import Reason, Why
from ..swap.watch import Rules
from .ldm import Adapter, first_used, foreign_class

# Entries of transformer_options that describe the call and change nothing in it.
_DESCRIPTIVE = {
    *("cond_or_uncond", "cond_mark", "cond_indices", "uncond_indices", "uuids"),
    *("sigmas", "sample_sigmas", "sampling_sigmas"),
    *("original_shape", "transformer_index", "block", "block_index"),
}
_UNMERGED = ("forge_online_loras", "weight_function", "bias_function")


def _objection(module: Module) -> str | None:
    if any(getattr(module, name, None) for name in _UNMERGED):
        return "a LoRA that is not merged into its weights"
    if getattr(module, "scale_weight", None) is not None:
        return "scaled fp8 weights"
    return foreign_class(module, ("backend.", "ldm_patched."))


class Forge(Adapter):
    @property
    def rules(self) -> Rules:
        return Rules(_objection, self._extension_of, watched=(*_UNMERGED, "scale_weight"))

    def unet(self) -> Module | None:
        return getattr(getattr(_patcher(), "model", None), "diffusion_model", None)

    def attention(self) -> str:
        homes = {"backend.attention": "attention_function", "ldm_patched.ldm.modules.attention": "optimized_attention"}
        chosen = (getattr(sys.modules.get(home), name, None) for home, name in homes.items())
        return getattr(next(filter(None, chosen), None), "__name__", "unknown attention")

    def obstacle(self, unet: Module, extras: dict[str, Any]) -> Reason | None:
        if first_used({"control": extras.get("control")}):
            return Reason(Why.FEATURE, "It has a ControlNet or T2I-Adapter.")
        options = {
            key: value for key, value in extras.get("transformer_options", {}).items() if key not in _DESCRIPTIVE
        }
        others = {key: value for key, value in extras.items() if key not in ("transformer_options", "control_model")}
        name = first_used(options.get("patches", {})) or first_used(options) or first_used(others)
        return Reason(Why.FEATURE, f"It has {name}.") if name else None

    def weights_mark(self, unet: Module, device: torch.device) -> object:
        """LoRAs are merged before a pass begins. Neo's fast refiner overwrites the weights within one."""
        return getattr(sd_samplers_common, "ORIGINAL_CHECKPOINT", None), getattr(_patcher(), "patches_uuid", None)


def _patcher() -> Any:
    return getattr(getattr(sd_models.model_data.sd_model, "forge_objects", None), "unet", None)
