"""Recognises a UNet or ControlNet that is already loaded as a torch module, in LDM's naming or diffusers'."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from ...errors import ModelError
from ..architecture import Architecture
from . import diffusers_config, naming
from .recognise import SUPPORTED, Settings, recognise

if TYPE_CHECKING:
    from torch.nn import Module

_FIRST_ATTENTION = ".transformer_blocks.0.attn1.to_q.weight"


class LiveUNet(NamedTuple):
    architecture: Architecture
    names: dict[str, str]  # the module's name for each LDM key


def recognise_module(
    module: Module, trims_after_conv: bool = False, aside: Callable[[str], object] = lambda name: False
) -> LiveUNet:
    """`aside` picks, by name, the parameters that the caller sees to itself."""
    parameters = {
        name: tuple(weight.shape)
        for name, weight in module.named_parameters(remove_duplicate=False)
        # diffusers leaves these two behind, unused, once fused projections have been unfused.
        if not (aside(name) or name.endswith((".to_qkv.weight", ".to_kv.weight")))
    }
    plain = {name.replace(".base_layer.", "."): name for name in parameters}  # peft wraps the layers of a LoRA
    keys = {name: name for name in plain}
    if naming.is_diffusers(plain):
        diffusers_config.check(getattr(module, "config", {}))
        keys = naming.ldm_keys(plain)
    names = {key: plain[name] for name, key in keys.items()}
    norm_key = "out.0.weight" if "out.0.weight" in names else "input_blocks.1.0.in_layers.0.weight"
    if "input_blocks.0.0.weight" not in names or norm_key not in names:
        raise ModelError(f"{type(module).__name__} is not a Stable Diffusion UNet. {SUPPORTED}")
    heads = {
        key.removesuffix(_FIRST_ATTENTION): getattr(module.get_submodule(name.rpartition(".to_q.")[0]), "heads", 0)
        for key, name in names.items()
        if key.endswith(_FIRST_ATTENTION)
    }
    norm = module.get_submodule(names[norm_key].removesuffix(".weight"))
    settings = Settings(heads, getattr(norm, "num_groups", 0), getattr(norm, "eps", 0.0), trims_after_conv)
    return LiveUNet(recognise({key: parameters[name] for key, name in names.items()}, settings), names)
