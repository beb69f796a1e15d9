"""A ControlNet as a graph: a UNet's encoder, with a 1x1 convolution on each skip and on the middle."""

from __future__ import annotations

import re

from ..graph import maps
from ..graph.maps import Map
from ..graph.nodes import Graph
from . import features
from .architecture import Architecture
from .unet.blocks import Blocks

GUIDE = "guide"  # the control picture after the hint block, which has many variants and stays with the host
_HINT_BLOCK = ("input_hint_block", "controlnet_cond_embedding")  # in LDM and in diffusers
_UNION = ("task_embedding", "transformer_layes", "spatial_ch_projs", "control_add_embedding", "control_type_proj")
ASIDE = re.compile("|".join((*_HINT_BLOCK, *_UNION)))


def controlnet_graph(architecture: Architecture, dtype: str) -> Graph:
    """A UNet's inputs, `guide` and perhaps `task` -> a residual for each skip, then the middle's."""
    return _ControlNet(architecture, Graph(dtype)).forward()


class _ControlNet(Blocks):
    def forward(self) -> Graph:
        arch, g = self.arch, self.g
        x = maps.finish(g, maps.add(g, self.first_conv(), maps.enter(g, GUIDE, arch.base_channels, 0).value))
        self.residual(features.skip_residual(0), x, "zero_convs.0.0")
        for index, block in enumerate(arch.encoder, start=1):
            x = self.block(block, x, [])
            self.residual(features.skip_residual(index), x, f"zero_convs.{index}.0")
        self.residual(features.MIDDLE_RESIDUAL, self.block(arch.middle, x, []), "middle_block_out.0")
        return g

    def residual(self, name: str, x: Map, key: str) -> None:
        maps.leave(self.g, name, maps.biased(self.g, maps.pointwise(self.g, x, key, x.channels), key))
