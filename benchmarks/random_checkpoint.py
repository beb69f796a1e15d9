"""Writes a real-size UNet with seeded random weights as a single-file checkpoint, for `trt-ext bench`.

usage: python -m benchmarks.random_checkpoint {sd15,sdxl} FILE.safetensors [--seed N]
"""

from __future__ import annotations

import argparse
from typing import Any

import torch
from safetensors.torch import save_file

from trt_ext.cli.pytorch import random_unet, weights_of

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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=CONFIGS)
    parser.add_argument("output")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    unet = random_unet(CONFIGS[args.family], args.seed, "cuda" if torch.cuda.is_available() else "cpu", torch.float16)
    save_file({f"model.diffusion_model.{key}": value for key, value in weights_of(unet).items()}, args.output)


if __name__ == "__main__":
    main()
