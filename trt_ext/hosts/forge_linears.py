"""Reads the weights and unmerged LoRAs of a linear layer of Forge or Neo, so that its product can be made in FP8."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.nn import Parameter

from ..swap.blocks.translator import Linear, LowRank

_CLASSES = ("ForgeOperations.Linear", "ForgeOperationsFP8.Linear", "MixedPrecisionOps.Linear")


def linear_of(layer: Any) -> Linear | None:
    """None for any other kind of layer, weight or LoRA."""
    if not type(layer).__qualname__.endswith(_CLASSES) or getattr(layer, "bias_function", None):
        return None
    weight, scale = layer.weight, getattr(layer, "scale_weight", None)
    if getattr(layer, "quant_format", None) == "float8_e4m3fn" and not layer._full_precision_mm_config:
        weight, scale = weight._qdata, weight._params.scale
    if any(type(each) not in (Parameter, Tensor) for each in (weight, layer.bias, scale) if each is not None):
        return None
    functions, online = getattr(layer, "weight_function", ()), getattr(layer, "forge_online_loras", None) or {}
    if online.get("bias") or any(type(each).__name__ != "LowVramPatch" for each in functions):
        return None
    patches = [*online.get("weight", ()), *(patch for each in functions for patch in each.patches[each.key])]
    loras = [lora for patch in patches if (lora := _low_rank(patch, weight.shape))]
    if len(loras) != len(patches) or (scale is not None and scale.numel() != 1):
        return None
    return Linear(weight, scale, layer.bias, loras, [*functions, *(patch[1] for patch in patches)])


def _low_rank(patch: Any, shape: torch.Size) -> LowRank | None:
    """A patch may be for some of a weight's rows, as where Q, K and V are one weight."""
    strength, adapter, base_strength, offset, function = patch[:5]
    if isinstance(adapter, tuple):  # Forge's
        parts = adapter[1] if len(adapter) == 2 and adapter[0] == "lora" else None
    else:
        parts = adapter.weights if type(adapter).__name__ == "LoRAAdapter" else None
    if parts is None or base_strength != 1 or function is not None:
        return None
    (up, down, alpha, *others), (axis, start, rows) = parts, offset or (0, 0, shape[0])
    if axis or any(each is not None for each in others) or (up.ndim, len(up), down.shape[1:]) != (2, rows, shape[1:]):
        return None
    return LowRank(down, up, float(strength * (1 if alpha is None else alpha / len(down))), start)
