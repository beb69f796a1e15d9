"""The description of a UNet: all that its graph depends on, and nothing about its weights' values."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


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

    @property
    def layers(self) -> list[Layer]:
        return [layer for block in (*self.encoder, self.middle, *self.decoder) for layer in block]
