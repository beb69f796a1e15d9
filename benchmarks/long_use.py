"""Many random changes of size, batch, prompt length, LoRA and checkpoint: are the results right, and is memory flat?

usage: python -m benchmarks.long_use CHECKPOINT [--changes 200] [--steps 10] [--size 512] [--off]
With --off the same changes are made on PyTorch alone, which shows what its allocator does without the extension.
"""

from __future__ import annotations

import argparse
import json
import os
import random
import subprocess
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import psutil
import torch

from trt_ext.cli.pytorch import Inputs, load_unet, placement, random_unet
from trt_ext.engines.cache import EngineCache
from trt_ext.engines.profile import Profile, Shape
from trt_ext.engines.toolchain import Toolchain
from trt_ext.hosts.diffusers import Acceleration
from trt_ext.models.table import UNET
from trt_ext.models.unet.checkpoint import open_checkpoint
from trt_ext.models.unet.recognise import family
from trt_ext.swap.call import relative_error

_BY_PROCESS = ["nvidia-smi", "--query-compute-apps=pid,used_memory", "--format=csv,noheader,nounits"]


def memory() -> dict[str, int]:
    """In MiB. `card` is all that this process has there; `outside` is TensorRT's and the driver's part of that."""
    sizes = {"ram": psutil.Process().memory_info().rss // 2**20}
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
        rows = (line.split(", ") for line in subprocess.check_output(_BY_PROCESS, text=True).splitlines())
        sizes["tensors"] = torch.cuda.memory_allocated() // 2**20
        sizes["card"] = sum(int(mib) for pid, mib in rows if int(pid) == os.getpid() and mib.isdigit())  # 0 on Windows
        sizes["outside"] = sizes["card"] - torch.cuda.memory_reserved() // 2**20
    return sizes


def memory_without(unet: torch.nn.Module, device: torch.device) -> dict[str, int]:
    """New weights leave gaps in torch's memory, which would hide what the extension has left."""
    unet.cpu()
    sizes = memory()
    unet.to(device)
    return sizes


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--off", action="store_true")
    for name, default in (("--changes", 200), ("--steps", 10), ("--size", 512)):
        parser.add_argument(name, type=int, default=default)
    args, choose, toolchain = parser.parse_args(), random.Random(0).choice, Toolchain.current()
    checkpoint, (device, dtype) = open_checkpoint(args.checkpoint), placement(toolchain.runner, "This benchmark")
    unet, side, cache = load_unet(checkpoint, device, dtype), args.size // 8, EngineCache()
    shape = Shape(2, side, side, 77)
    cache.build(checkpoint.architecture, Profile.default(family(checkpoint.architecture)), toolchain)
    sizes: dict[str, Sequence[int]] = {"height": range(side, side * 3 // 2, 3), "batch": (1, 2), "tokens": (77, 154)}
    for height, batch, tokens in product(*sizes.values()):  # PyTorch's own kernels take memory too
        Inputs.random(unet, Shape(batch, height, side, tokens)).through(unet)
    before, along, worst, seen = memory_without(unet, device), [], 0.0, set()
    with Acceleration(unet, cache, toolchain.runner, baked=False, build=False, insist=True) as swap:
        if args.off:
            swap.undo()
        for change in range(args.changes):
            what = choose(["height", "batch", "tokens", "lora", "checkpoint"])
            if what == "checkpoint":
                unet.load_state_dict(random_unet(unet.config, change, device, dtype).state_dict(), assign=True)
            elif what == "lora":  # merged into new tensors, as by a Forge
                for weight in (weight for name, weight in unet.named_parameters() if "attn" in name):
                    weight.data = weight * (1 + 0.05 * torch.randn_like(weight))
            else:
                shape = shape._replace(**{what: choose(sizes[what])})
            seen.add(shape)
            for step in range(args.steps):
                inputs = Inputs.random(unet, shape, change * args.steps + step)
                expected = type(unet).forward(unet, *inputs[:3], added_cond_kwargs=inputs.added).sample
                worst = max(worst, relative_error(inputs.through(unet), expected))
            swap.release_memory()
            if (change + 1) % max(args.changes // 8, 1) == 0:
                along.append({"shapes": len(seen), **memory()})
                print(change + 1, along[-1], f"worst error {worst:.4f}", file=sys.stderr)
    calls = {"engine_calls": swap.engine_calls, "pytorch_calls": swap.pytorch_calls, "worst_error": worst}
    del inputs, expected
    after = memory_without(unet, device)
    print(json.dumps({**calls, "mib_before": before, "mib_along": along, "mib_after": after}, indent=1))
    sys.exit(worst > UNET.tolerance or swap.pytorch_calls > 0 or 0 < swap.share < 1)


if __name__ == "__main__":
    main()
