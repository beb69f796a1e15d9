"""The description of a UNet: all that its graph depends on, and nothing about its weights' values."""

from __future__ import annotations

import hashlib
import json
from dataclasses import dataclass, fields, is_dataclass
from functools import cached_property
from typing import Any, Literal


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


@dataclass(frozen=True)
class Architecture:
    in_channels: int
    out_channels: int
    base_channels: int
    time_channels: int
    context_channels: int
    y_channels: int  # 0 where the UNet takes no `y`
    encoder: tuple[Block, ...]  # input_blocks, less the first convolution
    middle: Block
    decoder: tuple[Block, ...]
    groups: int = 32
    epsilon: float = 1e-5
    # At an odd size the upsampled map is one too large. diffusers and the Forges trim it before the
    # convolution that follows, A1111 after it, which changes the last row and column.
    trims_after_conv: bool = False

    @cached_property
    def id(self) -> str:
        """Equal for UNets that one shared engine can serve."""
        return hashlib.sha256(json.dumps(_essentials(self), sort_keys=True).encode()).hexdigest()[:16]

    @property
    def layers(self) -> list[Layer]:
        return [layer for block in (*self.encoder, self.middle, *self.decoder) for layer in block]


def _essentials(value: Any) -> Any:
    """Leaves out fields at their default, so that a field added later changes no stored id."""
    if is_dataclass(value):
        return {f.name: _essentials(item) for f in fields(value) if (item := getattr(value, f.name)) != f.default}
    return [_essentials(item) for item in value] if isinstance(value, tuple) else value
