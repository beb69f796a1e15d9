"""The ESRGAN family, under spandrel's names: RRDBNet and the compact Real-ESRGAN."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from itertools import count, takewhile
from typing import Any

from ..errors import ModelError
from ..graph import layers as nn
from ..graph import maps
from ..graph.maps import Map
from ..graph.nodes import Graph
from .architecture import Upscaler
from .interface import interface, require_exactly
from .live import Aside, Expected, Live, convolutions

_SLOPE = 0.2  # of RRDBNet's leaky ReLU
_PIXELS = -3  # the level of a picture
_GROWTH = 32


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
    tile = maps.finish(g, maps.enter(g, "sample", upscaler.in_channels, _PIXELS + upscaler.unshuffles))
    (_rrdbnet if upscaler.kind == "rrdb" else _compact)(g, upscaler, tile)
    return g


def _rrdbnet(g: Graph, upscaler: Upscaler, tile: Map) -> None:
    width = upscaler.width

    def leaky_conv(x: Map, key: str, channels: int) -> Map:
        x = _conv(g, x, key, channels)
        return x.holding(g.op("LeakyRelu", x.value, alpha=_SLOPE))

    def blend(h: Map, shortcut: Map) -> Map:
        return maps.add(g, maps.scale(g, h, 0.2), shortcut.value)

    def dense(x: Map, key: str) -> Map:
        h = x
        for index in range(4):
            h = maps.joined(g, h, leaky_conv(h, f"{key}.conv{index + 1}.0", _GROWTH))
        return blend(_conv(g, h, f"{key}.conv5.0", width), x)

    x = first = maps.finish(g, _conv(g, tile, "model.0", width))
    for block in range(upscaler.blocks):
        h = x
        for index in (1, 2, 3):
            h = dense(h, f"model.1.sub.{block}.RDB{index}")
        x = maps.finish(g, blend(h, x))
    x = maps.add(g, _conv(g, x, f"model.1.sub.{upscaler.blocks}", width), first.value)
    for index in range(upscaler.doublings):
        x = leaky_conv(maps.doubled(g, x), f"model.{3 + 3 * index}", width)
    x = leaky_conv(x, f"model.{2 + 3 * upscaler.doublings}", width)
    maps.leave(g, "result", _conv(g, x, f"model.{4 + 3 * upscaler.doublings}", upscaler.out_channels))


def _compact(g: Graph, upscaler: Upscaler, tile: Map) -> None:
    x, scale = tile, 2**upscaler.doublings
    for index in range(upscaler.blocks):
        x = _conv(g, x, f"body.{2 * index}", upscaler.width)
        x = x.holding(g.op("PRelu", x.value, g.weight(f"body.{2 * index + 1}.weight", x.channels)))
    h = nn.channels_first(g, _conv(g, x, f"body.{2 * upscaler.blocks}", tile.channels * scale**2).value)
    for _ in range(upscaler.doublings):
        tile = maps.doubled(g, tile)
    h = g.op("DepthToSpace", h, blocksize=scale, mode="CRD") if scale > 1 else h
    g.output("result", g.op("Add", h, nn.channels_first(g, tile.value)), tile.torch_shape)


def _conv(g: Graph, x: Map, key: str, channels: int) -> Map:
    return maps.biased(g, maps.conv(g, x, key, channels), key)
