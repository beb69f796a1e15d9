"""The Stable Diffusion UNet as a graph, in forward order, with its weights under the LDM checkpoint keys.

Feature maps are channels-last wherever the graph is cut. That is the order in which TensorRT's
convolutions and the transformers both work, so a cut costs no change of layout.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

from . import layers as nn
from .architecture import Architecture, Block, Layer
from .graph import Dim, Graph, Shape

_BATCH = Dim("batch")


@dataclass(frozen=True)
class _Map:
    """A channels-last feature map, `level` halvings below the latent."""

    value: str
    channels: int
    level: int

    @property
    def shape(self) -> Shape:
        return (_BATCH, Dim("height", self.level), Dim("width", self.level), self.channels)


def unet_graph(architecture: Architecture, dtype: str) -> Graph:
    """sample, timesteps, encoder_hidden_states and perhaps y -> latent."""
    return _UNet(architecture, Graph(dtype)).forward()


class _UNet:
    def __init__(self, architecture: Architecture, g: Graph) -> None:
        self.arch, self.g = architecture, g
        self.sample = g.input("sample", (_BATCH, architecture.in_channels, Dim("height"), Dim("width")))
        timesteps = g.input("timesteps", (_BATCH,), "float32")
        self.context = g.input("encoder_hidden_states", (_BATCH, Dim("tokens"), architecture.context_channels))
        self.embedding = self.embed(timesteps)

    def forward(self) -> Graph:
        arch, g = self.arch, self.g
        h = nn.conv(g, self.sample, "input_blocks.0.0", arch.in_channels, arch.base_channels)
        x = self.finish(h, arch.base_channels, level=0)
        skips = [x]
        for block in arch.encoder:
            x = self.block(block, x, skips)
            skips.append(x)
        x = self.block(arch.middle, x, skips)
        for block in arch.decoder:
            skip = skips.pop()
            x = _Map(g.op("Concat", x.value, skip.value, axis=3), x.channels + skip.channels, x.level)
            x = self.block(block, x, skips)
        h = self.norm_silu(nn.channels_first(g, x.value), "out.0", x.channels)
        h = nn.conv(g, h, "out.2", x.channels, arch.out_channels)
        g.output("latent", h, (_BATCH, arch.out_channels, Dim("height"), Dim("width")))
        return g

    def embed(self, timesteps: str) -> str:
        arch, g = self.arch, self.g

        def mlp(x: str, key: str, channels: int) -> str:
            x = nn.silu(g, nn.linear(g, x, f"{key}.0", channels, arch.time_channels))
            return nn.linear(g, x, f"{key}.2", arch.time_channels, arch.time_channels)

        embedding = mlp(nn.sinusoids(g, timesteps, arch.base_channels), "time_embed", arch.base_channels)
        if arch.y_channels:
            y = g.input("y", (_BATCH, arch.y_channels))
            embedding = g.op("Add", embedding, mlp(y, "label_emb.0", arch.y_channels))
        return g.cut(nn.silu(g, embedding), (_BATCH, arch.time_channels))  # every user starts with this SiLU

    def block(self, block: Block, x: _Map, skips: list[_Map]) -> _Map:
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

    def res(self, layer: Layer, x: _Map) -> _Map:
        g, key, channels = self.g, layer.key, layer.channels
        shortcut = nn.channels_first(g, x.value)
        h = self.norm_silu(shortcut, f"{key}.in_layers.0", x.channels)
        h = nn.conv(g, h, f"{key}.in_layers.2", x.channels, channels)
        time = nn.linear(g, self.embedding, f"{key}.emb_layers.1", self.arch.time_channels, channels)
        h = g.op("Add", h, g.op("Unsqueeze", time, g.ints(2, 3)))
        h = nn.conv(g, self.norm_silu(h, f"{key}.out_layers.0", channels), f"{key}.out_layers.3", channels, channels)
        if channels != x.channels:
            shortcut = nn.conv(g, shortcut, f"{key}.skip_connection", x.channels, channels, size=1)
        return self.finish(g.op("Add", shortcut, h), channels, x.level)

    def transformer(self, layer: Layer, x: _Map) -> _Map:
        g, key, channels = self.g, layer.key, x.channels
        project = nn.linear if layer.linear_projection else nn.pointwise
        h = nn.group_norm(g, nn.channels_first(g, x.value), f"{key}.norm", channels, self.arch.groups, 1e-6)
        h = g.cut(project(g, nn.channels_last(g, h), f"{key}.proj_in", channels, channels), x.shape)
        for index in range(layer.depth):
            h = g.cut(self.transformer_block(h, f"{key}.transformer_blocks.{index}", channels, layer.heads), x.shape)
        h = g.op("Add", project(g, h, f"{key}.proj_out", channels, channels), x.value)
        return replace(x, value=g.cut(h, x.shape))

    def transformer_block(self, x: str, key: str, channels: int, heads: int) -> str:
        g = self.g

        def attend(name: str, queries: str, source: str, source_channels: int) -> str:
            q = nn.linear(g, queries, f"{name}.to_q", channels, channels, bias=False)
            k = nn.linear(g, source, f"{name}.to_k", source_channels, channels, bias=False)
            v = nn.linear(g, source, f"{name}.to_v", source_channels, channels, bias=False)
            return nn.linear(g, nn.attention(g, q, k, v, channels, heads), f"{name}.to_out.0", channels, channels)

        h = g.op("Reshape", x, g.ints(0, -1, channels))  # [batch, pixels, channels]
        normed = nn.layer_norm(g, h, f"{key}.norm1", channels)
        h = g.op("Add", attend(f"{key}.attn1", normed, normed, channels), h)
        normed = nn.layer_norm(g, h, f"{key}.norm2", channels)
        h = g.op("Add", attend(f"{key}.attn2", normed, self.context, self.arch.context_channels), h)
        normed = nn.layer_norm(g, h, f"{key}.norm3", channels)
        h = g.op("Add", self.feed_forward(normed, f"{key}.ff.net", channels), h)
        return g.op("Reshape", h, g.op("Shape", x))

    def feed_forward(self, x: str, key: str, channels: int) -> str:
        """Each half gets its bias after the split. Given a constant one before, TensorRT for RTX drops the gate's."""
        g, inner = self.g, 4 * channels
        both = nn.linear(g, x, f"{key}.0.proj", channels, 2 * inner, bias=False)
        bias = g.op("Reshape", g.weight(f"{key}.0.proj.bias", 2 * inner), g.ints(1, 1, -1))

        def half(x: str, start: int) -> str:
            return g.op("Slice", x, g.ints(start), g.ints(start + inner), g.ints(2))

        value, gate = (g.op("Add", half(both, start), half(bias, start)) for start in (0, inner))
        return nn.linear(g, g.op("Mul", value, g.op("Gelu", gate)), f"{key}.2", inner, channels)

    def down(self, layer: Layer, x: _Map) -> _Map:
        h = nn.conv(self.g, nn.channels_first(self.g, x.value), f"{layer.key}.op", x.channels, x.channels, stride=2)
        return self.finish(h, x.channels, x.level + 1)

    def up(self, layer: Layer, x: _Map, like: _Map) -> _Map:
        """Grows to the size of the next skip, which is one short of double where that size is odd."""
        g, key = self.g, f"{layer.key}.conv"
        h = nn.double(g, nn.channels_first(g, x.value))
        size = g.op("Slice", g.op("Shape", like.value), g.ints(1), g.ints(3))
        if self.arch.trims_after_conv:
            h = nn.trim(g, nn.conv(g, h, key, x.channels, x.channels), size)
        else:
            h = nn.conv(g, nn.trim(g, h, size), key, x.channels, x.channels)
        return self.finish(h, x.channels, like.level)

    def norm_silu(self, h: str, key: str, channels: int) -> str:
        return nn.silu(self.g, nn.group_norm(self.g, h, key, channels, self.arch.groups, self.arch.epsilon))

    def finish(self, h: str, channels: int, level: int) -> _Map:
        """Ends a piece with the channels-first map `h`."""
        x = _Map(nn.channels_last(self.g, h), channels, level)
        self.g.cut(x.value, x.shape)
        return x
