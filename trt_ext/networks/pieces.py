"""Cuts a graph into pieces, and finds those that are the same but for their weights.

TensorRT's build time grows with the square of a graph's length, so each distinct piece is built
once, as a small graph, and run wherever it occurs.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import pairwise

from .graph import Graph, Node


def cut(graph: Graph) -> Iterator[tuple[Graph, dict[str, str]]]:
    """Each piece in running order, with the whole graph's name for each of its inputs, weights and outputs.

    A piece numbers its values by itself, so pieces of the same form are equal, name for name.
    """
    weights = set(graph.weights)
    for start, end in pairwise([0, *graph.cuts]):
        yield _piece(graph, graph.nodes[start:end], weights)


def _piece(whole: Graph, nodes: Sequence[Node], weights: set[str]) -> tuple[Graph, dict[str, str]]:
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
        if node.output in whole.types:
            piece.outputs.append(local[node.output])
            piece.types[local[node.output]] = whole.types[node.output]
    return piece, {inner: outer for outer, inner in local.items() if inner in piece.types}
