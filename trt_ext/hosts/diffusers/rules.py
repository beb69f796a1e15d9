"""Which of diffusers' and peft's modules the engine can stand in for."""

from __future__ import annotations

import re
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from ...swap.network import Derivation
from ...swap.trust import Trust
from ...swap.watch import Rules, is_original

# A LoRA's own matrices, and what `calls` runs on PyTorch: the image projections.
ASIDE = re.compile(r"\.lora_\w+|^(?!.*\.base_layer)(encoder_hid_proj|.*\.processor\.)")
IMAGE_ATTENTION = {"IPAdapterAttnProcessor", "IPAdapterAttnProcessor2_0", "IPAdapterXFormersAttnProcessor"}
# Into how many parts each cuts the batch. The last is the perturbed one.
PERTURBED_ATTENTION = {"PAGIdentitySelfAttnProcessor2_0": 2, "PAGCFGIdentitySelfAttnProcessor2_0": 3}
_PLAIN_ATTENTION = {"AttnProcessor", "AttnProcessor2_0", "SlicedAttnProcessor", "XFormersAttnProcessor"}
_CASTING = ("diffusers.hooks.layerwise_casting", "LayerwiseCastingHook")
_LORA_STATE = ("scaling", "merged_adapters", "_disable_adapters", "_active_adapter")


def rules_for(lora_scale: list[float]) -> Rules:
    """`lora_scale` holds the scale that the running call asks for."""

    def derivation(layer: Any, leaf: str) -> Derivation | None:
        if leaf == "weight" and is_lora(layer) and unmerged(layer):
            return Derivation(lambda: _merged_weight(layer, lora_scale[0]), (lora_scale, _lora_state(layer)))
        return None

    return Rules(trust(), _objection, ("processor", *_LORA_STATE), aside=ASIDE.search, derivation=derivation)


def rules_for_parts() -> Rules:
    """A part runs within the network's forward, which has put the call's scale into the LoRAs by then."""
    whole = rules_for([1.0])

    def derivation(layer: Any, leaf: str) -> Derivation | None:
        if (hook := _offloading_hook(layer)) and getattr(layer, leaf).is_meta:
            return Derivation(lambda: hook.weights_map[leaf], ())
        return whole.derivation(layer, leaf)

    watched = (*whole.watched, "_hf_hook", "_old_forward", "_diffusers_hook")
    return whole._replace(objection=_part_objection, watched=watched, harmless=_only_fetches, derivation=derivation)


def trust() -> Trust:
    """peft counts as the host's whether or not it is loaded yet."""
    specs = filter(None, map(find_spec, ("diffusers", "peft")))
    return Trust(folder for spec in specs for folder in spec.submodule_search_locations or ())


def _objection(module: Module) -> str | None:
    if hooks := getattr(vars(module).get("_diffusers_hook"), "hooks", None):
        return f"diffusers' {next(iter(hooks)).replace('_', ' ')} hook"
    if is_lora(module):
        return lora_objection(module)
    if type(module).__module__.startswith("peft."):
        return f"the class {type(module).__qualname__} from peft"
    if (processor := getattr(module, "processor", None)) is not None:
        kind = type(processor)
        special = IMAGE_ATTENTION if module.is_cross_attention else PERTURBED_ATTENTION
        if kind.__name__ not in {*_PLAIN_ATTENTION, *special} or not kind.__module__.startswith("diffusers."):
            return f"the attention processor {kind.__name__}"
    return None


def _part_objection(module: Module) -> str | None:
    if is_lora(module) and any(map(_offloading_hook, module.modules())):
        return "an offloaded LoRA"
    processor = getattr(module, "processor", None)
    if processor is not None and type(processor).__name__ not in _PLAIN_ATTENTION:
        return f"the attention processor {type(processor).__name__}"
    return None if casting_hook(module) and not is_lora(module) else _objection(module)


def _offloading_hook(module: Module) -> Any:
    """The hook of `enable_sequential_cpu_offload`, which brings a layer's own weights in for each run."""
    hook = vars(module).get("_hf_hook")
    is_known = (type(hook).__module__, type(hook).__name__) == ("accelerate.hooks", "AlignDevicesHook")
    return hook if is_known and not hook.place_submodules else None  # type: ignore[union-attr]


def casting_hook(module: Module) -> Any:
    """The hook of `enable_layerwise_casting`, where that is the module's only one."""
    hooks = list(getattr(vars(module).get("_diffusers_hook"), "hooks", {}).values())
    is_known = [(type(hook).__module__, type(hook).__name__) for hook in hooks] == [_CASTING]
    return hooks[0] if is_known else None


def _only_fetches(module: Module, name: str, function: Any) -> bool:
    """Whether `function` is the wrapper of one of those two hooks, right around the module's own forward."""
    home = getattr(function.func, "__globals__", {}).get("__name__") if isinstance(function, partial) else None
    if name != "forward" or home is None:
        return False
    if home == "accelerate.hooks":
        return bool(_offloading_hook(module)) and is_original(module, name, vars(module).get("_old_forward"))
    wrapped = vars(function).get("__wrapped__")
    return home == "diffusers.hooks.hooks" and bool(casting_hook(module)) and is_original(module, name, wrapped)


def _drops(module: Module) -> bool:
    return isinstance(module, torch.nn.Dropout) and bool(module.p) and module.training


def is_lora(module: Module) -> bool:
    return type(module).__module__ == "peft.tuners.lora.layer" and type(module).__name__ in ("Linear", "Conv2d")


def unmerged(layer: Any) -> list[str]:
    """The adapters that the layer adds as it runs."""
    if layer.merged or layer.disable_adapters:
        return []
    return [adapter for adapter in layer.active_adapters if adapter in layer.lora_A]


def lora_objection(layer: Any) -> str | None:
    if layer.merged and layer.disable_adapters:
        return "a fused LoRA that its next run will take out"
    for adapter in unmerged(layer):
        variant = getattr(layer, "lora_variant", {}).get(adapter)
        if variant is not None and not type(variant).__name__.startswith("Dora"):
            return f"a LoRA of the kind {type(variant).__name__}; call fuse_lora()"
        if layer.lora_B[adapter].bias is not None:
            return "a LoRA with a bias; call fuse_lora()"
        if _drops(layer.lora_dropout[adapter]):
            return "a LoRA with dropout; call eval()"
    return None


def _lora_state(layer: Any) -> tuple[object, ...]:
    """All that `_merged_weight` reads of the adapters."""
    groups = (layer.lora_A, layer.lora_B, layer.lora_magnitude_vector)
    return (
        layer.scaling,
        layer.active_adapters,
        *(group[name] for group in groups for name in unmerged(layer) if name in group),
    )


def _merged_weight(layer: Any, scale: float) -> Tensor:
    weight = base = layer.base_layer.weight.float()
    row_norms = partial(torch.linalg.vector_norm, dim=tuple(range(1, base.ndim)), keepdim=True)
    for adapter in unmerged(layer):
        delta = scale * layer.get_delta_weight(adapter).float()
        weight = weight + delta
        if adapter in layer.lora_magnitude_vector:  # DoRA, which peft norms by the base weight and this adapter alone
            norms = row_norms(base + delta)
            weight = weight * layer.lora_magnitude_vector[adapter].weight.reshape(norms.shape) / norms
    return weight
