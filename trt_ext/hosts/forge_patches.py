"""The Forges' ControlNet, FreeU and IP-Adapter, as inputs of the engine.

The last two are functions that differ from host to host, so their numbers are found by running them on
small probes. A function that does not behave as the graph would is refused.
"""

from __future__ import annotations

import types
from collections.abc import Mapping
from functools import cache
from typing import Any

import torch
from torch import Tensor

from ..models import features
from ..models.architecture import Architecture
from ..swap.additions import Additions, FreeU, pack_image_prompt
from ..swap.reasons import unusable
from ..swap.stamp import Stamp

_Options = Mapping[str, Any]  # the call's transformer_options
_PROBE_SIDE = 3


def add_control(additions: Additions, control: Mapping[str, list[Tensor | None]]) -> None:
    """The UNet takes each residual from the end of its list."""
    count = len(additions.architecture.skips)
    places = {
        "input": map(features.encoder_residual, range(count)),
        "middle": [features.MIDDLE_RESIDUAL],
        "output": map(features.skip_residual, reversed(range(count))),
    }
    for place, residuals in control.items():
        if residuals and place not in places:
            raise unusable(f"ControlNet residuals for {place}")
        for name, residual in zip(places.get(place, ()), reversed(residuals), strict=False):
            additions.add_residual(name, residual)


def is_freeu(patch: Any) -> bool:
    return "freeu" in getattr(patch, "__qualname__", "").lower()


def freeu_strengths(architecture: Architecture, patch: Any, options: _Options) -> dict[int, FreeU]:
    """By output block. FreeU picks its blocks by the number of channels that enter them."""
    entering = [block[-1].channels for block in (architecture.middle, *architecture.decoder[:-1]) if block]
    found = {channels: _probe_freeu(patch, channels, options) for channels in set(entering)}
    return {index: strengths for index, channels in enumerate(entering) if (strengths := found[channels])}


def _probe_freeu(patch: Any, channels: int, options: _Options) -> FreeU | None:
    x, brightness, skip, low = _probes(channels)
    boosted, filtered = patch(x.clone(), skip.clone(), options)
    if torch.equal(boosted, x) and torch.equal(filtered, skip):
        return None
    gain = (boosted / x - 1)[0, 0].flatten()
    darkest, brightest = float(gain[brightness.argmin()]), float(gain[brightness.argmax()])
    strengths = FreeU(darkest, brightest - darkest, float(filtered.mean() / skip.mean() - 1))
    expected = x.clone()
    expected[:, : channels // 2] *= 1 + strengths.evenly + strengths.by_brightness * brightness
    pairs = ((boosted, expected), (filtered, skip + strengths.of_skip * low))
    if not all(torch.allclose(actual, wanted, atol=1e-4) for actual, wanted in pairs):
        raise unusable("a kind of FreeU that we do not know")
    return strengths


@cache
def _probes(channels: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """A map, its pixels' means from 0 to 1, a skip, and the part of that which FreeU scales."""
    noise, sides = torch.Generator().manual_seed(0), (_PROBE_SIDE, _PROBE_SIDE)
    x, skip = (1 + torch.rand(1, n, *sides, generator=noise, dtype=torch.float32, device="cpu") for n in (channels, 2))
    x += skip[:, :1]  # so that the means differ
    brightness = x.mean(1) - x.mean(1).min()
    spectrum = torch.fft.fft2(skip)
    spectrum[..., 1:-1, :] = spectrum[..., 1:-1] = 0
    return x, brightness / brightness.max(), skip, torch.fft.ifft2(spectrum).real


def is_image_attention(patch: Any) -> bool:
    return type(patch).__name__ == "CrossAttentionPatch" and hasattr(patch, "ipadapters")


class ImagePrompts:
    """The keys and values of the IP-Adapters, worked out for each kind of call, and again if a patch has changed."""

    def __init__(self) -> None:
        self._known: dict[object, list[Tensor]] = {}
        self._patches: list[Any] = []  # they stay alive, so their ids hold
        self._stamp: Stamp | None = None

    def packed(self, architecture: Architecture, sample: Tensor, options: _Options) -> list[Tensor]:
        replaced = options.get("patches_replace", {}).get("attn2")
        if not replaced:
            return []
        sigma, patches = float(options["sigmas"][0]), list(replaced.values())
        active = tuple(
            start >= sigma >= end for p in patches for start, end in zip(p.sigma_start, p.sigma_end, strict=True)
        )
        key = tuple(map(id, patches)), active, len(sample), tuple(options["cond_or_uncond"])
        if not (self._stamp and self._stamp.holds()):
            self._known, self._patches = {}, []
        if key not in self._known:
            self._known[key] = _pack(architecture, replaced, sample, options)
            self._patches += patches
            self._stamp = Stamp(tuple(self._patches))
        return self._known[key]


def _pack(architecture: Architecture, replaced: Mapping[Any, Any], sample: Tensor, options: _Options) -> list[Tensor]:
    by_adapter: dict[int, dict[str, tuple[Tensor, Tensor]]] = {}
    # The host's comparison of a sigma waits for the GPU, in every block.
    options = {**options, "sigmas": options["sigmas"].cpu(), "original_shape": list(sample.shape)}
    for number, layer in enumerate(layer for layer in architecture.layers if layer.kind == "transformer"):
        side, _, rest = layer.key.partition("_")
        block = (side, 0 if side == "middle" else int(rest.split(".")[1]))
        for depth in range(layer.depth):
            if patch := replaced.get((*block, depth), replaced.get(block)):
                place = {"block": block, "block_index": depth, "transformer_index": number, "n_heads": layer.heads}
                queries = sample.new_zeros(len(sample), 1, layer.channels)
                for index, pair in enumerate(_probe_attention(patch, queries, options | place)):
                    by_adapter.setdefault(index, {})[f"{layer.key}.transformer_blocks.{depth}"] = pair
    return [pack_image_prompt(architecture, by_block) for by_block in by_adapter.values()]


def _probe_attention(patch: Any, queries: Tensor, options: _Options) -> list[tuple[Tensor, Tensor]]:
    """Runs the patch with an attention that notes its operands, and answers its nth call with 1 in channel n.

    Channel n of the patch's result is then the weight of that attention. The first is the prompt's own.
    """
    if any(mask is not None for mask in patch.masks):
        raise unusable("an IP-Adapter with a mask")
    seen: list[tuple[Tensor, Tensor]] = []

    def attention(q: Tensor, k: Tensor, v: Tensor, *heads: object, **more: object) -> Tensor:
        answer = torch.zeros_like(q)
        answer[..., len(seen)] = 1
        seen.append((k, v))
        return answer

    code = type(patch).__call__
    names = {"attention": types.SimpleNamespace(attention_function=attention), "optimized_attention": attention}
    try:
        weights = types.FunctionType(code.__code__, code.__globals__ | names)(patch, queries, queries, queries, options)
    except Exception as error:  # its own run, on PyTorch, raises whatever was not our probe's fault
        raise unusable(f"an IP-Adapter that we cannot read ({error})") from error
    if not seen or any(k.shape != v.shape or len(k) != len(queries) for k, v in seen):
        raise unusable("an IP-Adapter that we cannot read")
    return [(k, v * weights[..., index : index + 1]) for index, (k, v) in enumerate(seen) if index]
