"""Feature maps, which are channels-last wherever a graph is cut.

That is the order in which TensorRT's convolutions and the transformers both work, so a cut costs no change of layout.
"""

from __future__ import annotations

from dataclasses import dataclass

from . import layers as nn
from .nodes import Dim, Graph, Shape

BATCH = Dim("batch")


@dataclass(frozen=True)
class Map:
    """A channels-last feature map, `level` halvings below the latent."""

    value: str
    channels: int
    level: int

    @property
    def shape(self) -> Shape:
        return (BATCH, Dim("height", self.level), Dim("width", self.level), self.channels)

    @property
    def torch_shape(self) -> Shape:
        batch, height, width, channels = self.shape
        return (batch, channels, height, width)


def finish(g: Graph, h: str, channels: int, level: int) -> Map:
    """Ends a piece with the channels-first map `h`."""
    x = Map(nn.channels_last(g, h), channels, level)
    g.cut(x.value, x.shape)
    return x
