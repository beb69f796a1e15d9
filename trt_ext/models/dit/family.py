"""What describes a family of diffusion transformers: its pieces, each host's blocks, and its files."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from inspect import signature
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from ...errors import ModelError
from ...graph.nodes import Graph
from ..architecture import Dit
from ..live import Aside, Live
from .pieces import Piece, graph_of, rounding, rounding_name
from .rotations import HEAD

if TYPE_CHECKING:
    from torch import Tensor


class Ops(Protocol):
    """What a block is computed with. A path names a module within the host's block.

    Tokens are [batch, length, channels] and vectors [batch, 1, channels]. Either may have one row for the whole batch.
    """

    block: Any

    def layer(self, path: str, x: Tensor) -> Tensor:
        """A linear layer that is too small or too sensitive for FP8."""

    def products(self, x: Tensor, *paths: str) -> list[Tensor]:
        """Large linear layers that share an input."""

    def piece(self, name: str, *operands: Tensor, out: Tensor | None = None) -> Tensor: ...

    def norm(self, path: str, channels: int, is_stored: bool = True) -> tuple[Tensor, Tensor]:
        """An RMS norm's gain and epsilon, as vectors. Krea does not store the gain itself, but the gain less 1."""

    def attend(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor: ...

    def silu(self, x: Tensor) -> Tensor: ...

    def gelu(self, x: Tensor, approximate: str) -> Tensor: ...


@dataclass(frozen=True, eq=False)
class Block:
    """One of a host's classes of block, and how we compute it."""

    name: str
    # It gets the `Ops`, then those arguments of the host's forward that it names. It changes none of them.
    compute: Callable[..., Any]
    streams: tuple[str, ...]  # the arguments that the block adds to, in the order of its results
    layers: tuple[str, ...]  # The paths of the linear layers, which are called.
    norms: tuple[str, ...]  # The paths of the RMS norms, which are read.
    classes: tuple[str, ...]  # The names of its own class, and of those of all other modules in it.
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)  # by class, where a module has them
    processor: str = ""  # the class of diffusers' attention processors
    work: float = 1  # beside that of the family's other blocks
    norm_class: str = "RMSNorm"
    own_weights: int = 0  # The block itself holds so many, which `compute` reads.

    @cached_property
    def arguments(self) -> list[str]:
        return list(signature(self.compute).parameters)[1:]


class Layout(NamedTuple):
    """A family as one host builds and saves it."""

    is_diffusers: bool
    blocks: Mapping[str, Block]  # by the name of their list
    sizes: Callable[[Any], tuple[int, int, int]]  # the network's width, that of its MLPs, and that of a head
    # Patterns for keys that its files have, less their prefix. The first three begin with those sizes.
    tensors: tuple[str, ...]
    mlp_halves: int = 1  # The second of those begins with so many times the MLP's width.


@dataclass(frozen=True, eq=False)
class Family:
    name: str
    title: str
    layouts: Mapping[str, Layout]  # by the name of the network's class
    pieces: Callable[[Dit], dict[str, Piece]]
    product_widths: Callable[[Dit], set[int]]  # the channels that its large products read

    def all_pieces(self, design: Dit) -> dict[str, Piece]:
        widths = sorted(self.product_widths(design)) if design.features.fp8 else ()
        return self.pieces(design) | {rounding_name(channels): rounding(channels) for channels in widths}

    def graph(self, design: Dit, dtype: str) -> Graph:
        return graph_of(self.all_pieces(design), "bfloat16" if design.features.bf16 and dtype == "float16" else dtype)

    def claims(self, network: object) -> bool:
        """Other families share the hosts' classes, and differ in their heads or their blocks' layers."""
        try:
            self.recognise(network)
        except ModelError:
            return False
        return True

    def recognise(self, network: Any, aside: Aside | None = None) -> Live[Dit]:
        """It reads no weight. Raises `ModelError`."""
        try:
            layout = self.layouts[type(network).__name__]
            width, hidden, head = layout.sizes(network)
        except (AttributeError, LookupError, TypeError):
            raise ModelError(f"It is no {self.title} that we know.") from None
        return Live(self.design(layout, width, hidden, head), {})

    def design(self, layout: Layout, width: int, hidden: int, head: int) -> Dit:
        """Raises `ModelError`. Whole heads keep each token's address aligned as TensorRT needs it."""
        if head != HEAD or width % HEAD or hidden % HEAD:
            raise ModelError(f"It has heads of {head}, in {width} and {hidden} channels, and {self.title} has {HEAD}.")
        return Dit(self.name, width, hidden, layout.is_diffusers)

    def blocks(self, network: Any) -> Iterator[tuple[str, Block, Any]]:
        """Each block's name, kind and module."""
        for name, kind in self.layouts[type(network).__name__].blocks.items():
            yield from ((f"{name}.{index}", kind, module) for index, module in enumerate(getattr(network, name)))


def outputs_of(layer: Any) -> int:
    """A GGUF layer has only its weight to tell by, and a 4-bit one only that weight's state."""
    if hasattr(layer, "out_features"):
        return int(layer.out_features)
    return int((getattr(layer.weight, "quant_state", None) or layer.weight).shape[0])


def host_function(block: Any, name: str) -> Callable[..., Any]:
    """A function that the block's own forward calls. The WebUIs each keep fp16 finite in a way of their own."""
    return type(block).forward.__globals__[name]
