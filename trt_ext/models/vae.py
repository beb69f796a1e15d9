"""A VAE's decoder and encoder, as descriptions and as graphs. Their middle blocks stay with the host.

The middle attends over every pixel with one head of 384 or 512 channels. TensorRT has no fused kernel of that size,
and an unfused one needs gigabytes. It is a small part of the work, at the lowest resolution.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import count, takewhile
from typing import Any

from ..errors import ModelError
from ..graph import maps
from ..graph.maps import Map
from ..graph.nodes import Graph
from . import wan_vae
from .architecture import Vae
from .interface import Writer, interface, require_exactly
from .live import Aside, Expected, Live, convolutions, switches

# SDXL's VAE has activations far above fp16's 65504. A norm gives the same for a scaled input, so every map
# between two norms is kept at this fraction of its value. It is a power of two, so no digit is lost.
SCALE = 2.0**-8
LEVELS = 4
# The classes of torch.nn that it may hold beside a UNet's. LDM's stages are bare modules.
LAYERS = ("Module", "Upsample", "ZeroPad2d")
# By name, the modules that the host runs itself. Wan's `time_conv` runs only from a video's second frame on.
ASIDE = {
    "vae-decoder": re.compile(r"(conv_in|conv1|mid|mid_block|middle|.*\.time_conv)\b"),
    "vae-encoder": re.compile(r"(mid|mid_block|middle|norm_out|conv_norm_out|conv_act|conv_out|head|.*\.time_conv)\b"),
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
    if wan_vae.is_wan(weights):
        return _recognise_wan(network, half, weights)
    layers = [layer for name, layer in half.named_modules() if not aside(name)]
    norms = {(layer.num_groups, layer.eps) for layer in layers if hasattr(layer, "num_groups")}
    if len(norms) != 1 or getattr(half, "tanh_out", False) or getattr(half, "give_pre_end", False):
        raise ModelError("It is not Stable Diffusion's VAE: its norms or its last layers are others.")
    shapes = {ldm_key(name): tuple(weight.shape) for name, weight in weights.items()}
    vae = _describe(network, shapes, *norms.pop())
    require_exactly(_writer(vae), vae, shapes)
    return Live(vae, {ldm_key(name): name for name in weights})


def _recognise_wan(network: str, half: Any, weights: Mapping[str, Any]) -> Live[Vae]:
    if any(hasattr(module, "avg_shortcut") for module in half.modules()):
        raise ModelError("It is Wan 2.2's, with a shortcut around each level.")
    names = {ldm_key(staged): name for name, staged in wan_vae.staged_names(weights, LEVELS).items()}
    shapes = {key: tuple(wan_vae.for_one_frame(weights[name]).shape) for key, name in names.items()}
    vae = replace(_describe(network, shapes, 0, wan_vae.EPSILON), kind="wan")
    require_exactly(_writer(vae), vae, shapes)
    return Live(vae, names, view=wan_vae.for_one_frame)


def expected(live: Live[Vae], modules: Mapping[str, Any]) -> Iterator[Expected]:
    yield from switches(modules)
    if live.architecture.kind == "wan":
        yield from wan_vae.expected(live, modules)
        return
    weights = interface(_writer(live.architecture), live.architecture).weights
    yield from convolutions(live, weights, halving=(".downsample.conv.weight",), pads_halving=False)


def decoder_start(decoder: Any, vae: Vae, latent: Any) -> Any:
    first = decoder.conv_in if hasattr(decoder, "conv_in") else decoder.conv1
    return _without_time(_middle(decoder, first(_with_time(decoder, latent)))) * SCALE


def encoder_end(encoder: Any, vae: Vae, scaled: Any) -> Any:
    from torch.nn.functional import silu  # a build needs no torch

    h = _middle(encoder, _with_time(encoder, scaled / SCALE))
    if hasattr(encoder, "head"):
        return _without_time(encoder.head(h))
    norm = encoder.norm_out if hasattr(encoder, "norm_out") else encoder.conv_norm_out
    return _without_time(encoder.conv_out(getattr(encoder, "conv_act", silu)(norm(h))))


def _with_time(half: Any, h: Any) -> Any:
    return h.unsqueeze(2) if wan_vae.takes_frames(half) else h


def _without_time(h: Any) -> Any:
    return h.squeeze(2) if h.ndim == 5 else h


def _middle(half: Any, h: Any) -> Any:
    if hasattr(half, "mid_block"):
        return half.mid_block(h)
    if hasattr(half, "middle"):
        return half.middle(h)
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
        raise ModelError(f"It is neither Stable Diffusion's VAE nor Wan's: it has no tensor {error.args[0]}.") from None
    blocks = len(list(takewhile(lambda index: f"{stage}.0.block.{index}.conv1.weight" in shapes, count())))
    return Vae("vae-decoder" if decodes else "vae-encoder", inputs, outputs, widths, blocks, groups, epsilon)


def decoder_graph(vae: Vae, dtype: str) -> Graph:
    """The middle's output times `SCALE` -> the picture."""
    half = _Half(vae, g := Graph(dtype))
    x = maps.finish(g, maps.enter(g, "sample", vae.in_channels, 0))
    for level in reversed(range(LEVELS)):
        x = half.stage(x, f"up.{level}", vae.widths[level])
        if level:
            channels = x.channels // 2 if vae.kind == "wan" else x.channels
            x = maps.finish(g, half.conv(maps.doubled(g, x), f"up.{level}.upsample.conv", channels))
    x = half.norm_silu(x, "norm_out", scale=1)
    x = maps.conv(g, x, "conv_out", vae.out_channels, circular=vae.features.circular)
    maps.leave(g, "result", maps.biased(g, x, "conv_out"))
    return g


