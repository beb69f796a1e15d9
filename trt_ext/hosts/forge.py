"""Forge, reForge and Forge Neo. They are told apart by their attributes, never by name."""

from __future__ import annotations

import sys
from collections.abc import Collection
from functools import partial
from itertools import chain
from pathlib import Path
from types import FunctionType
from typing import Any

import torch
from modules import sd_models, sd_samplers_common
from torch import Tensor
from torch.nn import Module

from ..engines.torch_kernels import HostAttention
from ..models.table import Model
from ..swap.additions import Additions
from ..swap.blocks.translator import BlockTranslator, Linear
from ..swap.call import leaves
from ..swap.network import Derivation, Network
from ..swap.reasons import Reason, Why, using
from ..swap.translator import Translator
from ..swap.trust import Owner, Trust, author_of, file_of
from ..swap.watch import Rules
from . import forge_patches
from .forge_linears import linear_of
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

# Entries of transformer_options that describe the call and change nothing in it.
_DESCRIPTIVE = {
    *("cond_or_uncond", "cond_mark", "cond_indices", "uncond_indices", "uuids"),
    *("sigmas", "sample_sigmas", "sampling_sigmas"),
    *("original_shape", "transformer_index", "block", "block_index", "activations_shape", "n_heads", "dim_head"),
}
_NESTED = ("patches", "patches_replace")  # These hold their patches by the name of the place.
_OWN_CODE = ("modules", "modules_forge", "backend", "ldm_patched", "packages_3rdparty")
_UNMERGED = ("forge_online_loras", "weight_function", "bias_function", "scale_weight")
# The page's names for the built-in features that patch a UNet, by a word in the path of their code.
_TITLES = {
    "kohya_hrfix": "Kohya HRFix",
    "model_downscale": "Kohya HRFix",
    "_sag": "Self-attention guidance",
    "perturbed": "Perturbed-attention guidance",
    "stylealign": "StyleAlign",
    "preprocessor_reference": "Reference-only",
    "preprocessor_tile": "Tile colour fix",
    "lllite": "LLLite",
    "ipadapter": "IP-Adapter",
    "freeu": "FreeU",
    "freelunch": "FreeU",
    "hypertile": "Hypertile",
    "tomesd": TOKEN_MERGING,
    "fooocus_inpaint": "Fooocus inpaint",
}


def _is_scale(name: str) -> bool:
    return name.endswith(".scale_weight")


def _objection(module: Module) -> str | None:
    if getattr(module, "scale_weight", None) is not None and hasattr(module, "weight_function"):
        return "scaled fp8 weights"  # only Forge itself gives them out scaled
    is_matrix = getattr(getattr(module, "weight", None), "ndim", 0) > 1
    if not is_matrix and any(_derivation(module, leaf) for leaf in ("weight", "bias")):
        return "a LoRA that is not merged into its weights"  # whether a norm applies one depends on the host
    return token_merging(module)


def _weight_functions(layer: Module) -> list[Any]:
    """The code that the layer runs on its weights at each call. An extension's may read anything."""
    patches = chain.from_iterable((vars(layer).get("forge_online_loras") or {}).values())
    functions = chain(*(vars(layer).get(f"{leaf}_function") or () for leaf in ("weight", "bias")), *patches)
    return list(filter(callable, functions))


def _derivation(layer: Module, leaf: str) -> Derivation | None:
    is_scaled = leaf == "weight" and getattr(layer, "scale_weight", None) is not None
    if (
        is_scaled
        or leaf in (getattr(layer, "forge_online_loras", None) or ())
        or getattr(layer, f"{leaf}_function", None)
    ):
        return Derivation(partial(_effective, layer, leaf), [getattr(layer, name, None) for name in _UNMERGED])
    return None


def _effective(layer: Any, leaf: str) -> Tensor:
    """What the layer works out for itself at each run."""
    stored = getattr(layer, leaf)
    device = stored.device if stored.is_cuda else _patcher().load_device  # it may be offloaded
    cast = {"device": device, "dtype": torch.float16 if device.type == "cuda" else torch.float32, "copy": True}
    if not hasattr(layer, f"{leaf}_function"):
        return sys.modules["backend.operations"].get_weight_and_bias(layer, cast, cast)[leaf == "bias"]
    value = stored.to(**cast)
    for function in getattr(layer, f"{leaf}_function"):
        value = function(value)
    return value


class Forge(Adapter):
    runs_transformers = "backend" in sys.modules  # reForge's are built otherwise.

    def __init__(self, root: Path, extensions: Path) -> None:
        trust = Trust([root / folder for folder in _OWN_CODE], extensions)
        self._built_in = Trust([root / folder for folder in (*_OWN_CODE, "extensions-builtin")])
        self.rules = Rules(
            trust,
            _objection,
            _UNMERGED,
            held_code=_weight_functions,
            aside=_is_scale,
            derivation=_derivation,
            features=_TITLES.values(),
        )

    def denoiser(self) -> Module | None:
        return getattr(getattr(_patcher(), "model", None), "diffusion_model", None)

    def vae(self) -> Module | None:
        return getattr(_forge_object("vae"), "first_stage_model", None)

    def attention(self) -> HostAttention:
        homes = {"backend.attention": "attention_function", "ldm_patched.ldm.modules.attention": "optimized_attention"}
        chosen = (getattr(sys.modules.get(home), name, None) for home, name in homes.items())
        function = next(filter(None, chosen), None)
        name = getattr(function, "__name__", "unknown attention")
        return HostAttention(name, function if any(word in name for word in ("sage", "flash", "xformers")) else None)

    def translator(self, denoiser: Module, model: Model) -> Translator:
        if model.family:
            return _Blocks(denoiser, model, Rules(self.rules.trust, derivation=_derivation), self.attention())
        return _Translator(denoiser, model, self.rules, self._built_in)


