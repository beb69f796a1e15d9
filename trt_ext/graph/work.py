"""Counts a graph's multiplications, nearly all of which lie in its kernels."""

from __future__ import annotations

from collections.abc import Iterator

from .nodes import ATTENTION, GROUP_NORM, Graph, Shape

Work = list[Shape]  # the sum of each shape's product


def work_of(graph: Graph) -> tuple[Work, dict[str, Work]]:
    """That of the whole graph, and that of each of its parts."""
    kernels = dict(_by_first_node(graph))
    parts = {key: [kernels[node] for node in part.nodes if node in kernels] for key, part in graph.parts.items()}
    return list(kernels.values()), parts


def _by_first_node(graph: Graph) -> Iterator[tuple[int, Shape]]:
    weights = set(graph.weights)
    for (start, end), kernel in graph.kernels.items():
        nodes = graph.nodes[start:end]
        result = graph.types[nodes[-1].output].shape
        operands = [name for node in nodes for name in node.inputs if name in graph.types]
        if kernel.startswith(ATTENTION):  # It has two products, each as long as its values.
            yield start, (*result, 2, graph.types[operands[-1]].shape[1])
        elif not kernel.startswith(GROUP_NORM):
            yield start, (*result, *graph.types[next(filter(weights.__contains__, operands))].shape[1:])
