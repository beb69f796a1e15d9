"""PyTorch's layers as ONNX nodes. Each reads its weights under `key`, in PyTorch's own layout."""

from __future__ import annotations

import math

import numpy as np

from .nodes import Graph

_HEADROOM = 64  # a power of two, so dividing by it is exact; fp16 then holds products up to 2.7e8


def channels_first(g: Graph, x: str) -> str:
    return g.op("Transpose", x, perm=[0, 3, 1, 2])


def channels_last(g: Graph, x: str) -> str:
    return g.op("Transpose", x, perm=[0, 2, 3, 1])


def silu(g: Graph, x: str) -> str:
    return g.op("Mul", x, g.op("Sigmoid", x))


def product(g: Graph, x: str, weight: str) -> str:
    return g.op("MatMul", x, g.op("Transpose", weight, perm=[1, 0]))


def linear(g: Graph, x: str, key: str, inputs: int, outputs: int) -> str:
    return g.op("Add", product(g, x, g.weight(f"{key}.weight", outputs, inputs)), g.weight(f"{key}.bias", outputs))


def pointwise(g: Graph, x: str, key: str, inputs: int, outputs: int) -> str:
    """A 1x1 convolution of a channels-last tensor, as the matrix product that it is."""
    weight = g.op("Reshape", g.weight(f"{key}.weight", outputs, inputs, 1, 1), g.ints(outputs, inputs))
    return g.op("Add", product(g, x, weight), g.weight(f"{key}.bias", outputs))


def conv(
    g: Graph, x: str, key: str, inputs: int, outputs: int, size: int, stride: int, circular: bool, bias_scale: float = 1
) -> str:
    weight = g.weight(f"{key}.weight", outputs, inputs, size, size)
    bias, border = g.weight(f"{key}.bias", outputs), size // 2
    if bias_scale != 1:
        bias = g.op("Mul", bias, g.constant(bias_scale))
    if circular and border:
        x, border = g.op("Pad", x, g.ints(*[0, 0, border, border] * 2), mode="wrap"), 0
    return g.op("Conv", x, weight, bias, kernel_shape=[size] * 2, pads=[border] * 4, strides=[stride] * 2)


def part(g: Graph, x: str, axis: int, start: int, length: int) -> str:
    return g.op("Slice", x, g.ints(start), g.ints(start + length), g.ints(axis))


def double(g: Graph, x: str) -> str:
    """Repeats each pixel twice in both directions."""
    nearest = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return g.op("Resize", x, "", g.constant([1, 1, 2, 2], "float32"), **nearest)


def trim(g: Graph, x: str, height_and_width: str) -> str:
    return g.op("Slice", x, g.ints(0, 0), height_and_width, g.ints(2, 3))


def group_norm(g: Graph, x: str, key: str, channels: int, groups: int, epsilon: float) -> str:
    gain, bias = g.weight(f"{key}.weight", channels), g.weight(f"{key}.bias", channels)
    return g.op("GroupNormalization", x, gain, bias, num_groups=groups, epsilon=epsilon)


def group_norm_terms(g: Graph, x: str, key: str, channels: int, groups: int, epsilon: float) -> tuple[str, str]:
    """The factor and the shift, in fp32, that a group norm gives each channel of a channels-last map."""

    def mean(x: str) -> str:  # rows first: one reduction over all pixels would leave most of the GPU idle
        rows = g.op("Reshape", g.op("ReduceMean", x, g.ints(2)), g.ints(0, -1, groups, channels // groups))
        return g.op("ReduceMean", rows, g.ints(1, 3))

    def by_group(leaf: str) -> str:
        return g.op("Reshape", g.cast(g.weight(f"{key}.{leaf}", channels), "float32"), g.ints(1, 1, groups, -1))

    x = g.cast(x, "float32")
    centre = mean(x)
    variance = g.op("Relu", g.op("Sub", mean(g.op("Mul", x, x)), g.op("Mul", centre, centre)))
    factor = g.op("Div", by_group("weight"), g.op("Sqrt", g.op("Add", variance, g.constant(epsilon, "float32"))))
    shift = g.op("Sub", by_group("bias"), g.op("Mul", factor, centre))
    return g.op("Reshape", factor, g.ints(0, 1, 1, channels)), g.op("Reshape", shift, g.ints(0, 1, 1, channels))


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
