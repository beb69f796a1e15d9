"""The ESRGAN family, under spandrel's names: RRDBNet and the compact Real-ESRGAN."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import count, takewhile
from typing import Any

from ..errors import ModelError
from ..graph import layers as nn
from ..graph.maps import Map, finish
from ..graph.nodes import Graph
from .architecture import Upscaler
from .interface import interface, require_exactly
from .live import Aside, Expected, Live, convolutions

_SLOPE = 0.2  # of RRDBNet's leaky ReLU
_PIXELS = -3  # the level of a picture
_GROWTH = 32
_CONVS_IN_A_PIECE = 8


def recognise(module: Any, aside: Aside) -> Live[Upscaler]:
    shapes = {name: tuple(weight.shape) for name, weight in module.named_parameters()}
    upscaler = _describe(shapes, getattr(module, "shuffle_factor", None) or 1)
    require_exactly(upscaler_graph, upscaler, shapes)
    return Live(upscaler, {name: name for name in shapes})


def expected(live: Live[Upscaler], modules: Mapping[str, Any]) -> Iterator[Expected]:
    yield from convolutions(live, interface(upscaler_graph, live.architecture).weights)
    usual: dict[str, Any] = {
        "LeakyReLU": {"negative_slope": _SLOPE},
        "Upsample": {"mode": "nearest", "scale_factor": 2},
    }
    yield from (Expected(name, usual.get(type(module).__name__, {})) for name, module in modules.items())


def unshuffled(module: Any, upscaler: Upscaler, tile: Any) -> Any:
    from torch import pixel_unshuffle  # a build needs no torch

    return pixel_unshuffle(tile, 2**upscaler.unshuffles)


def _describe(shapes: Mapping[str, tuple[int, ...]], unshuffle: int) -> Upscaler:
    def run_of(key: str, start: int, step: int) -> int:
        return len(list(takewhile(lambda index: key.format(index) in shapes, count(start, step))))

    if blocks := run_of("model.1.sub.{}.RDB1.conv1.0.weight", 0, 1):
        (width, inputs, *_), doublings = shapes["model.0.weight"], run_of("model.{}.weight", 3, 3)
        if final := shapes.get(f"model.{4 + 3 * doublings}.weight"):
            return Upscaler("rrdb", inputs, final[0], width, blocks, doublings, int(math.log2(unshuffle)))
    if (convs := run_of("body.{}.weight", 0, 2)) > 1:
        (width, inputs, *_), (last, *_) = shapes["body.0.weight"], shapes[f"body.{2 * convs - 2}.weight"]
        for doublings in range(4):
            if last == inputs * 4**doublings:
                return Upscaler("compact", inputs, inputs, width, convs - 1, doublings, 0)
    raise ModelError("Only RRDBNet and the compact Real-ESRGAN are, at a scale of 1, 2, 4 or 8.")


def upscaler_graph(upscaler: Upscaler, dtype: str) -> Graph:
    """A tile, after any pixel unshuffle -> the larger tile."""
    g = Graph(dtype)
    tile = Map("sample", upscaler.in_channels, _PIXELS + upscaler.unshuffles)
    g.input(tile.value, tile.torch_shape)
    h = (_rrdbnet if upscaler.kind == "rrdb" else _compact)(g, upscaler, tile)
    g.output("result", h, Map(h, upscaler.out_channels, tile.level - upscaler.doublings).torch_shape)
    return g


def _rrdbnet(g: Graph, upscaler: Upscaler, tile: Map) -> str:
    width = upscaler.width

    def leaky_conv(h: str, key: str, inputs: int, outputs: int) -> str:
        return g.op("LeakyRelu", _conv(g, h, key, inputs, outputs), alpha=_SLOPE)

    def blend(h: str, shortcut: str) -> str:
        return g.op("Add", g.op("Mul", h, g.constant(0.2)), shortcut)

    def dense(x: str, key: str) -> str:
        h = x
        for index in range(4):
            grown = leaky_conv(h, f"{key}.conv{index + 1}.0", width + index * _GROWTH, _GROWTH)
            h = g.op("Concat", h, grown, axis=1)
        return blend(_conv(g, h, f"{key}.conv5.0", width + 4 * _GROWTH, width), x)

    x = first = finish(g, _conv(g, tile.value, "model.0", tile.channels, width), width, tile.level)
    for block in range(upscaler.blocks):
        h = shortcut = nn.channels_first(g, x.value)
        for index in (1, 2, 3):
            h = dense(h, f"model.1.sub.{block}.RDB{index}")
        x = finish(g, blend(h, shortcut), width, x.level)
    h = _conv(g, nn.channels_first(g, x.value), f"model.1.sub.{upscaler.blocks}", width, width)
    h = g.op("Add", nn.channels_first(g, first.value), h)
    for index in range(upscaler.doublings):
        h = leaky_conv(nn.double(g, h), f"model.{3 + 3 * index}", width, width)
    h = leaky_conv(h, f"model.{2 + 3 * upscaler.doublings}", width, width)
    return _conv(g, h, f"model.{4 + 3 * upscaler.doublings}", width, upscaler.out_channels)


def _compact(g: Graph, upscaler: Upscaler, tile: Map) -> str:
    h, channels, scale = tile.value, tile.channels, 2**upscaler.doublings
    for index in range(upscaler.blocks):
        h, channels = _conv(g, h, f"body.{2 * index}", channels, upscaler.width), upscaler.width
        slopes = g.op("Reshape", g.weight(f"body.{2 * index + 1}.weight", channels), g.ints(1, -1, 1, 1))
        h = g.op("PRelu", h, slopes)
        if index % _CONVS_IN_A_PIECE == 0:
            h = nn.channels_first(g, finish(g, h, channels, tile.level).value)
    h, base = _conv(g, h, f"body.{2 * upscaler.blocks}", channels, tile.channels * scale**2), tile.value
    for _ in range(upscaler.doublings):
        base = nn.double(g, base)
    return g.op("Add", g.op("DepthToSpace", h, blocksize=scale, mode="CRD") if scale > 1 else h, base)


def _conv(g: Graph, h: str, key: str, inputs: int, outputs: int) -> str:
    return nn.conv(g, h, key, inputs, outputs, 3, 1, circular=False)
