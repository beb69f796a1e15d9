"""Wan's VAE, which Anima, Krea 2 and Qwen-Image use too, as it computes a single frame.

It then has the layout of Stable Diffusion's, with RMS norms and with upsamplers that halve the channels. It comes in
three forms: diffusers', Forge Neo's with the names of Wan's own files, and a 2-D one with diffusers' names.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from .live import Expected, Live

EPSILON = 1e-12  # the least length by which `torch.nn.functional.normalize` divides
_IN_A_ROW = re.compile(r"(up|down)(?:samples|_blocks)\.(\d+)\.(?!resnets|upsamplers)(.+)")
_TO_LDM = {
    r"^conv1\.": "conv_in.",
    r"^head\.0\.": "norm_out.",
    r"^head\.2\.": "conv_out.",
    r"\.residual\.0\.": ".norm1.",
    r"\.residual\.2\.": ".conv1.",
    r"\.residual\.3\.": ".norm2.",
    r"\.residual\.6\.": ".conv2.",
    r"\.shortcut\.": ".nin_shortcut.",
    r"\.resample\.1\.": ".conv.",
    r"\.gamma$": ".weight",
}
_ACTIVATIONS = ("residual.1", "residual.4", "head.1")
_NORM = {"channel_first": True, "bias": 0}  # not every form has these


def is_wan(names: Collection[str]) -> bool:
    return any(name.endswith(".gamma") for name in names)


def takes_frames(half: Any) -> bool:
    """Whether its maps have an axis of time, after the channels."""
    return any(len(getattr(layer, "kernel_size", ())) == 3 for layer in half.children())


def staged_names(names: Collection[str], levels: int) -> dict[str, str]:
    """Gives the layers LDM's names. Where all blocks and resamplers are numbered in one row, it sorts them by level."""
    in_a_row = filter(None, map(_IN_A_ROW.fullmatch, names))
    blocks = min((int(found[2]) for found in in_a_row if found[3].startswith("resample.")), default=0)

    def staged(name: str) -> str:
        if found := _IN_A_ROW.fullmatch(name):
            way, (stage, index) = found[1], divmod(int(found[2]), blocks + 1)
            level = levels - 1 - stage if way == "up" else stage
            name = f"{way}.{level}.{f'{way}sample' if index == blocks else f'block.{index}'}.{found[3]}"
        for theirs, ours in _TO_LDM.items():
            name = re.sub(theirs, ours, name)
        return name

    return {name: staged(name) for name in names}


def for_one_frame(weight: Any) -> Any:
    """A causal kernel's earlier time slices meet only the zeros before the first frame. A gain becomes a vector."""
    if weight.ndim == 5:
        return weight[:, :, -1]
    return weight.flatten() if weight.ndim > 1 and weight.shape[1:].numel() == 1 else weight


def expected(live: Live[Any], modules: Mapping[str, Any]) -> Iterator[Expected]:
    for name, module in modules.items():
        if name.endswith(_ACTIVATIONS):
            yield Expected(name, {}, "SiLU")
        elif name.endswith("resample.0") and live.architecture.network == "vae-decoder":
            yield Expected(name, {"scale_factor": (2, 2), "mode": "nearest-exact"}, "Upsample")
        elif name.endswith("resample.0"):
            yield Expected(name, {"padding": (0, 1, 0, 1), "value": 0}, "ZeroPad2d")
        elif hasattr(module, "gamma"):
            held = {key: value for key, value in _NORM.items() if getattr(module, key, None) is not None}
            yield Expected(name, {"scale": len(module.gamma) ** 0.5, **held})
        elif hasattr(module, "kernel_size"):
            halves = name.endswith("resample.1") and live.architecture.network == "vae-encoder"
            yield Expected(name, {"padding_mode": "zeros", **_geometry(module, halves)})


def _geometry(conv: Any, halves: bool) -> dict[str, Any]:
    border = 0 if halves else conv.kernel_size[-1] // 2
    if len(conv.kernel_size) == 2:
        return {"padding": (border, border), "stride": (1 + halves,) * 2, "dilation": (1, 1)}
    usual, past = {"stride": (1, 1, 1), "dilation": (1, 1, 1)}, conv.kernel_size[0] - 1
    if isinstance(getattr(conv, "_padding", None), int):  # Neo pads only the time by itself, and diffusers every side
        return {**usual, "padding": (0, border, border), "_padding": past}
    return {**usual, "padding": (0, 0, 0), "_padding": (border, border, border, border, past, 0)}
