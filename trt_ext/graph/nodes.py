"""A list of ONNX nodes under construction. `onnx_file` turns it into a model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

# The kinds of kernel. An attention's name goes on with its number of heads.
ATTENTION, PRODUCT, FP8_PRODUCT = "attention", "product", "fp8-product"


@dataclass(frozen=True)
class Dim:
    """A size that varies between calls: batch, tokens, or a map's height, width or pixels after some halvings."""

    axis: str
    halvings: int = 0  # below 0, doublings

    def __str__(self) -> str:
        if self.halvings < 0:
            return f"{self.axis}_x{2**-self.halvings}"
        return f"{self.axis}_{2**self.halvings}" if self.halvings else self.axis

    def size(self, axes: Mapping[str, int]) -> int:
        if self.axis == "pixels":
            return math.prod(Dim(side, self.halvings).size(axes) for side in ("height", "width"))
        return math.ceil(axes[self.axis] / 2**self.halvings)  # a stride-2 convolution rounds up


Shape = tuple[int | Dim, ...]


class TensorType(NamedTuple):
    dtype: str
    shape: Shape

    def sizes(self, axes: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(dim.size(axes) if isinstance(dim, Dim) else dim for dim in self.shape)


class Node(NamedTuple):
    op: str
    inputs: tuple[str, ...]
    output: str
    attributes: dict[str, Any]


@dataclass
class Graph:
    """Values are plain names. `types` has those that enter or leave the graph, or may cross a cut."""

    dtype: str
    nodes: list[Node] = field(default_factory=list)
    inputs: list[str] = field(default_factory=list)
    weights: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    types: dict[str, TensorType] = field(default_factory=dict)
    constants: dict[str, np.ndarray] = field(default_factory=dict)
    cuts: list[int] = field(default_factory=list)
    kernels: dict[tuple[int, int], str] = field(default_factory=dict)  # by their spans of nodes

    def input(self, name: str, shape: Shape, dtype: str | None = None) -> str:
        self.inputs.append(name)
        self.types[name] = TensorType(dtype or self.dtype, shape)
        return name

    def weight(self, key: str, *shape: int, dtype: str | None = None) -> str:
        self.weights.append(key)
        self.types[key] = TensorType(dtype or self.dtype, shape)
        return key

    def constant(self, value: Any, dtype: str | None = None) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants[name] = np.asarray(value, dtype or self.dtype)
        return name

    def ints(self, *values: int) -> str:
        return self.constant(values, "int64")

    def op(self, op: str, *inputs: str, **attributes: Any) -> str:
        self.nodes.append(Node(op, inputs, f"value_{len(self.nodes)}", attributes))
        return self.nodes[-1].output

    def cast(self, value: str, dtype: str) -> str:
        return self.op("Cast", value, to=dtype)

    def keep(self, value: str, shape: Shape, dtype: str | None = None) -> str:
        """Lets later pieces use `value`. They cannot see the others that are made in this one."""
        self.types[value] = TensorType(dtype or self.dtype, shape)
        return value

    def end_piece(self) -> None:
        self.cuts.append(len(self.nodes))

    def cut(self, value: str, shape: Shape) -> str:
        """Keeps `value`, and ends the piece."""
        self.keep(value, shape)
        self.end_piece()
        return value

    @contextmanager
    def kernel(self, name: str) -> Iterator[None]:
        """Marks nodes that can be a piece of their own. All values that are in use across them must be kept."""
        start = len(self.nodes)
        yield
        self.kernels[start, len(self.nodes)] = name

    def output(self, name: str, value: str, shape: Shape) -> None:
        self.nodes.append(Node("Identity", (value,), name, {}))
        self.outputs.append(self.cut(name, shape))
