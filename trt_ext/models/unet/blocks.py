"""The blocks that a UNet and a ControlNet are made of, with their weights under the LDM checkpoint keys."""

from __future__ import annotations

from ...graph import layers as nn
from ...graph import maps
from ...graph.maps import BATCH, Map
from ...graph.nodes import Dim, Graph
from ..architecture import Architecture, Block, Layer
from .naming import GUIDANCE
from .transformer import Transformer

TASK = "task"  # a Union ControlNet's vector for the kinds of control in use


class Blocks:
    """Starts a graph with the inputs that both networks take, and the time embedding."""

    def __init__(self, architecture: Architecture, g: Graph) -> None:
        self.arch, self.g = architecture, g
        g.input("sample", Map("", architecture.in_channels, 0).torch_shape)
        timesteps = g.input("timesteps", (BATCH,), "float32")
        if architecture.context_channels:
            self.context = g.input("encoder_hidden_states", (BATCH, Dim("tokens"), architecture.context_channels))
        self.embedding = self.embed(timesteps)
        self.image_prompts: dict[str, list[tuple[str, str]]] = {}  # keys and values, by transformer block

    def embed(self, timesteps: str) -> str:
        arch, g = self.arch, self.g

        def linear(x: str, key: str, channels: int) -> str:
            x = nn.product(g, x, (BATCH,), g.weight(f"{key}.weight", arch.time_channels, channels))
            return g.op("Add", x, g.weight(f"{key}.bias", arch.time_channels))

        def mlp(x: str, key: str, channels: int) -> str:
            return linear(nn.silu(g, linear(x, f"{key}.0", channels)), f"{key}.2", arch.time_channels)

        time = nn.sinusoids(g, timesteps, arch.base_channels)
        if arch.guidance_channels:
            g.keep(time, (BATCH, arch.base_channels))
            guidance = g.input("timestep_cond", (BATCH, arch.guidance_channels))
            weight = g.weight(GUIDANCE, arch.base_channels, arch.guidance_channels)
            time = g.op("Add", time, nn.product(g, guidance, (BATCH,), weight))
        embedding = mlp(time, "time_embed", arch.base_channels)
        if arch.y_channels:
            y = g.input("y", (BATCH, arch.y_channels))
            g.keep(embedding, (BATCH, arch.time_channels))
            embedding = g.op("Add", embedding, mlp(y, "label_emb.0", arch.y_channels))
        if arch.is_union:
            embedding = g.op("Add", embedding, g.input(TASK, (BATCH, arch.time_channels)))
        return g.cut(nn.silu(g, embedding), (BATCH, arch.time_channels))  # every user starts with this SiLU

    def first_conv(self) -> Map:
        x, key = Map(nn.channels_last(self.g, "sample"), self.arch.in_channels, 0), "input_blocks.0.0"
        return maps.biased(self.g, self.conv(x, key, self.arch.base_channels), key)

    def block(self, block: Block, x: Map, skips: list[Map], joining: Map | None = None) -> Map:
        """Each layer is a part; `parts.py` says what its inputs are. An output block begins by `joining` its skip."""
        x = maps.finish(self.g, maps.joined(self.g, x, joining)) if joining else x
        others: tuple[str, ...]
        for layer in block:
            start, inputs = len(self.g.nodes), (x.value,)
            if layer.kind == "res":
                x, others = self.res(layer, x), (self.embedding,)
            elif layer.kind == "transformer":
                x, others = self.transformer(layer, x), (self.context,) if layer.depth else ()
            elif layer.kind == "down":
                x, others = self.down(layer, x), ()
            else:
                x, others = self.up(layer, x, like=skips[-1]), (skips[-1].value,)
            self.g.part(layer.key, start, inputs + others, x.value)
        return x

    def res(self, layer: Layer, x: Map) -> Map:
        g, key, channels = self.g, layer.key, layer.channels
        h = self.conv(self.norm_silu(x, f"{key}.in_layers.0"), f"{key}.in_layers.2", channels)
        h = self.norm_silu(h, f"{key}.out_layers.0", self.time_and_bias(key, channels))
        h = self.conv(h, f"{key}.out_layers.3", channels)
        if channels != x.channels:
            x = maps.biased(g, maps.pointwise(g, x, f"{key}.skip_connection", channels), f"{key}.skip_connection")
        return maps.finish(g, maps.add(g, maps.biased(g, h, f"{key}.out_layers.3"), x.value))

    def time_and_bias(self, key: str, channels: int) -> maps.Offset:
        """What a residual block adds to its first convolution."""
        weight = self.g.weight(f"{key}.emb_layers.1.weight", channels, self.arch.time_channels)
        row = nn.product(self.g, self.embedding, (BATCH,), weight)
        return maps.Offset(row, (f"{key}.emb_layers.1", f"{key}.in_layers.2"))

    def transformer(self, layer: Layer, x: Map) -> Map:
        g, transformer = self.g, Transformer(self.g, self.arch, layer, Dim("pixels", x.level))
        h = transformer.project_in(maps.group_norm(g, x, f"{layer.key}.norm", self.arch.groups, 1e-6, silu=False))
        for index in range(layer.depth):
            key = f"{layer.key}.transformer_blocks.{index}"
            h = transformer.block(h, key, self.context, self.image_prompts.get(key, ()))
        h = g.op("Reshape", transformer.project_out(h), g.op("Shape", x.value))
        return maps.finish(g, maps.add(g, x, h))

    def down(self, layer: Layer, x: Map) -> Map:
        key = f"{layer.key}.op"
        return maps.finish(self.g, maps.biased(self.g, self.conv(x, key, x.channels, stride=2), key))

    def up(self, layer: Layer, x: Map, like: Map) -> Map:
        """Grows to the size of the next skip, which is one short of double where that size is odd."""
        g, key = self.g, f"{layer.key}.conv"
        if self.arch.trims_after_conv:
            x = maps.trimmed(g, self.conv(maps.doubled(g, x), key, x.channels), like)
        else:
            x = self.conv(maps.trimmed(g, maps.doubled(g, x), like), key, x.channels)
        return maps.finish(g, maps.biased(g, x, key))

    def conv(self, x: Map, key: str, channels: int, stride: int = 1) -> Map:
        return maps.conv(self.g, x, key, channels, stride, self.arch.features.circular)

    def norm_silu(self, x: Map, key: str, offset: maps.Offset = maps.NO_OFFSET) -> Map:
        return maps.group_norm(self.g, x, key, self.arch.groups, self.arch.epsilon, offset)