class _Translator(DenoiserTranslator):
    def __init__(self, module: Module, model: Model, rules: Rules, built_in: Trust) -> None:
        super().__init__(module, model, rules)
        self._built_in, self._images = built_in, forge_patches.ImagePrompts()
        self.parts = _Parts(rules, denoiser_arguments)

    def controlnets(self) -> list[ControlNetTranslator]:
        unit, models = getattr(_patcher(), "controlnet_linked_list", None), []
        while unit is not None:
            models.append(getattr(unit, "control_model", None))  # a T2I-Adapter, which runs once a pass, has none
            unit = unit.previous_controlnet
        modules = (model for model in dict.fromkeys(models) if isinstance(model, Module))
        return [ControlNetTranslator(module, self.rules, _Parts) for module in modules]

    def obstacle(self, extras: Given) -> Reason | None:
        options = extras.get("transformer_options", {})
        patches, replaced = dict(options.get("patches", {})), dict(options.get("patches_replace", {}))
        joins, attentions = patches.get("output_block_patch", ()), replaced.get("attn2", {}).values()
        if len(joins) == 1 and forge_patches.is_freeu(joins[0]) and self._is_built_in(joins[0]):
            del patches["output_block_patch"]
        if all(forge_patches.is_image_attention(p) and self._is_built_in(type(p).__call__) for p in attentions):
            replaced.pop("attn2", None)
        unknown = {
            **patches,
            **{f"a replacement of {name}": value for name, value in replaced.items()},
            **{key: value for key, value in options.items() if key not in (*_DESCRIPTIVE, *_NESTED)},
            **{
                key: value
                for key, value in extras.items()
                if key not in ("transformer_options", "control", "control_model")
            },
        }
        if first_used(unknown) is None:
            return None
        titles = dict.fromkeys(filter(None, map(self._title_of, filter(callable, leaves(unknown)))))
        return using(", ".join(titles)) if titles else Reason(Why.FEATURE, "It has an option that we do not know.")

    def add_features(self, additions: Additions, network: Network, given: Given) -> None:
        options, architecture = given.get("transformer_options", {}), network.architecture
        forge_patches.add_control(additions, given.get("control") or {})
        for patch in options.get("patches", {}).get("output_block_patch", ()):
            additions.add_freeu(forge_patches.freeu_strengths(architecture, patch, options))
        additions.add_image_prompts(self._images.packed(architecture, given["x"], options))

    def weights_mark(self) -> object:
        """LoRAs are merged before a pass begins."""
        return _refined_checkpoint(), getattr(_patcher(), "patches_uuid", None)

    def _title_of(self, patch: Any) -> str:
        author, trust = author_of(patch), self.rules.trust
        if self._built_in.owner(author) is not Owner.HOST:
            return trust.extension_of(author) or trust.culprit(author)
        path = "/".join(Path(file_of(author)).parts[-3:]).lower()
        return next((title for word, title in _TITLES.items() if word in path), Path(path).stem)

    def _is_built_in(self, function: Any) -> bool:
        """Such a feature is read by running it on probes, so its code need only be the host's."""
        return isinstance(function, FunctionType) and self._built_in.owner(function) is Owner.HOST


class _Parts(UNetParts):
    def is_idle(self, name: str, value: Any, names: Collection[str]) -> bool:
        return super().is_idle(name, value, names) or _are_idle_options(name, value, names)


class _Blocks(BlockTranslator):
    def __init__(self, module: Module, model: Model, rules: Rules, attention: HostAttention) -> None:
        super().__init__(module, model, rules)
        self._attention = attention

    def is_idle(self, name: str, value: Any, names: Collection[str]) -> bool:
        return super().is_idle(name, value, names) or _are_idle_options(name, value, names)

    def attention(self, block: Module) -> HostAttention:
        return self._attention

    def linear(self, layer: Module) -> Linear | None:
        return linear_of(layer)

    def weights_mark(self) -> object:
        return _refined_checkpoint(), getattr(sd_models.model_data.sd_model, "current_lora_hash", None)


def _are_idle_options(name: str, value: Any, names: Collection[str]) -> bool:
    """A patch in transformer_options acts only in the parts whose code looks it up."""
    if name != "transformer_options" or not isinstance(value, dict):
        return False
    nested = [value.get(kind) or {} for kind in _NESTED]
    options = {key: each for key, each in value.items() if key not in _DESCRIPTIVE and key not in _NESTED}
    return not any(first_used({key: each[key] for key in each if key in names}) for each in (options, *nested))


def _refined_checkpoint() -> str | None:
    """The one whose weights Neo's fast refiner has overwritten, which it does within a pass."""
    return getattr(sd_samplers_common, "ORIGINAL_CHECKPOINT", None)


def _patcher() -> Any:
    return _forge_object("unet")


def _forge_object(name: str) -> Any:
    return getattr(getattr(sd_models.model_data.sd_model, "forge_objects", None), name, None)
