"""The kinds of network, one row each. Code outside this package asks a row, and never which network it has."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

from ..graph.nodes import Graph
from . import controlnet, upscaler, vae
from .architecture import Design
from .dit.anima import ANIMA
from .dit.family import Family
from .dit.flux import FLUX
from .dit.flux2 import FLUX2
from .dit.krea import KREA
from .dit.z_image import Z_IMAGE
from .interface import Interface, Writer, interface
from .live import Aside, Expected, Live
from .parts import Part
from .unet import live as unet_live
from .unet.graph import deep_features_join, unet_graph
from .unet.parts import parts_of

# It is part of an engine's id. Raise it with a change of the graphs that should replace the engines that users have.
REVISION = 4


class Axis(NamedTuple):
    """Where a call shows the size of one of an engine's axes."""

    input: str
    dim: int
    unit: int = 1  # the size is this many elements each; 8 for the pixels of a picture


class Division(NamedTuple):
    """How a network falls into parts, for running block by block."""

    parts: Callable[[Live[Any]], list[Part]]
    recognise: Callable[[Part, Any, Any, Aside], Live[Any]]  # gets the design and the part's module


@dataclass(frozen=True, eq=False)
class Model:
    name: str  # as engines' metadata has it
    title: str  # in the log
    reason: str  # the name of the `Why` for one that is of an unknown kind, or patched
    recognise: Callable[[Any, Aside], Live[Any]]  # gets a torch module; raises `ModelError`
    graph: Writer
    axes: Mapping[str, Axis]  # an axis that is left out has the size 1
    layers: Collection[str]  # the classes of torch.nn that it may hold
    expected: Callable[[Live[Any], Mapping[str, Any]], Iterable[Expected]]  # gets all modules, by name
    precisions: Collection[str] | None = None  # the types in which the host must compute; None allows any
    # In fp16, sound engines differ from PyTorch by about 0.01, and the wrong ones seen by 0.04 or more.
    tolerance: float = 0.02
    compares_pixels: bool = False  # the error is then the largest difference of a pixel, not the relative L2 norm
    aside: Aside = lambda name: False
    # These run the host's layers ahead of the graph and behind it. They get the module, its design and a map.
    before: Callable[[Any, Any, Any], Any] | None = None
    after: Callable[[Any, Any, Any], Any] | None = None
    is_sampled: bool = False  # it runs at each step of a sampler, so a little VRAM for copies pays off
    replays: bool = True  # as a CUDA graph; one long call a picture would only pay for the capture
    steers: bool = False  # its result is an input of the denoiser
    has_fp8: bool = False
    deep_features_join: Callable[[Any], str] | None = None  # for step caching; see `engines/shallow.py`
    division: Division | None = None
    family: Family | None = None  # of a diffusion transformer, which only ever runs block by block


def _map_axes(unit: int) -> dict[str, Axis]:
    return {"batch": Axis("sample", 0), "height": Axis("sample", 2, unit), "width": Axis("sample", 3, unit)}


_CONTAINERS = ("ModuleList", "Sequential")
_BLOCK_LAYERS = ("Conv2d", "Linear", "GroupNorm", "LayerNorm", "SiLU", "Dropout", "Identity", *_CONTAINERS)

UNET = Model(
    name="unet",
    title="the UNet",
    reason="MODIFIED",
    recognise=unet_live.recognise_module,
    graph=unet_graph,
    axes={**_map_axes(1), "tokens": Axis("encoder_hidden_states", 1)},
    layers=_BLOCK_LAYERS,
    expected=unet_live.expected,
    precisions=("float16",),
    is_sampled=True,
    has_fp8=True,
    deep_features_join=deep_features_join,
    division=Division(parts_of, unet_live.recognise_part),
)
CONTROLNET = replace(
    UNET,
    name="controlnet",
    title="a ControlNet model",
    reason="CONTROLNET",
    graph=controlnet.controlnet_graph,
    aside=controlnet.ASIDE.match,
    steers=True,
    has_fp8=False,
    deep_features_join=None,
)
VAE_DECODER = Model(
    name="vae-decoder",
    title="the VAE's decoder",
    reason="VAE",
    recognise=partial(vae.recognise, "vae-decoder"),
    graph=vae.decoder_graph,
    axes=_map_axes(1),
    layers=(*_BLOCK_LAYERS, *vae.LAYERS),
    expected=vae.expected,
    replays=False,
    aside=vae.ASIDE["vae-decoder"].match,
    before=vae.decoder_start,
)
VAE_ENCODER = replace(
    VAE_DECODER,
    name="vae-encoder",
    title="the VAE's encoder",
    recognise=partial(vae.recognise, "vae-encoder"),
    graph=vae.encoder_graph,
    axes=_map_axes(8),
    aside=vae.ASIDE["vae-encoder"].match,
    before=None,
    after=vae.encoder_end,
)
UPSCALER = Model(
    name="upscaler",
    title="an upscaler",
    reason="UPSCALER",
    recognise=upscaler.recognise,
    graph=upscaler.upscaler_graph,
    axes=_map_axes(8),
    layers=("Conv2d", "LeakyReLU", "PReLU", "PixelShuffle", "Upsample", *_CONTAINERS),
    expected=upscaler.expected,
    tolerance=2 / 255,
    compares_pixels=True,
    before=upscaler.unshuffled,
)


def _transformer(family: Family) -> Model:
    return Model(
        name=family.name,
        title=family.title,
        reason="MODIFIED",
        recognise=family.recognise,
        graph=family.graph,
        axes={},
        layers=(*_BLOCK_LAYERS, "GELU", "RMSNorm"),
        expected=lambda live, modules: (),
        precisions=("bfloat16", "float16"),
        is_sampled=True,
        has_fp8=True,
        family=family,
    )


FAMILIES = (ANIMA, FLUX, FLUX2, KREA, Z_IMAGE)
TRANSFORMERS = {family.name: _transformer(family) for family in FAMILIES}
MODELS = {model.name: model for model in (UNET, CONTROLNET, VAE_DECODER, VAE_ENCODER, UPSCALER)} | TRANSFORMERS


def denoiser_for(module: object) -> Model | None:
    """The row for a WebUI's denoiser, or None for a family that we leave alone. It reads no weight."""
    return UNET if hasattr(module, "input_blocks") else transformer_for(module)


def transformer_for(module: object) -> Model | None:
    return next((TRANSFORMERS[family.name] for family in FAMILIES if family.claims(module)), None)


def graph_of(design: Design, dtype: str) -> Graph:
    return MODELS[design.network].graph(design, dtype)


def interface_of(design: Design) -> Interface:
    return interface(MODELS[design.network].graph, design)
