"""Between a diffusers UNet config and our architecture, in both directions."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...errors import ModelError
from ...files import MALFORMED
from ..architecture import Architecture, Block, Layer
from .recognise import SUPPORTED, Settings

# Options that change the arithmetic and leave no trace in the tensors, with the values that our graph computes.
_ALLOWED: dict[str, tuple[Any, ...]] = {
    "_class_name": ("UNet2DConditionModel", "FlaxUNet2DConditionModel", "ControlNetModel", "ControlNetUnionModel"),
    "act_fn": ("silu", "swish"),
    "addition_embed_type": (None, "text_time"),
    "attention_type": ("default",),
    "center_input_sample": (False,),
    "class_embed_type": (None,),
    "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
    "downsample_padding": (1,),
    "dual_cross_attention": (False,),
    "encoder_hid_dim_type": (None, "ip_image_proj"),
    "flip_sin_to_cos": (True,),
    "freq_shift": (0,),
    "global_pool_conditions": (False,),
    "mid_block_scale_factor": (1,),
    "mid_block_type": ("UNetMidBlock2DCrossAttn", "UNetMidBlock2D", None),
    "only_cross_attention": (False,),
    "resnet_time_scale_shift": ("default",),
    "time_embedding_act_fn": (None,),
    "time_embedding_type": ("positional",),
    "timestep_post_act": (None,),
    "up_block_types": ("CrossAttnUpBlock2D", "UpBlock2D"),
}
_TRANSFORMER = re.compile(r"(?:mid_block|(down|up)_blocks\.(\d+))\.attentions\.\d+\.proj_in\.weight")


def check(config: Mapping[str, Any]) -> None:
    for option, allowed in _ALLOWED.items():
        value = config.get(option, allowed[0])
        if any(item not in allowed for item in (value if isinstance(value, list | tuple) else [value])):
            raise ModelError(f"This UNet's config has {option} = {value!r}, which we cannot run. {SUPPORTED}")


def settings(config: Mapping[str, Any], keys: Mapping[str, str]) -> Settings:
    """`keys` gives the LDM key of each diffusers name."""
    check(config)
    by_level = config.get("attention_head_dim", 8)  # misnamed in diffusers: it is the number of heads
    heads = {}
    try:
        for name, key in keys.items():
            if match := _TRANSFORMER.fullmatch(name):
                level = int(match[2] or 0) if match[1] == "down" else -1 - int(match[2] or 0)
                heads[key.removesuffix(".proj_in.weight")] = int(
                    by_level[level] if isinstance(by_level, list | tuple) else by_level
                )
        if not 0 < (epsilon := float(config.get("norm_eps", 1e-5))) < math.inf:
            raise ValueError(epsilon)
        return Settings(heads, int(config.get("norm_num_groups", 32)), epsilon)
    except MALFORMED as error:
        raise ModelError(
            "Its config's attention_head_dim, norm_num_groups or norm_eps does not fit its tensors. "
            "Use the config.json that came with them."
        ) from error


def config_for(architecture: Architecture) -> dict[str, Any]:
    """The config of the same UNet in diffusers."""
    down, up = _stages(architecture.encoder, "down"), _stages(architecture.decoder, "up")
    transformers = _of_kind(architecture.layers, "transformer")
    middle = _of_kind(architecture.middle, "transformer")

    def depths(stage: Sequence[Layer]) -> list[int]:
        return [layer.depth for layer in _of_kind(stage, "transformer")]

    config = {
        "in_channels": architecture.in_channels,
        "out_channels": architecture.out_channels,
        "block_out_channels": [stage[0].channels for stage in down],
        "layers_per_block": [len(_of_kind(stage, "res")) for stage in down],
        "down_block_types": ["CrossAttnDownBlock2D" if depths(stage) else "DownBlock2D" for stage in down],
        "up_block_types": ["CrossAttnUpBlock2D" if depths(stage) else "UpBlock2D" for stage in up],
        "mid_block_type": "UNetMidBlock2DCrossAttn" if middle else "UNetMidBlock2D" if architecture.middle else None,
        # diffusers takes the middle block's depth and heads from the last stage's entries.
        "transformer_layers_per_block": [depths(stage) or depths(middle) or 1 for stage in down],
        "attention_head_dim": [[*_of_kind(stage, "transformer"), *middle, *transformers][0].heads for stage in down],
        "reverse_transformer_layers_per_block": [depths(stage) or 1 for stage in up],
        "use_linear_projection": transformers[0].linear_projection,
        "cross_attention_dim": architecture.context_channels,
        "time_embedding_dim": architecture.time_channels,
        "time_cond_proj_dim": architecture.guidance_channels or None,
        "norm_num_groups": architecture.groups,
        "norm_eps": architecture.epsilon,
    }
    if architecture.y_channels:
        config["addition_embed_type"] = "text_time"
        config["addition_time_embed_dim"] = 256
        config["projection_class_embeddings_input_dim"] = architecture.y_channels
    return config


def _of_kind(layers: Sequence[Layer], kind: str) -> list[Layer]:
    return [layer for layer in layers if layer.kind == kind]


def _stages(blocks: Sequence[Block], boundary: str) -> list[list[Layer]]:
    """The layers of each resolution."""
    stages: list[list[Layer]] = [[]]
    for layer in (layer for block in blocks for layer in block):
        if layer.kind == boundary:
            stages.append([])
        else:
            stages[-1].append(layer)
    return stages
