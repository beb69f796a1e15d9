"""Recognises a UNet that is already loaded as a torch module, in LDM's naming or diffusers'."""

from __future__ import annotations

from typing import TYPE_CHECKING, NamedTuple

from ..errors import ModelError
from . import diffusers_config, naming
from .architecture import Architecture
from .recognise import SUPPORTED, Settings, recognise

if TYPE_CHECKING:
    from torch.nn import Module

_FIRST_ATTENTION = ".transformer_blocks.0.attn1.to_q.weight"


class LiveUNet(NamedTuple):
    architecture: Architecture
    names: dict[str, str]  # the module's name for each LDM key


def recognise_module(module: Module, trims_after_conv: bool = False) -> LiveUNet:
    shapes = {name: tuple(weight.shape) for name, weight in module.named_parameters(remove_duplicate=False)}
    # diffusers leaves these behind, unused, once fused projections have been unfused.
    shapes = {name: shape for name, shape in shapes.items() if not name.endswith((".to_qkv.weight", ".to_kv.weight"))}
    keys = {name: name for name in shapes}
    if naming.is_diffusers(shapes):
        diffusers_config.check(getattr(module, "config", {}))
        keys = naming.ldm_keys(shapes)
    names = {key: name for name, key in keys.items()}
    if "input_blocks.0.0.weight" not in names or "out.0.weight" not in names:
        raise ModelError(f"{type(module).__name__} is not a Stable Diffusion UNet. {SUPPORTED}")
    heads = {
        key.removesuffix(_FIRST_ATTENTION): getattr(module.get_submodule(name.removesuffix(".to_q.weight")), "heads", 0)
        for key, name in names.items()
        if key.endswith(_FIRST_ATTENTION)
    }
    norm = module.get_submodule(names["out.0.weight"].removesuffix(".weight"))
    settings = Settings(heads, getattr(norm, "num_groups", 0), getattr(norm, "eps", 0.0), trims_after_conv)
    return LiveUNet(recognise({key: shapes[name] for key, name in names.items()}, settings), names)
