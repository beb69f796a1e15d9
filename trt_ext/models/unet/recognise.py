"""Reads a UNet's or ControlNet's architecture off the shapes of its tensors."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import count, takewhile
from typing import NamedTuple

from ...errors import ModelError
from ..architecture import Architecture, Block, Design, Dit, Layer
from ..controlnet import controlnet_graph
from ..interface import Interface, interface
from .graph import unet_graph
from .naming import GUIDANCE

Shapes = Mapping[str, tuple[int, ...]]

SUPPORTED = "Give a Stable Diffusion 1.x, 2.x or SDXL checkpoint."


class _Family(NamedTuple):
    name: str
    heads: Callable[[int], int]  # of a transformer with so many channels


# By the width of the first convolution and of the prompt. Pruning and fine-tuning change neither.
_FAMILIES = {
    (320, 768): _Family("sd1", lambda channels: 8),
    (320, 1024): _Family("sd2", lambda channels: channels // 64),
    (320, 2048): _Family("sdxl", lambda channels: channels // 64),
    (320, 0): _Family("sdxl", lambda channels: 0),  # its small ControlNets
    (384, 1280): _Family("sdxl-refiner", lambda channels: channels // 64),
}


@dataclass(frozen=True)
class Settings:
    """What shapes cannot tell, from a config or a live module. `heads` is by transformer key."""

    heads: Mapping[str, int]
    groups: int = 32
    epsilon: float = 1e-5


def family(architecture: Design) -> str:
    if isinstance(architecture, Dit):
        return architecture.network
    if not isinstance(architecture, Architecture):
        return architecture.network.partition("-")[0]
    known = _FAMILIES.get((architecture.base_channels, architecture.context_channels))
    return known.name if known else "unet"


def recognise(shapes: Shapes, settings: Settings | None = None) -> Architecture:
    """The architecture whose graph uses exactly these tensors, given under their LDM keys."""
    architecture = _Reader(shapes, settings).architecture()
    if architecture.network == "unet":
        _check_levels(architecture)
    if architecture.groups < 1 or architecture.base_channels % architecture.groups:
        raise _unknown(f"its {architecture.base_channels} channels do not divide into {architecture.groups} groups")
    weights = interface_of(architecture).weights
    for key, (_, shape) in weights.items():
        if key not in shapes:
            raise _incomplete(key)
        if shapes[key] != shape:
            raise _unknown(f"its tensor {key} has shape {shapes[key]} where {shape} fits the rest")
    if extra := sorted(shapes.keys() - weights.keys()):
        if architecture.network == "controlnet":
            raise ModelError(f"It has tensors that we would ignore, such as {extra[0]}, as a Control-LoRA has.")
        raise _unknown(f"it has {len(extra)} tensors that we would ignore, such as {extra[0]}")
    return architecture


def interface_of(architecture: Architecture) -> Interface:
    return interface(unet_graph if architecture.network == "unet" else controlnet_graph, architecture)


def _unknown(why: str) -> ModelError:
    return ModelError(f"This UNet is not one that we can run: {why}. {SUPPORTED}")


def _incomplete(key: str) -> ModelError:
    return ModelError(f"This UNet lacks the tensor {key}: it is incomplete, or of an unknown kind. {SUPPORTED}")


def _check_levels(architecture: Architecture) -> None:
    """Each decoder block must meet a skip of its own resolution."""
    skips = [level for _, level in architecture.skips]
    level, met = skips[-1], []
    for block in architecture.decoder:
        met.append(level)
        level -= sum(layer.kind == "up" for layer in block)
    misplaced = any(layer.kind == "up" and not layer.key.startswith("output") for layer in architecture.layers)
    if met != skips[::-1] or level or misplaced:
        raise _unknown(f"its {len(met)} output blocks do not mirror its {len(skips)} input blocks")


class _Reader:
    def __init__(self, shapes: Shapes, settings: Settings | None) -> None:
        self.shapes, self.settings = shapes, settings
        self.base = self.size("input_blocks.0.0.weight", 0)
        prompt_key = next((key for key in shapes if key.endswith(".attn2.to_k.weight")), None)
        self.is_controlnet = "middle_block_out.0.weight" in shapes and "out.2.weight" not in shapes
        if prompt_key is None and not self.is_controlnet:
            raise _unknown("it has no attention to a prompt")
        self.context = self.size(prompt_key, 1) if prompt_key else 0

    def size(self, key: str, axis: int) -> int:
        if len(self.shapes.get(key, ())) <= axis:
            raise _incomplete(key)
        return self.shapes[key][axis]

    def architecture(self) -> Architecture:
        settings = self.settings or Settings({})
        return Architecture(
            in_channels=self.size("input_blocks.0.0.weight", 1),
            out_channels=0 if self.is_controlnet else self.size("out.2.weight", 0),
            base_channels=self.base,
            time_channels=self.size("time_embed.0.weight", 0),
            context_channels=self.context,
            y_channels=self.size("label_emb.0.0.weight", 1) if "label_emb.0.0.weight" in self.shapes else 0,
            encoder=tuple(takewhile(bool, (self.block(f"input_blocks.{index}") for index in count(1)))),
            middle=self.block("middle_block"),
            decoder=tuple(takewhile(bool, (self.block(f"output_blocks.{index}") for index in count()))),
            groups=settings.groups,
            epsilon=settings.epsilon,
            network="controlnet" if self.is_controlnet else "unet",
            guidance_channels=self.size(GUIDANCE, 1) if GUIDANCE in self.shapes else 0,
        )

    def block(self, key: str) -> Block:
        layers: list[Layer] = []
        while layer := self.layer(f"{key}.{len(layers)}"):
            layers.append(layer)
        return tuple(layers)

    def layer(self, key: str) -> Layer | None:
        if (weight := f"{key}.in_layers.2.weight") in self.shapes:
            return Layer("res", key, self.size(weight, 0))
        if (weight := f"{key}.op.weight") in self.shapes:
            return Layer("down", key, self.size(weight, 0))
        if (weight := f"{key}.conv.weight") in self.shapes:
            return Layer("up", key, self.size(weight, 0))
        if (weight := f"{key}.proj_in.weight") in self.shapes:
            channels = self.size(weight, 0)
            depth = next(n for n in count() if f"{key}.transformer_blocks.{n}.attn1.to_q.weight" not in self.shapes)
            heads = self.heads(key, channels) if depth else 0
            return Layer("transformer", key, channels, depth, heads, len(self.shapes[weight]) == 2)
        return None

    def heads(self, key: str, channels: int) -> int:
        if self.settings:
            heads = self.settings.heads.get(key, 0)
        elif known := _FAMILIES.get((self.base, self.context)):
            heads = known.heads(channels)
        else:
            raise ModelError(
                f"This UNet ({self.base} base channels, {self.context} prompt channels) is of no family that we "
                "know, and its tensors do not tell its attention heads. Give it as a diffusers folder, whose "
                "config.json does."
            )
        if heads < 1 or channels % heads:
            raise _unknown(f"the {channels} channels of {key} do not divide into {heads} attention heads")
        return heads
