"""The blocks of one transformer, on [batch, pixels, channels] tensors.

Each matrix product and each attention is marked as a kernel. What lies between them, a bias with the sum and the norm
or the activation that follow it, TensorRT fuses into one pass over the tensor.
"""

from __future__ import annotations

from collections.abc import Sequence

from ...graph import layers as nn
from ...graph.maps import Map
from ...graph.nodes import ATTENTION, FP8_PRODUCT, Dim, Graph, Shape
from ..architecture import Architecture, Layer
from ..features import PERTURBED
from . import fp8


class Transformer:
    def __init__(self, g: Graph, architecture: Architecture, layer: Layer, pixels: Dim) -> None:
        self.g, self.arch, self.layer, self.pixels = g, architecture, layer, pixels
        self.channels = layer.channels

    def project_in(self, x: Map) -> str:
        """The map becomes a sequence only behind the product, where that costs no pass of its own."""
        key = f"{self.layer.key}.proj_in"
        product = nn.product(self.g, x.value, x.shape[:-1], self.projection(key))
        return self.biased(self.g.op("Reshape", product, self.g.ints(0, -1, self.channels)), key)

    def project_out(self, h: str) -> str:
        key = f"{self.layer.key}.proj_out"
        return self.biased(self.product(h, self.projection(key)), key)

    def projection(self, key: str) -> str:
        """SD 1.x stores it as a 1x1 convolution."""
        window = () if self.layer.linear_projection else (1, 1)
        return self.g.weight(f"{key}.weight", self.channels, self.channels, *window)

    def block(self, h: str, key: str, context: str, image_prompts: Sequence[tuple[str, str]]) -> str:
        g, channels = self.g, self.channels

        def begin(h: str, norm: str) -> tuple[str, int]:
            return nn.layer_norm(g, h, f"{key}.{norm}", channels), len(g.nodes)

        def merge(h: str, attended: str, name: str, *inputs: str) -> str:
            result = self.product(attended, g.weight(f"{key}.{name}.to_out.0.weight", channels, channels))
            g.part(f"{key}.{name}", start, inputs, result)
            return g.keep(g.op("Add", self.biased(result, f"{key}.{name}.to_out.0"), h), self.shape())

        normed, start = begin(g.keep(h, self.shape()), "norm1")
        q, k, v = self.products(normed, key, fp8.SELF_ATTENTION, channels, channels)
        attended = self.attention(q, k, v)
        if key in self.arch.features.perturbed:
            attended = g.op("Where", g.op("Greater", PERTURBED, g.constant(0.5)), v, attended)
        h = merge(h, attended, "attn1", normed)

        normed, start = begin(h, "norm2")
        (q,) = self.products(normed, key, fp8.QUERIES, channels, channels)
        weights = (g.weight(f"{key}.attn2.to_{name}.weight", channels, self.arch.context_channels) for name in "kv")
        attended = self.attention(q, *(self.product(context, weight, Dim("tokens")) for weight in weights))
        for k, v in image_prompts:
            attended = g.op("Add", g.keep(attended, self.shape()), self.attention(q, k, v))
        h = merge(h, attended, "attn2", normed, context)

        normed, start = begin(h, "norm3")
        (result,) = self.products(self.geglu(normed, key), key, fp8.NARROWING, 4 * channels, channels)
        g.part(f"{key}.ff", start, (normed,), result)
        return g.op("Add", self.biased(result, f"{key}.ff.net.2"), h)

    def geglu(self, x: str, key: str) -> str:
        """Each half gets its bias after the split. Given a constant one before, TensorRT for RTX drops the gate's."""
        g, inner = self.g, 4 * self.channels
        (both,) = self.products(x, key, fp8.WIDENING, self.channels, 2 * inner)
        bias = g.op("Reshape", g.weight(f"{key}.ff.net.0.proj.bias", 2 * inner), g.ints(1, 1, -1))
        value, gate = (g.op("Add", *(nn.part(g, x, 2, start, inner) for x in (both, bias))) for start in (0, inner))
        return g.op("Mul", value, g.op("Gelu", gate))

    def products(self, x: str, block: str, group: Sequence[str], inputs: int, outputs: int) -> list[str]:
        """Of the layers that may run in FP8, and that share the input `x`. Without their biases."""
        g, keys = self.g, [f"{block}.{name}.weight" for name in group]
        if not self.arch.features.fp8:
            return [self.product(x, g.weight(key, outputs, inputs)) for key in keys]
        x = fp8.rounded(g, x, fp8.balance_key(block, group), inputs)
        g.keep(x, self.shape(inputs), fp8.stored_as(g.dtype))
        results = []
        for key in keys:
            weight = g.weight(key, outputs, inputs, dtype=fp8.stored_as(g.dtype))
            with g.kernel(FP8_PRODUCT):
                result = nn.matmul(g, fp8.widened(g, x), fp8.widened(g, weight))
            results.append(g.keep(result, self.shape(outputs)))
        return results

    def product(self, x: str, weight: str, length: Dim | None = None) -> str:
        return nn.product(self.g, x, self.shape(length=length)[:-1], weight)

    def attention(self, q: str, k: str, v: str) -> str:
        with self.g.kernel(f"{ATTENTION} {self.layer.heads}"):
            result = nn.attention(self.g, q, k, v, self.channels, self.layer.heads)
        return self.g.keep(result, self.shape())

    def biased(self, x: str, key: str) -> str:
        return self.g.op("Add", x, self.g.weight(f"{key}.bias", self.channels))

    def shape(self, channels: int | None = None, length: Dim | None = None) -> Shape:
        return (Dim("batch"), length or self.pixels, channels or self.channels)