def encoder_graph(vae: Vae, dtype: str) -> Graph:
    """The picture -> the middle's input times `SCALE`, both in fp32.

    On a photo, SDXL's trained encoder moves by 0.019 when the picture is rounded to fp16, and by 0.016 when the last
    level's sums are. All other roundings together move it by about 0.01.
    """
    half = _Half(vae, g := Graph(dtype))
    x = half.first_conv(maps.enter(g, "sample", vae.in_channels, 1 - LEVELS, "float32"))
    for level in range(LEVELS):
        x = half.stage(x, f"down.{level}", vae.widths[level], sums="float32" if level == LEVELS - 1 else None)
        if level < LEVELS - 1:
            x = half.halve(x, f"down.{level}.downsample.conv")
    maps.leave(g, "result", x)
    return g


class _Half:
    """Its maps are all scaled by `SCALE`."""

    def __init__(self, vae: Vae, g: Graph) -> None:
        self.vae, self.g = vae, g

    def first_conv(self, picture: Map) -> Map:
        """Convolves the rounded picture, and then what the rounding has lost."""
        g, channels, circular = self.g, self.vae.widths[0], self.vae.features.circular
        g.keep(picture.value, picture.shape, picture.dtype)
        rounded = maps.finish(g, maps.cast(g, picture, None))
        lost = picture.holding(g.op("Sub", picture.value, maps.cast(g, rounded, "float32").value))
        lost = maps.finish(g, maps.cast(g, lost, None))
        x, rest = [maps.conv(g, part, "conv_in", channels, circular=circular) for part in (rounded, lost)]
        x = maps.add(g, maps.cast(g, x, "float32"), maps.cast(g, rest, "float32").value)
        return maps.finish(g, maps.cast(g, maps.scale(g, maps.biased(g, x, "conv_in"), SCALE), None))

    def stage(self, x: Map, key: str, channels: int, sums: str | None = None) -> Map:
        """`sums` is the type of the blocks' results, where it is not the graph's."""
        for index in range(self.vae.blocks):
            x = self.res(x, f"{key}.block.{index}", channels, sums)
        return x

    def res(self, x: Map, key: str, channels: int, sums: str | None) -> Map:
        g, circular = self.g, self.vae.features.circular
        h = maps.conv(g, self.norm_silu(x, f"{key}.norm1"), f"{key}.conv1", channels, circular=circular)
        h = self.norm_silu(h, f"{key}.norm2", maps.Offset(layers=(f"{key}.conv1",)))
        h = maps.conv(g, h, f"{key}.conv2", channels, circular=circular)
        if channels != x.channels:
            x = maps.biased(g, maps.pointwise(g, x, f"{key}.nin_shortcut", channels), f"{key}.nin_shortcut", SCALE)
        h = maps.biased(g, maps.cast(g, h, sums), f"{key}.conv2", SCALE)
        return maps.finish(g, maps.add(g, h, maps.cast(g, x, sums).value))

    def halve(self, x: Map, key: str) -> Map:
        """Pads with zeros on two sides only, also under tiling."""
        x = maps.conv(self.g, maps.padded(self.g, x, 0, 1, "constant"), key, x.channels, stride=2)
        return maps.finish(self.g, maps.biased(self.g, x, key, SCALE))

    def conv(self, x: Map, key: str, channels: int) -> Map:
        x = maps.conv(self.g, x, key, channels, circular=self.vae.features.circular)
        return maps.biased(self.g, x, key, SCALE)

    def norm_silu(self, x: Map, key: str, offset: maps.Offset = maps.NO_OFFSET, scale: float = SCALE) -> Map:
        if self.vae.kind == "wan":
            return maps.rms_norm_silu(self.g, x, key, self.vae.epsilon * SCALE, offset, scale)
        return maps.group_norm(self.g, x, key, self.vae.groups, self.vae.epsilon * SCALE**2, offset, scale=scale)
