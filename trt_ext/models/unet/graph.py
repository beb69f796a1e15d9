"""The Stable Diffusion UNet as a graph, in forward order."""

from __future__ import annotations

from ...graph import layers as nn
from ...graph import maps
from ...graph.maps import BATCH, Map
from ...graph.nodes import Graph
from .. import features
from ..architecture import Architecture
from . import freeu
from .blocks import Blocks


def unet_graph(architecture: Architecture, dtype: str) -> Graph:
    """sample, timesteps, encoder_hidden_states, perhaps y and timestep_cond, and its features' inputs -> latent."""
    return _UNet(architecture, Graph(dtype)).forward()


def deep_features_join(architecture: Architecture) -> str:
    """The first weight behind the deep features. A cached step runs two input blocks and two output blocks."""
    return f"{architecture.decoder[-2][0].key}.in_layers.0.weight"


class _UNet(Blocks):
    def forward(self) -> Graph:
        arch, g = self.arch, self.g
        self.unpack_image_prompts()
        if arch.features.perturbed:
            g.input(features.PERTURBED, (BATCH, 1, 1))
        strengths = self.unpack_freeu()
        x = self.steer(maps.finish(g, self.first_conv()), features.encoder_residual(0))
        skips = [x]
        for block in arch.encoder:
            x = self.steer(self.block(block, x, skips), features.encoder_residual(len(skips)))
            skips.append(x)
        x = self.steer(self.block(arch.middle, x, skips), features.MIDDLE_RESIDUAL)
        for index, block in enumerate(arch.decoder):
            skip = self.add_residual(skips.pop(), features.skip_residual(len(skips)))
            if index in strengths:
                x, skip = self.freeu(x, skip, strengths[index])
            x = self.block(block, x, skips, joining=skip)
        x = self.conv(self.norm_silu(x, "out.0"), "out.2", arch.out_channels)
        maps.leave(g, "latent", maps.biased(g, x, "out.2"))
        return g

    def add_residual(self, x: Map, name: str) -> Map:
        if name not in self.arch.features.residuals:
            return x
        return maps.add(self.g, x, maps.enter(self.g, name, x.channels, x.level).value)

    def steer(self, x: Map, name: str) -> Map:
        """Adds a residual in a piece of its own, since more than the next piece may use the sum."""
        steered = self.add_residual(x, name)
        return x if steered is x else maps.finish(self.g, steered)

    def freeu(self, x: Map, skip: Map, strengths: str) -> tuple[Map, Map]:
        g = self.g
        evenly, by_brightness, of_skip = (nn.part(g, strengths, 3, index, 1) for index in range(3))
        boosted = g.keep(freeu.boost(g, x.value, x.channels, evenly, by_brightness), x.shape)
        filtered = g.cut(freeu.filter_skip(g, skip.value, of_skip), skip.shape)
        return x.holding(boosted), skip.holding(filtered)

    def unpack_freeu(self) -> dict[int, str]:
        """By output block. Taking one input apart here lets the pieces that use the parts be equal."""
        g, joins = self.g, self.arch.features.freeu
        if not joins:
            return {}
        packed = g.op("Unsqueeze", g.input(features.FREEU, (BATCH, len(joins), 3), "float32"), g.ints(1))
        shape = (BATCH, 1, 1, 3)
        parts = {join: g.keep(nn.part(g, packed, 2, index, 1), shape, "float32") for index, join in enumerate(joins)}
        g.end_piece()
        return parts

    def unpack_image_prompts(self) -> None:
        g, blocks = self.g, self.arch.transformer_blocks
        for index, tokens in enumerate(self.arch.features.image_tokens):
            packed, start = g.input(features.image_prompt(index), (BATCH, tokens, 2 * sum(blocks.values()))), 0
            for key, channels in blocks.items():
                parts = (nn.part(g, packed, 2, start + half * channels, channels) for half in range(2))
                keys, values = (g.keep(part, (BATCH, tokens, channels)) for part in parts)
                self.image_prompts.setdefault(key, []).append((keys, values))
                start += 2 * channels
            g.end_piece()
