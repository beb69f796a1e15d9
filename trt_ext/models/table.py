"""The graph of any architecture."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from ..graph.nodes import Graph, TensorType
from .architecture import Design
from .controlnet import controlnet_graph
from .unet.graph import unet_graph
from .upscaler import upscaler_graph
from .vae import decoder_graph, encoder_graph

_WRITERS: dict[str, Callable[[Any, str], Graph]] = {
    "unet": unet_graph,
    "controlnet": controlnet_graph,
    "vae-decoder": decoder_graph,
    "vae-encoder": encoder_graph,
    "upscaler": upscaler_graph,
}


def graph_of(architecture: Design, dtype: str) -> Graph:
    return _WRITERS[architecture.network](architecture, dtype)


class Interface(NamedTuple):
    inputs: dict[str, TensorType]
    weights: dict[str, TensorType]


@lru_cache(maxsize=32)
def interface_of(architecture: Design) -> Interface:
    graph = graph_of(architecture, "float16")
    return Interface(*({name: graph.types[name] for name in names} for names in (graph.inputs, graph.weights)))
