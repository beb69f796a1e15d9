"""The layers that work on feature maps, which are always channels-last.

That is the order in which convolutions are fastest and transformers work, so a cut costs no change of layout.
A convolution is a kernel by itself. Its bias is added by the piece that reads its result.
"""

from __future__ import annotations

from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import NamedTuple

from . import layers as nn
from .nodes import CONVOLUTION, GROUP_NORM, Dim, Graph, Shape

BATCH = Dim("batch")


@dataclass(frozen=True)
class Map:
    """A feature map, `level` halvings below the latent. `times` and `plus` are those of a `Dim`."""

    value: str
    channels: int
    level: int
    times: int = 1
    plus: int = 0
    dtype: str | None = None  # where it is not the graph's

    @property
    def shape(self) -> Shape:
        height, width = (Dim(side, self.level, self.times, self.plus) for side in ("height", "width"))
        return (BATCH, height, width, self.channels)

    @property
    def torch_shape(self) -> Shape:
        batch, height, width, channels = self.shape
        return (batch, channels, height, width)

    def holding(self, value: str) -> Map:
        return replace(self, value=value)


def enter(g: Graph, name: str, channels: int, level: int, dtype: str | None = None) -> Map:
    """Declares an input in PyTorch's layout."""
    x = Map(name, channels, level, dtype=dtype)
    return x.holding(nn.channels_last(g, g.input(name, x.torch_shape, dtype)))


def leave(g: Graph, name: str, x: Map) -> None:
    """Declares an output in PyTorch's layout."""
    g.output(name, nn.channels_first(g, x.value), x.torch_shape, x.dtype)


def finish(g: Graph, x: Map) -> Map:
    """Ends a piece with this map."""
    return x.holding(g.cut(x.value, x.shape, x.dtype))


def cast(g: Graph, x: Map, dtype: str | None) -> Map:
    return x if dtype == x.dtype else replace(x, value=g.cast(x.value, dtype or g.dtype), dtype=dtype)


def add(g: Graph, x: Map, other: str) -> Map:
    return x.holding(g.op("Add", x.value, other))


def scale(g: Graph, x: Map, factor: float) -> Map:
    return x.holding(g.op("Mul", x.value, g.constant(factor, x.dtype)))


def biased(g: Graph, x: Map, key: str, factor: float = 1) -> Map:
    bias = g.weight(f"{key}.bias", x.channels)
    bias = g.cast(bias, x.dtype) if x.dtype else bias
    return add(g, x, bias if factor == 1 else g.op("Mul", bias, g.constant(factor, x.dtype)))


def joined(g: Graph, x: Map, other: Map) -> Map:
    return Map(g.op("Concat", x.value, other.value, axis=3), x.channels + other.channels, x.level)


def pointwise(g: Graph, x: Map, key: str, channels: int) -> Map:
    """A 1x1 convolution without its bias, as the matrix product that it is."""
    weight = g.weight(f"{key}.weight", channels, x.channels, 1, 1)
    return replace(x, value=nn.product(g, x.value, x.shape[:-1], weight), channels=channels)


def conv(g: Graph, x: Map, key: str, channels: int, stride: int = 1, circular: bool = False) -> Map:
    """A 3x3 convolution without its bias. It pads the map by one pixel, unless that is `padded` already."""
    if circular:
        x = padded(g, x, 1, 1, "wrap")
    weight, border = g.weight(f"{key}.weight", channels, x.channels, 3, 3), 0 if x.plus else 1
    g.keep(x.value, x.shape)
    with g.kernel(f"{CONVOLUTION} {stride} {border}"):
        geometry = {"kernel_shape": [3, 3], "pads": [border] * 4, "strides": [stride] * 2}
        h = nn.channels_last(g, g.op("Conv", nn.channels_first(g, x.value), weight, **geometry))
    result = Map(h, channels, x.level + stride - 1, x.times)
    return result.holding(g.keep(h, result.shape))


def padded(g: Graph, x: Map, before: int, after: int, mode: str) -> Map:
    value = g.op("Pad", x.value, g.ints(0, before, before, 0, 0, after, after, 0), mode=mode)
    return replace(x, value=value, plus=before + after)


def doubled(g: Graph, x: Map) -> Map:
    """Repeats each pixel twice in both directions."""
    nearest = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    value = g.op("Resize", x.value, "", g.constant([1, 2, 2, 1], "float32"), **nearest)
    return Map(value, x.channels, x.level, times=2) if x.level > 0 else Map(value, x.channels, x.level - 1)


