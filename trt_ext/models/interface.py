"""The tensors that a network's graph takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from ..errors import ModelError
from ..graph.nodes import Graph, TensorType
from .architecture import Design

Writer = Callable[[Any, str], Graph]  # writes a design's graph in the given type


class Interface(NamedTuple):
    inputs: dict[str, TensorType]
    weights: dict[str, TensorType]


@lru_cache(maxsize=32)
def interface(write: Writer, design: Design) -> Interface:
    graph = write(design, "float16")
    return Interface(*({name: graph.types[name] for name in names} for names in (graph.inputs, graph.weights)))


def require_exactly(write: Writer, design: Design, shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Raises `ModelError` unless the graph uses all of these weights and no others."""
    wanted = {key: shape for key, (_, shape) in interface(write, design).weights.items()}
    if odd := [key for key in {**wanted, **shapes} if wanted.get(key) != shapes.get(key)]:
        raise ModelError(f"It differs from the networks that we know, at {odd[0]}.")
