"""The pieces that lie between a transformer's products. Each computes in fp32, and treats every token alike."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ...graph import layers as nn
from ...graph.nodes import RUN, Dim, Graph
from ..unet import fp8
from .rotations import HEAD, Rotation

LAYER_NORM_EPSILON = 1e-6
FP8_LARGEST = 448.0


class Operand(NamedTuple):
    channels: int
    dtype: str | None = None  # where it is not that in which the host computes
    is_vector: bool = False  # It has one value for all tokens.


class HeadNorm(NamedTuple):
    """What `head_norm` computes, for the kernel of ours that does the same."""

    start: int
    rotation: Rotation | None


class Piece(NamedTuple):
    write: Callable[..., str]  # gets the graph and the operands, all in fp32
    operands: tuple[Operand, ...]
    result: Operand
    head_norm: HeadNorm | None = None


def graph_of(pieces: Mapping[str, Piece], dtype: str) -> Graph:
    """The piece NAME reads NAME.0, NAME.1 and so on, and gives NAME."""
    g = Graph(dtype)
    for name, piece in pieces.items():
        operands = []
        for index, (channels, own, is_vector) in enumerate(piece.operands):
            value = g.input(f"{name}.{index}", (1 if is_vector else Dim(RUN), channels), own)
            operands.append(g.cast(value, "float32"))
        result, own = piece.write(g, *operands), piece.result.dtype or dtype
        if own == fp8.DTYPE:
            one, own = _number(g, 1), "float32" if dtype == "float32" else own  # NumPy has no FP8.
            result = g.op("QuantizeLinear", result, one, output_dtype=fp8.DTYPE)
            result = result if own == fp8.DTYPE else g.op("DequantizeLinear", result, one)
        else:
            result = g.cast(result, own)
        g.output(name, result, (Dim(RUN), piece.result.channels), own)
    return g


def vector(channels: int, dtype: str | None = None) -> Operand:
    return Operand(channels, dtype, is_vector=True)


EPSILON = vector(1, "float32")


def modulated_norm(width: int, stream: str | None = None) -> Piece:
    """x, shift, scale -> a layer norm of x, times 1 + scale, plus shift."""

    def write(g: Graph, x: str, shift: str, scale: str) -> str:
        plain = (g.constant(np.full(width, value), "float32") for value in (1, 0))
        x = g.op("LayerNormalization", x, *plain, axis=-1, epsilon=LAYER_NORM_EPSILON)
        return g.op("Add", g.op("Mul", x, g.op("Add", scale, _number(g, 1))), shift)

    return Piece(write, (Operand(width, stream), vector(width), vector(width)), Operand(width))


def gated_sum(width: int, stream: str | None = None) -> Piece:
    """x, y, gate -> x + y * gate."""

    def write(g: Graph, x: str, y: str, gate: str) -> str:
        return g.op("Add", x, g.op("Mul", y, gate))

    return Piece(write, (Operand(width, stream), Operand(width), vector(width)), Operand(width, stream))


def swiglu(hidden: int) -> Piece:
    return Piece(lambda g, a, b: g.op("Mul", nn.silu(g, a), b), (Operand(hidden),) * 2, Operand(hidden))


def head_norm(width: int, rotation: Rotation | None, source: int | None = None, start: int = 0) -> Piece:
    """h, gain, epsilon -> an RMS norm of each head. They begin at channel `start` of h, which has `source`.

    With a `rotation` it then rotates them, and also takes its tables.
    """

    def write(g: Graph, h: str, gain: str, epsilon: str, *tables: str) -> str:
        h = g.op("Reshape", nn.part(g, h, 1, start, width) if source else h, g.ints(0, width // HEAD, HEAD))
        h = g.op("Mul", rms_norm(g, h, epsilon), gain)
        if rotation:  # A Gather is faster than slicing and joining.
            own, other = (g.op("Unsqueeze", table, g.ints(1)) for table in rotation.factors(g, *tables))
            partners = g.op("Gather", h, g.ints(*(index ^ rotation.partner for index in range(HEAD))), axis=2)
            h = g.op("Add", g.op("Mul", h, own), g.op("Mul", partners, other))
        return g.op("Reshape", h, g.ints(0, width))

    tables = [Operand(channels, "float32") for channels in rotation.channels] if rotation else []
    operands = Operand(source or width), vector(HEAD), EPSILON, *tables
    return Piece(write, operands, Operand(width), HeadNorm(start if source else 0, rotation))


def rms_norm(g: Graph, x: str, epsilon: str) -> str:
    mean = g.op("ReduceMean", g.op("Mul", x, x), g.ints(-1))
    return g.op("Div", x, g.op("Sqrt", g.op("Add", mean, epsilon)))


def rounding(channels: int) -> Piece:
    """x, factor -> x * factor in FP8. With one factor for all channels, the kernel would be half as fast."""
    operands = Operand(channels), vector(channels, "float32")
    return Piece(lambda g, x, factor: g.op("Mul", x, factor), operands, Operand(channels, fp8.DTYPE))


def rounding_name(channels: int) -> str:
    return f"round {channels}"


def _number(g: Graph, value: float) -> str:
    return g.constant(value, "float32")
