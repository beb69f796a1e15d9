"""FreeU (Si et al., arXiv:2309.11497) on channels-last maps. It works in fp32, since it sums over whole maps.

Each strength is [batch, 1, 1, 1], and 0 leaves the map as it is.
"""

from __future__ import annotations

import math

from ...graph.nodes import Graph


def boost(g: Graph, x: str, channels: int, evenly: str, by_brightness: str) -> str:
    """Scales the first half of the channels: evenly in FreeU's first version, by each pixel's mean in its second."""
    x = g.cast(x, "float32")
    mean = g.op("ReduceMean", x, g.ints(3))
    above = g.op("Sub", mean, g.op("ReduceMin", mean, g.ints(1, 2)))
    span = g.op("Max", g.op("ReduceMax", above, g.ints(1, 2)), g.constant(1e-20, "float32"))
    gain = g.op("Add", evenly, g.op("Mul", by_brightness, g.op("Div", above, span)))
    first_half = g.constant([[[[index < channels // 2 for index in range(channels)]]]], "float32")
    return g.cast(g.op("Add", x, g.op("Mul", x, g.op("Mul", gain, first_half))), g.dtype)


def filter_skip(g: Graph, x: str, strength: str) -> str:
    """Scales the frequencies 0 and -1 of both axes. TensorRT has no DFT, so each is projected out by itself."""
    x = g.cast(x, "float32")
    (rows, has_rows), (columns, has_columns) = _angles(g, x, 1), _angles(g, x, 2)
    diagonal = g.op("Add", rows, columns), g.op("Mul", has_rows, has_columns)
    low = g.op("ReduceMean", x, g.ints(1, 2))
    for angles, exists in ((rows, has_rows), (columns, has_columns), diagonal):
        for function in ("Cos", "Sin"):
            wave = g.op("Mul", g.op(function, angles), exists)
            low = g.op("Add", low, g.op("Mul", g.op("ReduceMean", g.op("Mul", x, wave), g.ints(1, 2)), wave))
    return g.cast(g.op("Add", x, g.op("Mul", low, strength)), g.dtype)


def _angles(g: Graph, x: str, axis: int) -> tuple[str, str]:
    """One turn along the axis, and 0 or 1 for whether that is a frequency of its own: at a length of 1 it is not."""
    length = g.op("Gather", g.op("Shape", x), g.constant(axis, "int64"))
    steps = g.cast(g.op("Range", g.constant(0, "int64"), length, g.constant(1, "int64")), "float32")
    steps = g.op("Reshape", steps, g.ints(*(-1 if each == axis else 1 for each in range(4))))
    one, last = g.constant(1, "float32"), g.op("ReduceMax", steps, g.ints(axis))
    turns = g.op("Div", steps, g.op("Add", last, one))
    return g.op("Mul", turns, g.constant(2 * math.pi, "float32")), g.op("Min", last, one)