def trimmed(g: Graph, x: Map, like: Map) -> Map:
    sides = g.op("Slice", g.op("Shape", like.value), g.ints(1), g.ints(3))
    return Map(g.op("Slice", x.value, g.ints(0, 0), sides, g.ints(1, 2)), x.channels, like.level)


class Offset(NamedTuple):
    """What is added to a map before its norm, which spares a pass."""

    row: str | None = None  # a value for each row and channel
    layers: tuple[str, ...] = ()  # their biases are added, times the norm's scale


NO_OFFSET = Offset()


def group_norm(
    g: Graph,
    x: Map,
    key: str,
    groups: int,
    epsilon: float,
    offset: Offset = NO_OFFSET,
    silu: bool = True,
    scale: float = 1,
) -> Map:
    """In fp32. TensorRT's own is slow at a dynamic shape, and at a fixed one it ignores the epsilon.

    That of an fp32 map is no kernel, but two pieces. In one, TensorRT works out the factors again for each pixel.
    """
    g.keep(x.value, x.shape, x.dtype)
    with nullcontext() if x.dtype else g.kernel(f"{GROUP_NORM} {groups} {epsilon} {silu:d} {scale}"):
        h = g.cast(x.value, "float32")
        terms = _norm_terms(g, x.holding(h), key, groups, epsilon, _summed(g, offset, x.channels, scale))
        factor, shift = (g.keep(term, (BATCH, 1, 1, x.channels), "float32") for term in terms)
        if x.dtype:
            g.end_piece()
        h = g.op("Add", g.op("Mul", g.cast(x.value, "float32"), factor), shift)
        h = nn.silu(g, h) if silu else h
        h = g.cast(h if scale == 1 else g.op("Mul", h, g.constant(scale, "float32")), g.dtype)
    return replace(x, value=g.keep(h, x.shape), dtype=None)


def rms_norm_silu(g: Graph, x: Map, key: str, epsilon: float, offset: Offset = NO_OFFSET, scale: float = 1) -> Map:
    """Over each pixel's channels, in fp32. `epsilon` is the least length that a pixel counts with."""
    h = g.cast(x.value, "float32")
    if total := _summed(g, offset, x.channels, scale):
        h = g.op("Add", h, total)
    square = g.op("ReduceMean", g.op("Mul", h, h), g.ints(3))
    root = g.op("Sqrt", g.op("Max", square, g.constant(epsilon**2 / x.channels, "float32")))
    gain = g.cast(g.weight(f"{key}.weight", x.channels), "float32")
    h = nn.silu(g, g.op("Mul", g.op("Div", h, root), gain))
    h = g.cast(h if scale == 1 else g.op("Mul", h, g.constant(scale, "float32")), g.dtype)
    return replace(x, value=h, dtype=None)


def _summed(g: Graph, offset: Offset, channels: int, scale: float) -> str | None:
    total = offset.row and g.op("Unsqueeze", g.cast(offset.row, "float32"), g.ints(1, 2))
    for key in offset.layers:
        bias = g.op("Reshape", g.cast(g.weight(f"{key}.bias", channels), "float32"), g.ints(1, 1, 1, -1))
        bias = bias if scale == 1 else g.op("Mul", bias, g.constant(scale, "float32"))
        total = g.op("Add", total, bias) if total else bias
    return total


def _norm_terms(g: Graph, x: Map, key: str, groups: int, epsilon: float, offset: str | None) -> list[str]:
    """Each channel's factor and shift."""
    width = x.channels // groups

    def mean(h: str) -> str:  # rows first: one reduction over all pixels would leave most of the GPU idle
        rows = g.op("Reshape", g.op("ReduceMean", h, g.ints(2)), g.ints(0, -1, groups, width))
        return g.op("ReduceMean", rows, g.ints(1, 3))

    def by_group(leaf: str) -> str:
        return g.op("Reshape", g.cast(g.weight(f"{key}.{leaf}", x.channels), "float32"), g.ints(1, 1, groups, -1))

    h = g.op("Add", x.value, offset) if offset else x.value
    centre = mean(h)
    variance = g.op("Relu", g.op("Sub", mean(g.op("Mul", h, h)), g.op("Mul", centre, centre)))
    factor = g.op("Div", by_group("weight"), g.op("Sqrt", g.op("Add", variance, g.constant(epsilon, "float32"))))
    if offset:
        centre = g.op("Sub", centre, g.op("Reshape", offset, g.ints(0, 1, groups, width)))
    shift = g.op("Sub", by_group("bias"), g.op("Mul", factor, centre))
    return [g.op("Reshape", term, g.ints(0, 1, 1, x.channels)) for term in (factor, shift)]
