"""Tells by its tensors' names what a file is, when it is not a UNet that we can run."""

from __future__ import annotations

import re
from collections.abc import Collection

from ...errors import ModelError
from .recognise import SUPPORTED

UNQUANTISED = "Give an fp16, bf16 or fp32 version."
# In order: a LoRA for Flux is a LoRA, and a Flux checkpoint that includes its VAE is Flux.
_MODELS = (
    (r"lora_(up|down|A|B)\b|\.lora\.|hada_w1|lokr_w1", "a LoRA"),
    (r"input_hint_block|controlnet_cond_embedding", "a ControlNet"),
    (r"distilled_guidance_layer\.", "a Chroma model"),
    (r"double_blocks\.|single_transformer_blocks\.", "a Flux model"),
    (r"joint_blocks\.|\.norm1_context\.", "a Stable Diffusion 3 (SD3) model"),
    (r"\.img_mod\.", "a Qwen-Image model"),
    (r"cap_embedder\.", "a Lumina or Z-Image model"),
    (r"head\.modulation", "a Wan model"),
    (r"motion_modules\.", "an AnimateDiff motion module"),
    (r"^ip_adapter\.", "an IP-Adapter"),
    (r"^model\.diffusion_model\.", "a diffusion model of another design"),
    (r"decoder\.conv_in\.", "a VAE"),
    (r"string_to_param|emb_params|^clip_[gl]$", "a textual inversion embedding"),
    (r"(?i)\.rdb1\.conv1\.", "an ESRGAN upscaler"),
    (r"^text_model\.|^shared\.weight$", "a text encoder"),
)
# These have a UNet's first and last layers, and more between them.
_UNETS = (
    (r"time_stack\.|temporal_transformer_blocks\.|motion_modules\.|temp_convs\.", "a video model"),
    (r"^(label_emb|class_embedding)\.weight", "conditioned on a class or a noise level, as the x4 upscaler is"),
    (r"^encoder_hid_proj\.", "made for another text or image encoder, as Kolors and Kandinsky are"),
    (r"lora_(up|down|A|B)\b", "saved with a LoRA that is not merged into it"),
)
_QUANTISED = re.compile(
    r"(^|\.)(scaled_fp8|scale_weight|weight_scale|comfy_quant|absmax|quant_map|SCB|qweight|_scale|_data)$"
)


def no_unet(names: Collection[str]) -> ModelError:
    """For a file without a UNet's first and last layers."""
    is_damaged = any(re.match(r"model\.diffusion_model\.(in|out)put_blocks\.", name) for name in names)
    if not is_damaged and (kind := _first(_MODELS, names)):
        return ModelError(f"This is {kind}, not a checkpoint with a UNet that we can run. {SUPPORTED}")
    return ModelError(f"There is no complete Stable Diffusion UNet among its {len(names)} tensors. {SUPPORTED}")


def refuse_other_unets(names: Collection[str]) -> None:
    """`names` are those of the UNet's tensors, without their prefix."""
    if sign := next(filter(_QUANTISED.search, names), None):
        raise ModelError(f"Its UNet is quantised, as its tensor {sign} shows. {UNQUANTISED}")
    if kind := _first(_UNETS, names):
        raise ModelError(f"Its UNet is {kind}, which we cannot run. {SUPPORTED}")


def _first(kinds: tuple[tuple[str, str], ...], names: Collection[str]) -> str | None:
    return next((kind for pattern, kind in kinds if any(map(re.compile(pattern).search, names))), None)
