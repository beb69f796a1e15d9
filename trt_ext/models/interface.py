"""The tensors that a network's graph takes, and the work that it does."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from ..errors import ModelError
from ..graph.nodes import Graph, TensorType
from ..graph.work import Work, work_of
from .architecture import Design

Writer = Callable[[Any, str], Graph]  # writes a design's graph in the given type


class Interface(NamedTuple):
    inputs: dict[str, TensorType]
    weights: dict[str, TensorType]
    work: Work
    work_of_parts: dict[str, Work]

    def shares(self, axes: Mapping[str, int]) -> dict[str, float]:
        """Each part's share of all multiplications, at these sizes."""

        def count(work: Work) -> int:
            return sum(math.prod(TensorType("", shape).sizes(axes)) for shape in work)

        total = count(self.work)
        return {key: count(work) / total for key, work in self.work_of_parts.items()}


@lru_cache(maxsize=32)
def interface(write: Writer, design: Design) -> Interface:
    graph = write(design, "float16")
    inputs, weights = ({name: graph.types[name] for name in names} for names in (graph.inputs, graph.weights))
    return Interface(inputs, weights, *work_of(graph))


def require_exactly(write: Writer, design: Design, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raises `ModelError` unless the graph uses all of these weights and no others."""
    wanted = {key: shape for key, (_, shape) in interface(write, design).weights.items()}
    if odd := [key for key in {**wanted, **shapes} if wanted.get(key) != shapes.get(key)]:
        raise ModelError(f"It differs from the networks that we know, at {odd[0]}.")
