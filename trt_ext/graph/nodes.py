"""A list of ONNX nodes under construction. `onnx_file` turns it into a model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

# The kinds of kernel. An attention's name goes on with its heads, a convolution's with its stride and padding, and a
# group norm's with its groups, epsilon, whether a SiLU follows, and its scale.
KERNELS = ("attention", "convolution", "product", "fp8-product", "group-norm")
ATTENTION, CONVOLUTION, PRODUCT, FP8_PRODUCT, GROUP_NORM = KERNELS
# The axis of a piece that treats every token alike, with its least, usual and greatest size. More take several runs.
RUN, RUN_SIZES = "run", (1, 4096, 32768)


@dataclass(frozen=True)
class Dim:
    """A size that varies between calls: batch, tokens, or a map's height, width or pixels after some halvings."""

    axis: str
    halvings: int = 0  # below 0, doublings
    times: int = 1  # An odd side that was halved is one longer than before once it is doubled.
    plus: int = 0  # padding

    def __str__(self) -> str:
        scale = f"_x{2**-self.halvings}" if self.halvings < 0 else f"_{2**self.halvings}" * bool(self.halvings)
        return f"{self.axis}{scale}{f'_times{self.times}' * (self.times > 1)}{f'_plus{self.plus}' * bool(self.plus)}"

    def size(self, axes: Mapping[str, int]) -> int:
        if self.axis == "pixels":
            return math.prod(Dim(side, self.halvings).size(axes) for side in ("height", "width"))
        halved = math.ceil(axes[self.axis] / 2**self.halvings)  # a stride-2 convolution rounds up
        return halved * self.times + self.plus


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


class Part(NamedTuple):
    """A stretch of the graph that one of the host's modules computes. It begins and ends between two pieces."""

    inputs: tuple[str, ...]
    output: str
    nodes: range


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
    parts: dict[str, Part] = field(default_factory=dict)  # by the key that their weights begin with

    def input(self, name: str, shape: Shape, dtype: str | None = None) -> str:
        self.inputs.append(name)
        self.types[name] = TensorType(dtype or self.dtype, shape)
        return name

    def weight(self, key: str, *shape: int, dtype: str | None = None) -> str:
        if key not in self.types:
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

    def cut(self, value: str, shape: Shape, dtype: str | None = None) -> str:
        """Keeps `value`, and ends the piece."""
        self.keep(value, shape, dtype)
        self.end_piece()
        return value

    @contextmanager
    def kernel(self, name: str) -> Iterator[None]:
        """Marks nodes that can be a piece of their own. All values that are in use across them must be kept."""
        start = len(self.nodes)
        yield
        self.kernels[start, len(self.nodes)] = name

    def part(self, key: str, start: int, inputs: tuple[str, ...], output: str) -> None:
        """Names the nodes from `start` up to now, so that they can also be run alone."""
        self.parts[key] = Part(inputs, output, range(start, len(self.nodes)))

    def output(self, name: str, value: str, shape: Shape, dtype: str | None = None) -> None:
        self.nodes.append(Node("Identity", (value,), name, {}))
        self.outputs.append(self.cut(name, shape, dtype))
