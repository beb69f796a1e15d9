"""The description of a network: all that its graph depends on, and nothing about its weights' values."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, fields, is_dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeVar

from .features import Features


@dataclass(frozen=True)
class Layer:
    """One entry of a block, such as `input_blocks.1.0`. The last three fields describe a transformer."""

    kind: Literal["res", "transformer", "down", "up"]
    key: str
    channels: int
    depth: int = 0
    heads: int = 0
    linear_projection: bool = False


Block = tuple[Layer, ...]


class _Described:
    @cached_property
    def id(self) -> str:
        """Equal for networks that one shared engine can serve."""
        return hashlib.sha256(json.dumps(_essentials(self), sort_keys=True).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Architecture(_Described):
    """A UNet or a ControlNet."""

    in_channels: int
    out_channels: int
    base_channels: int
    time_channels: int
    context_channels: int  # 0 for a ControlNet without attention
    y_channels: int  # 0 where the UNet takes no `y`
    encoder: tuple[Block, ...]  # input_blocks, less the first convolution
    middle: Block
    decoder: tuple[Block, ...]
    groups: int = 32
    epsilon: float = 1e-5
    # At an odd size the upsampled map is one too large. diffusers and the Forges trim it before the
    # convolution that follows, A1111 after it, which changes the last row and column.
    trims_after_conv: bool = False
    network: Literal["unet", "controlnet"] = "unet"  # a ControlNet has no decoder and no `out_channels`
    guidance_channels: int = 0  # of `timestep_cond`, through which an LCM is told the guidance scale
    is_union: bool = False  # such a ControlNet adds a vector for its task to the time embedding
    features: Features = Features()  # noqa: RUF009 (it is frozen)

    def __hash__(self) -> int:
        return hash(self.id)  # each call looks it up, and hashing every layer again takes long

    @property
    def layers(self) -> list[Layer]:
        return [layer for block in (*self.encoder, self.middle, *self.decoder) for layer in block]

    @cached_property
    def skips(self) -> list[tuple[int, int]]:
        """The channels of each input block's output, and how often its sides have been halved."""
        skips = [(self.base_channels, 0)]
        for block in self.encoder:
            skips.append((block[-1].channels, skips[-1][1] + sum(layer.kind == "down" for layer in block)))
        return skips

    @cached_property
    def transformer_blocks(self) -> dict[str, int]:
        """The channels of each, by key, in forward order."""
        return {
            f"{layer.key}.transformer_blocks.{index}": layer.channels
            for layer in self.layers
            for index in range(layer.depth)
        }


@dataclass(frozen=True)
class Vae(_Described):
    """One half of a VAE, less its middle."""

    network: Literal["vae-decoder", "vae-encoder"]
    in_channels: int
    out_channels: int
    widths: tuple[int, ...]  # from the picture's resolution down
    blocks: int  # at each resolution
    groups: int
    epsilon: float
    kind: Literal["sd", "wan"] = "sd"
    features: Features = Features()  # noqa: RUF009


@dataclass(frozen=True)
class Upscaler(_Described):
    kind: Literal["rrdb", "compact"]
    in_channels: int
    out_channels: int
    width: int
    blocks: int
    doublings: int
    unshuffles: int  # halvings of the tile before the first layer, which gets their pixels as channels
    network: Literal["upscaler"] = "upscaler"
    features: Features = Features()  # noqa: RUF009


@dataclass(frozen=True)
class Dit(_Described):
    """A diffusion transformer. Its engine holds no product, so its depth and its prompt make no difference."""

    network: str  # the family
    width: int
    hidden: int  # the channels within an MLP
    is_diffusers: bool = False  # It has Q, K and V as products of their own, where a WebUI may have one for all.
    features: Features = Features()  # noqa: RUF009


Design = Architecture | Vae | Upscaler | Dit
AnyDesign = TypeVar("AnyDesign", bound=Design)


def with_features(design: AnyDesign, features: Features) -> AnyDesign:
    return _replaced(design, features)


def trimming_after_conv(design: AnyDesign) -> AnyDesign:
    """The design as A1111 computes it. Only a UNet's decoder trims its maps."""
    return replace(design, trims_after_conv=True) if isinstance(design, Architecture) and design.decoder else design


def in_fp8(design: AnyDesign) -> AnyDesign:
    """With its other features kept."""
    return with_features(design, replace(design.features, fp8=True))


@lru_cache(maxsize=64)  # each call asks, and a new object would work out its id again
def _replaced(design: Design, features: Features) -> Any:
    return replace(design, features=features)


def _essentials(value: Any) -> Any:
    """Leaves out fields at their default, so that a field added later changes no stored id."""
    if is_dataclass(value):
        return {f.name: _essentials(item) for f in fields(value) if (item := getattr(value, f.name)) != f.default}
    return [_essentials(item) for item in value] if isinstance(value, tuple) else value
