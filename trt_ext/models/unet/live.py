"""Recognises a UNet or ControlNet that is already loaded as a torch module, in LDM's naming or diffusers'."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from ...errors import ModelError
from ..architecture import Architecture
from ..live import Aside, Expected, Live, convolutions, plain_name, switches
from ..parts import Part
from . import diffusers_config, naming, others
from .recognise import SUPPORTED, Settings, interface_of, recognise

if TYPE_CHECKING:
    from torch.nn import Module

_FIRST_ATTENTION = ".transformer_blocks.0.attn1.to_q.weight"
_TRANSFORMER_NORMS = (".norm1.weight", ".norm2.weight", ".norm3.weight")
_MAP_NORMS = (".in_layers.0.weight", ".out_layers.0.weight")


def recognise_module(module: Module, aside: Aside = lambda name: False) -> Live[Architecture]:
    parameters = _shapes_of(module, aside)
    plain = {plain_name(name): name for name in parameters}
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
    settings = Settings(heads, getattr(norm, "num_groups", 0), getattr(norm, "eps", 0.0))
    architecture = recognise({key: parameters[name] for key, name in names.items()}, settings)
    if architecture.network == "controlnet" and getattr(module, "control_add_embedding", None) is not None:
        architecture = replace(architecture, is_union=True)
    blocks = {key: names[f"{key}.norm1.weight"].rpartition(".norm1.")[0] for key in architecture.transformer_blocks}
    return Live(architecture, names, blocks)


def recognise_part(part: Part, architecture: Architecture, module: Module, aside: Aside) -> Live[Architecture]:
    """Raises `ModelError` unless `module` holds just the part's weights."""
    parameters, weights = _shapes_of(module, aside, part.module), interface_of(architecture).weights
    plain = {plain_name(name): name for name in parameters}
    wanted = {name: weights[key].shape for key, name in part.layers.items()}
    if odd := [name for name in wanted | plain if wanted.get(name) != parameters.get(plain.get(name, name))]:
        raise ModelError(f"It differs from the networks that we know, at {odd[0]}.")
    return Live(architecture, {key: plain[name] for key, name in part.layers.items()})


def _shapes_of(module: Module, aside: Aside, prefix: str = "") -> dict[str, tuple[int, ...]]:
    shapes = {}
    for name, weight in module.named_parameters(prefix, remove_duplicate=False):
        # diffusers leaves these two behind, unused, once fused projections have been unfused.
        if not (aside(name) or name.endswith((".to_qkv.weight", ".to_kv.weight"))):
            if not weight.is_floating_point():
                raise ModelError(f"Its weight {name} is quantised, as {weight.dtype}. {others.UNQUANTISED}")
            shapes[name] = tuple(weight.shape)
    return shapes


def expected(live: Live[Architecture], modules: Mapping[str, Any]) -> Iterator[Expected]:
    """For the whole network, or for the weights of one part."""
    architecture = live.architecture
    transformers = {layer.key: layer for layer in architecture.layers if layer.depth}
    yield from switches(modules)
    yield from convolutions(live, interface_of(architecture).weights, halving=(".op.weight",))
    for key in live.names:
        if key.endswith(_MAP_NORMS) or key == "out.0.weight":
            yield Expected(live.layer_name(key), {"num_groups": architecture.groups, "eps": architecture.epsilon})
        elif key.endswith(".norm.weight"):
            yield Expected(live.layer_name(key), {"num_groups": architecture.groups, "eps": 1e-6})
        elif key.endswith(_TRANSFORMER_NORMS):
            yield Expected(live.layer_name(key), {"eps": 1e-5})
        elif key.endswith(".to_q.weight"):
            layer = transformers[key.partition(".transformer_blocks.")[0]]
            name = live.names[key].rpartition(".to_q.")[0]
            usual = {"heads": layer.heads, "scale": (layer.channels // layer.heads) ** -0.5}
            yield Expected(
                name, {setting: value for setting, value in usual.items() if hasattr(modules[name], setting)}
            )
