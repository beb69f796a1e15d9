"""Writes a LoRA with seeded random weights for every linear layer of a checkpoint's transformer blocks.

usage: python -m benchmarks.random_lora CHECKPOINT FILE.safetensors [--seed N] [--rank 32]
"""

from __future__ import annotations

import argparse
from pathlib import Path

import torch
from safetensors.torch import save_file

from trt_ext.models.unet.checkpoint import open_checkpoint


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("output")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rank", type=int, default=32)
    args = parser.parse_args()
    torch.manual_seed(args.seed)
    tensors = {}
    for key, shape in sorted(open_checkpoint(args.checkpoint).shapes.items()):
        if "transformer_blocks" in key and len(shape) == 2:
            name, (outputs, inputs) = "lora_unet_" + key.removesuffix(".weight").replace(".", "_"), shape
            tensors[f"{name}.lora_down.weight"] = torch.randn(args.rank, inputs) * inputs**-0.5
            tensors[f"{name}.lora_up.weight"] = torch.randn(outputs, args.rank) * 0.1 * args.rank**-0.5
            tensors[f"{name}.alpha"] = torch.tensor(args.rank)
    save_file({name: tensor.half() for name, tensor in tensors.items()}, args.output)


if __name__ == "__main__":
    main()
