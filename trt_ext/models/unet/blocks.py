"""The blocks that a UNet and a ControlNet are made of, with their weights under the LDM checkpoint keys."""

from __future__ import annotations

from dataclasses import replace

from ...graph import layers as nn
from ...graph.maps import BATCH, Map, finish
from ...graph.nodes import Dim, Graph
from ..architecture import Architecture, Block, Layer
from .transformer import Transformer


class Blocks:
    """Starts a graph with the inputs that both networks take, and the time embedding."""

    def __init__(self, architecture: Architecture, g: Graph) -> None:
        self.arch, self.g = architecture, g
        self.sample = g.input("sample", (BATCH, architecture.in_channels, Dim("height"), Dim("width")))
        timesteps = g.input("timesteps", (BATCH,), "float32")
        if architecture.context_channels:
            self.context = g.input("encoder_hidden_states", (BATCH, Dim("tokens"), architecture.context_channels))
        self.embedding = self.embed(timesteps)
        self.image_prompts: dict[str, list[tuple[str, str]]] = {}  # keys and values, by transformer block

    def embed(self, timesteps: str) -> str:
        arch, g = self.arch, self.g

        def mlp(x: str, key: str, channels: int) -> str:
            x = nn.silu(g, nn.linear(g, x, f"{key}.0", channels, arch.time_channels))
            return nn.linear(g, x, f"{key}.2", arch.time_channels, arch.time_channels)

        embedding = mlp(nn.sinusoids(g, timesteps, arch.base_channels), "time_embed", arch.base_channels)
        if arch.y_channels:
            y = g.input("y", (BATCH, arch.y_channels))
            embedding = g.op("Add", embedding, mlp(y, "label_emb.0", arch.y_channels))
        return g.cut(nn.silu(g, embedding), (BATCH, arch.time_channels))  # every user starts with this SiLU

    def block(self, block: Block, x: Map, skips: list[Map]) -> Map:
        for layer in block:
            if layer.kind == "res":
                x = self.res(layer, x)
            elif layer.kind == "transformer":
                x = self.transformer(layer, x)
            elif layer.kind == "down":
                x = self.down(layer, x)
            else:
                x = self.up(layer, x, like=skips[-1])
        return x

    def res(self, layer: Layer, x: Map) -> Map:
        g, key, channels = self.g, layer.key, layer.channels
        shortcut = nn.channels_first(g, x.value)
        h = self.norm_silu(shortcut, f"{key}.in_layers.0", x.channels)
        h = self.conv(h, f"{key}.in_layers.2", x.channels, channels)
        time = nn.linear(g, self.embedding, f"{key}.emb_layers.1", self.arch.time_channels, channels)
        h = g.op("Add", h, g.op("Unsqueeze", time, g.ints(2, 3)))
        h = self.conv(self.norm_silu(h, f"{key}.out_layers.0", channels), f"{key}.out_layers.3", channels, channels)
        if channels != x.channels:
            shortcut = self.conv(shortcut, f"{key}.skip_connection", x.channels, channels, size=1)
        return self.finish(g.op("Add", shortcut, h), channels, x.level)

    def transformer(self, layer: Layer, x: Map) -> Map:
        g, transformer = self.g, Transformer(self.g, self.arch, layer, Dim("pixels", x.level))
        h = nn.group_norm(g, nn.channels_first(g, x.value), f"{layer.key}.norm", x.channels, self.arch.groups, 1e-6)
        h = transformer.project(g.op("Reshape", nn.channels_last(g, h), g.ints(0, -1, x.channels)), "proj_in")
        for index in range(layer.depth):
            key = f"{layer.key}.transformer_blocks.{index}"
            h = transformer.block(h, key, self.context, self.image_prompts.get(key, ()))
        h = g.op("Reshape", transformer.project(h, "proj_out"), g.op("Shape", x.value))
        return replace(x, value=g.cut(g.op("Add", h, x.value), x.shape))

    def down(self, layer: Layer, x: Map) -> Map:
        h = self.conv(nn.channels_first(self.g, x.value), f"{layer.key}.op", x.channels, x.channels, stride=2)
        return self.finish(h, x.channels, x.level + 1)

    def up(self, layer: Layer, x: Map, like: Map) -> Map:
        """Grows to the size of the next skip, which is one short of double where that size is odd."""
        g, key = self.g, f"{layer.key}.conv"
        h = nn.double(g, nn.channels_first(g, x.value))
        size = g.op("Slice", g.op("Shape", like.value), g.ints(1), g.ints(3))
        if self.arch.trims_after_conv:
            h = nn.trim(g, self.conv(h, key, x.channels, x.channels), size)
        else:
            h = self.conv(nn.trim(g, h, size), key, x.channels, x.channels)
        return self.finish(h, x.channels, like.level)

    def conv(self, h: str, key: str, inputs: int, outputs: int, size: int = 3, stride: int = 1) -> str:
        return nn.conv(self.g, h, key, inputs, outputs, size, stride, self.arch.features.circular)

    def norm_silu(self, h: str, key: str, channels: int) -> str:
        return nn.silu(self.g, nn.group_norm(self.g, h, key, channels, self.arch.groups, self.arch.epsilon))

    def finish(self, h: str, channels: int, level: int) -> Map:
        return finish(self.g, h, channels, level)
