"""A VAE's decoder and encoder, as descriptions and as graphs. Their middle blocks stay with the host.

The middle attends over every pixel with one head of 512 channels. TensorRT has no fused kernel of that size, and an
unfused one needs gigabytes. It is a small part of the work, at the lowest resolution.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from itertools import count, takewhile
from typing import Any

from ..errors import ModelError
from ..graph import layers as nn
from ..graph.maps import BATCH, Map, finish
from ..graph.nodes import Graph
from .architecture import Vae
from .interface import Writer, interface, require_exactly
from .live import Aside, Expected, Live, convolutions, switches

# SDXL's VAE has activations far above fp16's 65504. A group norm gives the same for a scaled input, so every map
# between two norms is kept at this fraction of its value. It is a power of two, so no digit is lost.
SCALE = 2.0**-8
LEVELS = 4
# By name, the modules that the host runs itself.
ASIDE = {
    "vae-decoder": re.compile(r"(conv_in|mid|mid_block)\b"),
    "vae-encoder": re.compile(r"(mid|mid_block|norm_out|conv_norm_out|conv_act|conv_out)\b"),
}
_FROM_DIFFUSERS = {
    **{f"up_blocks.{level}.": f"up.{LEVELS - 1 - level}." for level in range(LEVELS)},
    "down_blocks.": "down.",
    "resnets.": "block.",
    "upsamplers.0.": "upsample.",
    "downsamplers.0.": "downsample.",
    "conv_shortcut.": "nin_shortcut.",
    "conv_norm_out.": "norm_out.",
}


def ldm_key(name: str) -> str:
    for theirs, ours in _FROM_DIFFUSERS.items():
        name = name.replace(theirs, ours)
    return name


def recognise(network: str, half: Any, aside: Aside) -> Live[Vae]:
    weights = {name: weight for name, weight in half.named_parameters() if not aside(name)}
    layers = [layer for name, layer in half.named_modules() if not aside(name)]
    norms = {(layer.num_groups, layer.eps) for layer in layers if hasattr(layer, "num_groups")}
    if len(norms) != 1 or getattr(half, "tanh_out", False) or getattr(half, "give_pre_end", False):
        raise ModelError("It is not Stable Diffusion's VAE: its norms or its last layers are others.")
    shapes = {ldm_key(name): tuple(weight.shape) for name, weight in weights.items()}
    vae = _describe(network, shapes, *norms.pop())
    require_exactly(_writer(vae), vae, shapes)
    return Live(vae, {ldm_key(name): name for name in weights})


def expected(live: Live[Vae], modules: Mapping[str, Any]) -> Iterator[Expected]:
    yield from switches(modules)
    weights = interface(_writer(live.architecture), live.architecture).weights
    yield from convolutions(live, weights, halving=(".downsample.conv.weight",), pads_halving=False)


def decoder_start(decoder: Any, vae: Vae, latent: Any) -> Any:
    return _middle(decoder, decoder.conv_in(latent)) * SCALE


def encoder_end(encoder: Any, vae: Vae, scaled: Any) -> Any:
    from torch.nn.functional import silu  # a build needs no torch

    norm = encoder.norm_out if hasattr(encoder, "norm_out") else encoder.conv_norm_out
    return encoder.conv_out(getattr(encoder, "conv_act", silu)(norm(_middle(encoder, scaled / SCALE))))


def _middle(half: Any, h: Any) -> Any:
    if hasattr(half, "mid_block"):
        return half.mid_block(h)
    return half.mid.block_2(half.mid.attn_1(half.mid.block_1(h, None)), None)


def _writer(vae: Vae) -> Writer:
    return decoder_graph if vae.network == "vae-decoder" else encoder_graph


def _describe(network: str, shapes: Mapping[str, tuple[int, ...]], groups: int, epsilon: float) -> Vae:
    decodes = network == "vae-decoder"
    stage = "up" if decodes else "down"
    try:
        widths = tuple(shapes[f"{stage}.{level}.block.0.conv1.weight"][0] for level in range(LEVELS))
        inputs = shapes[f"up.{LEVELS - 1}.block.0.conv1.weight" if decodes else "conv_in.weight"][1]
        outputs = shapes["conv_out.weight"][0] if decodes else widths[-1]
    except KeyError as error:
        raise ModelError(f"It is not Stable Diffusion's VAE: it has no tensor {error.args[0]}.") from None
    blocks = len(list(takewhile(lambda index: f"{stage}.0.block.{index}.conv1.weight" in shapes, count())))
    return Vae("vae-decoder" if decodes else "vae-encoder", inputs, outputs, widths, blocks, groups, epsilon)


def decoder_graph(vae: Vae, dtype: str) -> Graph:
    """The middle's output times `SCALE` -> the picture."""
    half = _Half(vae, g := Graph(dtype))
    x = Map("sample", vae.in_channels, 0)
    x = finish(g, g.input(x.value, x.torch_shape), x.channels, x.level)
    for level in reversed(range(LEVELS)):
        x = half.stage(x, f"up.{level}", vae.widths[level])
        if level:
            h = nn.double(g, nn.channels_first(g, x.value))
            x = finish(g, half.conv(h, f"up.{level}.upsample.conv", x.channels, x.channels), x.channels, x.level - 1)
    h = half.norm_silu(x, "norm_out")
    h = nn.conv(g, h, "conv_out", x.channels, vae.out_channels, 3, 1, vae.features.circular)
    g.output("result", h, Map("", vae.out_channels, x.level).torch_shape)
    return g


