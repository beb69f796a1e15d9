"""PyTorch's layers as ONNX nodes. Each reads its weights under `key`, in PyTorch's own layout."""

from __future__ import annotations

import math

import numpy as np

from .nodes import PRODUCT, Graph, Shape

_HEADROOM = 64  # a power of two, so dividing by it is exact; fp16 then holds products up to 2.7e8


def channels_first(g: Graph, x: str) -> str:
    return g.op("Transpose", x, perm=[0, 3, 1, 2])


def channels_last(g: Graph, x: str) -> str:
    return g.op("Transpose", x, perm=[0, 2, 3, 1])


def silu(g: Graph, x: str) -> str:
    return g.op("Mul", x, g.op("Sigmoid", x))


def matmul(g: Graph, x: str, weight: str) -> str:
    return g.op("MatMul", x, g.op("Transpose", weight, perm=[1, 0]))


def product(g: Graph, x: str, rows: Shape, weight: str) -> str:
    """A linear layer or a 1x1 convolution without its bias, as a kernel. `rows` are the axes before the channels."""
    outputs, inputs, *window = g.types[weight].sizes({})
    g.keep(x, (*rows, inputs))
    with g.kernel(PRODUCT):
        result = matmul(g, x, g.op("Reshape", weight, g.ints(outputs, inputs)) if window else weight)
    return g.keep(result, (*rows, outputs))


def part(g: Graph, x: str, axis: int, start: int, length: int) -> str:
    return g.op("Slice", x, g.ints(start), g.ints(start + length), g.ints(axis))


def layer_norm(g: Graph, x: str, key: str, channels: int) -> str:
    gain, bias = g.weight(f"{key}.weight", channels), g.weight(f"{key}.bias", channels)
    return g.op("LayerNormalization", x, gain, bias, axis=-1, epsilon=1e-5)


def sinusoids(g: Graph, timesteps: str, channels: int) -> str:
    """[batch] -> [batch, channels]. In fp32: fp16 cannot tell timestep 999 from 998.8."""
    half = channels // 2
    frequencies = np.exp(-math.log(10000) * np.arange(half, dtype=np.float32) / half)
    angles = g.op("Mul", g.op("Unsqueeze", timesteps, g.ints(1)), g.constant(frequencies[None], "float32"))
    return g.cast(g.op("Concat", g.op("Cos", angles), g.op("Sin", angles), axis=1), g.dtype)


def attention(g: Graph, q: str, k: str, v: str, channels: int, heads: int) -> str:
    """Softmax attention over [batch, length, channels] tensors, in a form that TensorRT fuses into one kernel.

    Large activations overflow an fp16 score. A fused kernel then gives a finite, wrong result unless
    it is told to accumulate in fp32; an unfused one gives NaN unless the operands are shrunk first.
    """
    size = channels // heads

    def by_head(x: str, *order: int) -> str:
        return g.op("Transpose", g.op("Reshape", x, g.ints(0, 0, heads, size)), perm=list(order))

    shrink = g.constant(1 / _HEADROOM)
    q, k = g.op("Mul", by_head(q, 0, 2, 1, 3), shrink), g.op("Mul", by_head(k, 0, 2, 3, 1), shrink)
    scores = g.op("Mul", g.cast(_wide_product(g, q, k), "float32"), g.constant(_HEADROOM**2 / size**0.5, "float32"))
    x = _wide_product(g, g.cast(g.op("Softmax", scores, axis=-1), g.dtype), by_head(v, 0, 2, 1, 3))
    return g.op("Reshape", g.op("Transpose", x, perm=[0, 2, 1, 3]), g.ints(0, 0, channels))


def _wide_product(g: Graph, a: str, b: str) -> str:
    """TensorRT reads exactly these three casts as "accumulate in fp32". Without the last, it does not fuse."""
    return g.cast(g.op("MatMul", g.cast(a, "float32"), g.cast(b, "float32")), g.dtype)
