"""Writes a single-file checkpoint with seeded random weights.

usage: python -m benchmarks.random_checkpoint {sd15,sdxl} FILE.safetensors [--seed N] [--whole] [--small] [--inpainting]
By default it holds a real-size UNet alone, which is all that `trt-ext bench` reads. A WebUI needs --whole.
"""

from __future__ import annotations

import argparse
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from safetensors.torch import save_file

from trt_ext.cli.pytorch import random_unet, weights_of
from trt_ext.models.vae import ldm_key

Shapes = Iterator[tuple[str, tuple[int, ...]]]

CONFIGS: dict[str, dict[str, Any]] = {
    "sd15": {"cross_attention_dim": 768, "attention_head_dim": 8},
    "sdxl": {
        "block_out_channels": (320, 640, 1280),
        "down_block_types": ("DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"),
        "up_block_types": ("CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"),
        "transformer_layers_per_block": (1, 2, 10),
        "attention_head_dim": (5, 10, 20),
        "cross_attention_dim": 2048,
        "use_linear_projection": True,
        "addition_embed_type": "text_time",
        "addition_time_embed_dim": 256,
        "projection_class_embeddings_input_dim": 2816,
    },
}
# A WebUI tells the families apart by the first width and, for SDXL, by the transformers' depths, so those stay.
_SMALL: dict[str, dict[str, Any]] = {
    "sd15": {"block_out_channels": (320, 320, 640, 640), "layers_per_block": 1},
    "sdxl": {"block_out_channels": (320, 320, 320), "attention_head_dim": 5},
}
_VAE_MIDDLE = {
    "mid_block.resnets.0.": "mid.block_1.",
    "mid_block.resnets.1.": "mid.block_2.",
    "mid_block.attentions.0.": "mid.attn_1.",
    "group_norm.": "norm.",
    "to_out.0.": "proj_out.",
    ".to_": ".",
}
_VOCABULARY, _TOKENS = 49408, 77


def vae_shapes() -> Shapes:
    from diffusers import AutoencoderKL

    with torch.device("meta"):
        vae = AutoencoderKL(
            down_block_types=("DownEncoderBlock2D",) * 4,
            up_block_types=("UpDecoderBlock2D",) * 4,
            block_out_channels=(128, 256, 512, 512),
            layers_per_block=2,
        )
    for name, weight in vae.state_dict().items():
        for theirs, ours in _VAE_MIDDLE.items():
            name = name.replace(theirs, ours)
        # A checkpoint has the attention's linear layers as 1x1 convolutions.
        yield f"first_stage_model.{ldm_key(name)}", (*weight.shape, 1, 1) if weight.ndim == 2 else tuple(weight.shape)


def _layer(prefix: str, *shape: int) -> Shapes:
    yield f"{prefix}weight", shape
    yield f"{prefix}bias", shape[:1]


def clip_l_shapes(prefix: str, width: int = 768) -> Shapes:
    yield f"{prefix}.embeddings.token_embedding.weight", (_VOCABULARY, width)
    yield f"{prefix}.embeddings.position_embedding.weight", (_TOKENS, width)
    yield from _layer(f"{prefix}.final_layer_norm.", width)
    for block in (f"{prefix}.encoder.layers.{index}" for index in range(12)):
        for name in ("q", "k", "v", "out"):
            yield from _layer(f"{block}.self_attn.{name}_proj.", width, width)
        yield from _layer(f"{block}.layer_norm1.", width)
        yield from _layer(f"{block}.layer_norm2.", width)
        yield from _layer(f"{block}.mlp.fc1.", 4 * width, width)
        yield from _layer(f"{block}.mlp.fc2.", width, 4 * width)


def clip_g_shapes(prefix: str, width: int = 1280) -> Shapes:
    yield f"{prefix}.token_embedding.weight", (_VOCABULARY, width)
    yield f"{prefix}.positional_embedding", (_TOKENS, width)
    yield f"{prefix}.text_projection", (width, width)
    yield from _layer(f"{prefix}.ln_final.", width)
    for block in (f"{prefix}.transformer.resblocks.{index}" for index in range(32)):
        yield from _layer(f"{block}.attn.in_proj_", 3 * width, width)
        yield from _layer(f"{block}.attn.out_proj.", width, width)
        yield from _layer(f"{block}.ln_1.", width)
        yield from _layer(f"{block}.ln_2.", width)
        yield from _layer(f"{block}.mlp.c_fc.", 4 * width, width)
        yield from _layer(f"{block}.mlp.c_proj.", width, 4 * width)


def shapes_beside_unet(family: str) -> Shapes:
    yield from vae_shapes()
    if family == "sd15":
        yield from clip_l_shapes("cond_stage_model.transformer.text_model")
    else:
        yield from clip_l_shapes("conditioner.embedders.0.transformer.text_model")
        yield from clip_g_shapes("conditioner.embedders.1.model")


def random_weight(key: str, shape: tuple[int, ...], seed: int, device: str) -> torch.Tensor:
    """Keeps the activations near 1, as `random_unet` does."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(key.encode(), seed))
    noise = torch.randn(shape, generator=generator, device=device)
    if len(shape) > 1:
        return (noise * noise[0].numel() ** -0.5).half()
    return (0.05 * noise if key.endswith("bias") else 1 + 0.1 * noise).half()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=CONFIGS)
    parser.add_argument("output")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--whole", action="store_true", help="add the VAE and the text encoders")
    parser.add_argument("--small", action="store_true", help="make the UNet narrow, so that it runs quickly on a CPU")
    parser.add_argument("--inpainting", action="store_true", help="give the UNet nine input channels")
    args = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    config = CONFIGS[args.family] | {"in_channels": 9 if args.inpainting else 4}
    unet = random_unet(config | _SMALL[args.family] if args.small else config, args.seed, device, torch.float16)
    tensors = {f"model.diffusion_model.{key}": value for key, value in weights_of(unet).items()}
    if args.whole:
        tensors |= {key: random_weight(key, shape, args.seed, device) for key, shape in shapes_beside_unet(args.family)}
    save_file(tensors, args.output)


if __name__ == "__main__":
    main()
