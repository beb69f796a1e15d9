"""The graph of any architecture."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from .architecture import Architecture
from .controlnet import controlnet_graph
from .graph import Graph, TensorType
from .unet import unet_graph

_WRITERS = {"unet": unet_graph, "controlnet": controlnet_graph}


def graph_of(architecture: Architecture, dtype: str) -> Graph:
    return _WRITERS[architecture.network](architecture, dtype)


class Interface(NamedTuple):
    inputs: dict[str, TensorType]
    weights: dict[str, TensorType]


@lru_cache(maxsize=32)
def interface_of(architecture: Architecture) -> Interface:
    graph = graph_of(architecture, "float16")
    return Interface(*({name: graph.types[name] for name in names} for names in (graph.inputs, graph.weights)))
