"""Recognises a VAE's half or an upscaler that is already loaded as a torch module."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ..errors import ModelError
from . import upscaler, vae
from .architecture import Design
from .table import interface_of

if TYPE_CHECKING:
    from torch.nn import Module

Live = tuple[Design, dict[str, str]]  # with the module's name for each key of the graph


def recognise_vae(network: str, module: Module) -> Live:
    aside = vae.ASIDE[network].match
    weights = {name: weight for name, weight in module.named_parameters() if not aside(name)}
    layers: list[Any] = [layer for name, layer in module.named_modules() if not aside(name)]
    norms = {(layer.num_groups, layer.eps) for layer in layers if hasattr(layer, "num_groups")}
    if len(norms) != 1 or getattr(module, "tanh_out", False) or getattr(module, "give_pre_end", False):
        raise ModelError("It is not Stable Diffusion's VAE: its norms or its last layers are others.")
    shapes = {vae.ldm_key(name): tuple(weight.shape) for name, weight in weights.items()}
    return _checked(vae.describe(network, shapes, *norms.pop()), shapes), {vae.ldm_key(name): name for name in weights}


def recognise_upscaler(module: Module) -> Live:
    shapes = {name: tuple(weight.shape) for name, weight in module.named_parameters()}
    design = upscaler.describe(shapes, getattr(module, "shuffle_factor", None) or 1)
    return _checked(design, shapes), {name: name for name in shapes}


def _checked(design: Design, shapes: Mapping[str, tuple[int, ...]]) -> Design:
    wanted = {key: shape for key, (_, shape) in interface_of(design).weights.items()}
    if odd := [key for key in {**wanted, **shapes} if wanted.get(key) != shapes.get(key)]:
        raise ModelError(f"It differs from the networks that we know, at {odd[0]}.")
    return design
