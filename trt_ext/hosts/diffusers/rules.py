"""Which of diffusers' and peft's modules the engine can stand in for."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...swap.watch import TORCH_LAYERS, Rules
from ...swap.weights import Derivation

# A LoRA's own matrices, and what `calls` runs on PyTorch: the image projections and a ControlNet's hint block.
ASIDE = re.compile(r"\.lora_\w+|^(?!.*\.base_layer)(encoder_hid_proj|controlnet_cond_embedding|.*\.processor\.)")
IMAGE_ATTENTION = {"IPAdapterAttnProcessor", "IPAdapterAttnProcessor2_0", "IPAdapterXFormersAttnProcessor"}
# Into how many parts each cuts the batch. The last is the perturbed one.
PERTURBED_ATTENTION = {"PAGIdentitySelfAttnProcessor2_0": 2, "PAGCFGIdentitySelfAttnProcessor2_0": 3}
_PLAIN_ATTENTION = {"AttnProcessor", "AttnProcessor2_0", "SlicedAttnProcessor", "XFormersAttnProcessor"}
_SCALES = ("output_scale_factor", "rescale_output_factor")
_LORA_STATE = ("merged_adapters", "_disable_adapters", "_active_adapter")


def rules_for(lora_scale: Callable[[], float]) -> Rules:
    """`lora_scale` gives the scale that the running call asks for."""

    def derivation(layer: Any, leaf: str) -> Derivation | None:
        if leaf == "weight" and _is_lora(layer) and _unmerged(layer):
            return lambda: _merged_weight(layer, lora_scale())
        return None

    watched = ("processor", *_SCALES, *_LORA_STATE)
    return Rules(_objection, _foreign_code, watched, aside=ASIDE.search, derivation=derivation, dials=("scaling",))


def _objection(module: Module) -> str | None:
    attributes = vars(module)
    package = type(module).__module__.partition(".")[0]
    if _is_lora(module):
        return _lora_objection(module)
    if package != "diffusers" and type(module) not in TORCH_LAYERS:
        return f"the class {type(module).__qualname__} from {package}"
    if (processor := getattr(module, "processor", None)) is not None:
        kind = type(processor)
        special = IMAGE_ATTENTION if module.is_cross_attention else PERTURBED_ATTENTION
        if kind.__name__ not in {*_PLAIN_ATTENTION, *special} or not kind.__module__.startswith("diffusers."):
            return f"the attention processor {kind.__name__}"
    if scaled := next((name for name in _SCALES if attributes.get(name, 1) != 1), None):
        return f"{scaled} = {attributes[scaled]}"
    return "dropout" if _drops(module) else None


def _foreign_code(function: Any) -> str | None:
    package = getattr(function, "__globals__", {}).get("__name__", "elsewhere").partition(".")[0]
    return None if package in ("torch", "diffusers", "peft") else package


def _drops(module: Module) -> bool:
    return isinstance(module, torch.nn.Dropout) and bool(module.p) and module.training


def _is_lora(module: Module) -> bool:
    return type(module).__module__ == "peft.tuners.lora.layer" and type(module).__name__ in ("Linear", "Conv2d")


def _unmerged(layer: Any) -> list[str]:
    """The adapters that the layer adds as it runs."""
    if layer.merged or layer.disable_adapters:
        return []
    return [adapter for adapter in layer.active_adapters if adapter in layer.lora_A]


def _lora_objection(layer: Any) -> str | None:
    if layer.merged and layer.disable_adapters:
        return "a fused LoRA that its next run will take out"
    for adapter in _unmerged(layer):
        variant = getattr(layer, "lora_variant", {}).get(adapter)
        if variant is not None and not type(variant).__name__.startswith("Dora"):
            return f"a LoRA of the kind {type(variant).__name__}; call fuse_lora()"
        if layer.lora_B[adapter].bias is not None:
            return "a LoRA with a bias; call fuse_lora()"
        if _drops(layer.lora_dropout[adapter]):
            return "a LoRA with dropout; call eval()"
    return None


def _merged_weight(layer: Any, scale: float) -> Tensor:
    weight = base = layer.base_layer.weight.float()
    row_norms = partial(torch.linalg.vector_norm, dim=tuple(range(1, base.ndim)), keepdim=True)
    for adapter in _unmerged(layer):
        delta = scale * layer.get_delta_weight(adapter).float()
        weight = weight + delta
        if adapter in layer.lora_magnitude_vector:  # DoRA, which peft norms by the base weight and this adapter alone
            norms = row_norms(base + delta)
            weight = weight * layer.lora_magnitude_vector[adapter].weight.reshape(norms.shape) / norms
    return weight