def encoder_graph(vae: Vae, dtype: str) -> Graph:
    """The picture -> the middle's input times `SCALE`."""
    half, x = _Half(vae, g := Graph(dtype)), Map("sample", vae.in_channels, 1 - LEVELS)
    h = half.conv(half.scaled(g.input(x.value, x.torch_shape)), "conv_in", x.channels, vae.widths[0])
    x = finish(g, h, vae.widths[0], x.level)
    for level in range(LEVELS):
        x = half.stage(x, f"down.{level}", vae.widths[level])
        if level < LEVELS - 1:
            x = half.halve(x, f"down.{level}.downsample.conv")
    g.output("result", nn.channels_first(g, x.value), x.torch_shape)
    return g


class _Half:
    def __init__(self, vae: Vae, g: Graph) -> None:
        self.vae, self.g = vae, g

    def stage(self, x: Map, key: str, channels: int) -> Map:
        for index in range(self.vae.blocks):
            x = self.res(x, f"{key}.block.{index}", channels)
        return x

    def res(self, x: Map, key: str, channels: int) -> Map:
        h = self.conv(self.scaled(self.norm_silu(x, f"{key}.norm1")), f"{key}.conv1", x.channels, channels)
        h = self.norm_silu(Map(nn.channels_last(self.g, h), channels, x.level), f"{key}.norm2")
        h = self.conv(self.scaled(h), f"{key}.conv2", channels, channels)
        shortcut = nn.channels_first(self.g, x.value)
        if channels != x.channels:
            shortcut = self.conv(shortcut, f"{key}.nin_shortcut", x.channels, channels, size=1)
        return finish(self.g, self.g.op("Add", shortcut, h), channels, x.level)

    def halve(self, x: Map, key: str) -> Map:
        """Pads with zeros on two sides only, also under tiling."""
        g, channels = self.g, x.channels
        weight, bias = g.weight(f"{key}.weight", channels, channels, 3, 3), g.weight(f"{key}.bias", channels)
        geometry = {"kernel_shape": [3, 3], "pads": [0, 0, 1, 1], "strides": [2, 2]}
        h = g.op("Conv", nn.channels_first(g, x.value), weight, self.scaled(bias), **geometry)
        return finish(g, h, channels, x.level + 1)

    def conv(self, h: str, key: str, inputs: int, outputs: int, size: int = 3) -> str:
        """From a scaled map to a scaled map."""
        return nn.conv(self.g, h, key, inputs, outputs, size, 1, self.vae.features.circular, bias_scale=SCALE)

    def norm_silu(self, x: Map, key: str) -> str:
        """From a scaled map to a channels-first one at its true values.

        TensorRT's own group norm would ignore the scaled epsilon. Without the cut, it would work out a channel's
        factor and shift again for each pixel.
        """
        g, vae = self.g, self.vae
        g.keep(x.value, x.shape)
        parts = nn.group_norm_terms(g, x.value, key, x.channels, vae.groups, vae.epsilon * SCALE**2)
        factor, shift = (g.keep(part, (BATCH, 1, 1, x.channels), "float32") for part in parts)
        g.end_piece()
        h = g.cast(g.op("Add", g.op("Mul", g.cast(x.value, "float32"), factor), shift), g.dtype)
        return nn.channels_first(g, nn.silu(g, h))

    def scaled(self, h: str) -> str:
        return self.g.op("Mul", h, self.g.constant(SCALE))
