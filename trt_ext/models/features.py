"""What a job may add to a UNet that changes its graph. Strengths and pictures are inputs, and change nothing."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

# The inputs that features bring. A residual has the shape of the map that it is added to.
MIDDLE_RESIDUAL = "residual_middle"
FREEU = "freeu"  # [batch, joins, 3]; see `freeu.py`
PERTURBED = "perturbed"  # [batch, 1, 1]: 1 for a row whose self-attention is the identity, else 0


def encoder_residual(index: int) -> str:
    """Added to the output of that input block, as a T2I-Adapter does."""
    return f"residual_encoder_{index}"


def skip_residual(index: int) -> str:
    """Added to that input block's skip alone, as a ControlNet does."""
    return f"residual_skip_{index}"


def image_prompt(index: int) -> str:
    """[batch, tokens, channels]: the keys, then the weighted values, of each transformer block in turn."""
    return f"image_prompt_{index}"


@dataclass(frozen=True)
class Features:
    circular: bool = False  # padding
    residuals: tuple[str, ...] = ()  # the names of their inputs, sorted
    image_tokens: tuple[int, ...] = ()  # of each IP-Adapter
    freeu: tuple[int, ...] = ()  # the output blocks before which it acts
    perturbed: tuple[str, ...] = ()  # the transformer blocks in which perturbed-attention guidance acts
    fp8: bool = False  # see `fp8.py`
    bf16: bool = False  # The host computes in it, and not in fp16. Only a transformer's engine can.

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Features:
        values: dict[str, Any] = {name: tuple(item) if isinstance(item, list) else item for name, item in data.items()}
        return cls(**values)


def purpose(network: str, features: Features) -> list[str]:
    """What an engine is for, beyond a plain UNet, in users' words."""
    used = {
        "ControlNet model": network == "controlnet",
        "VAE decoder": network == "vae-decoder",
        "VAE encoder": network == "vae-encoder",
        "Upscaler": network == "upscaler",
        "ControlNet": any("skip" in name for name in features.residuals),
        "T2I-Adapter": any("encoder" in name for name in features.residuals),
        "IP-Adapter": features.image_tokens,
        "FreeU": features.freeu,
        "PAG": features.perturbed,
        "Tiling": features.circular,
        "FP8": features.fp8,
    }
    return [name for name, is_used in used.items() if is_used]
