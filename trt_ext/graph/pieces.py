"""Cuts a graph into pieces, and finds those that are the same but for their weights.

TensorRT's build time grows with the square of a graph's length, so each distinct piece is built
once, as a small graph, and run wherever it occurs.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

from .nodes import KERNELS, Graph, Node


class Piece(NamedTuple):
    graph: Graph  # it numbers its values by itself, so pieces of the same form are equal, name for name
    names: dict[str, str]  # the whole graph's name for each of its inputs, weights and outputs
    kernel: str  # where it is nothing else


def cut(graph: Graph, apart: Collection[str] = KERNELS) -> Iterator[Piece]:
    """In running order. Each kernel of the kinds `apart` is a piece of its own."""
    kernels = {span: kernel for span, kernel in graph.kernels.items() if kernel.partition(" ")[0] in apart}
    last_read = {name: index for index, node in enumerate(graph.nodes) for name in node.inputs}
    weights = set(graph.weights)
    for start, end in pairwise(sorted({0, *graph.cuts, *(edge for span in kernels for edge in span)})):
        nodes = graph.nodes[start:end]
        leaving = {node.output for node in nodes if last_read.get(node.output, end) >= end}
        yield Piece(*_piece(graph, nodes, weights, leaving), kernels.get((start, end), ""))


def _piece(whole: Graph, nodes: Sequence[Node], weights: set[str], leaving: set[str]) -> tuple[Graph, dict[str, str]]:
    piece = Graph(whole.dtype)
    local: dict[str, str] = {"": ""}  # an empty name is an omitted operand

    def operand(name: str) -> str:
        if name not in local:
            if name in whole.constants:
                local[name] = piece.constant(whole.constants[name], whole.constants[name].dtype.name)
            else:
                role, group = ("weight", piece.weights) if name in weights else ("input", piece.inputs)
                local[name] = f"{role}_{len(group)}"
                group.append(local[name])
                piece.types[local[name]] = whole.types[name]
        return local[name]

    for node in nodes:
        local[node.output] = piece.op(node.op, *map(operand, node.inputs), **node.attributes)
        if node.output in leaving:
            piece.outputs.append(local[node.output])
            piece.types[local[node.output]] = whole.types[node.output]
    return piece, {inner: outer for outer, inner in local.items() if inner in piece.types}
