"""What a size or a prompt length costs at its first use, and the RAM that many sizes take.

usage: python -m benchmarks.new_sizes CHECKPOINT [--size 1024] [--sizes 50]
PyTorch meets all shapes first, so that the time and RAM that the host itself pays, as for cuDNN's plans, are left out.
"""

from __future__ import annotations

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import torch

from trt_ext.cli.pytorch import Inputs, load_unet, placement
from trt_ext.engines.cache import EngineCache
from trt_ext.engines.profile import Shape
from trt_ext.engines.toolchain import Toolchain
from trt_ext.errors import EngineError
from trt_ext.hosts.diffusers import Acceleration
from trt_ext.models.unet.checkpoint import open_checkpoint

_FEW_SIZES = 5


def seconds(unet: Any, inputs: Inputs) -> float:
    started = time.perf_counter()
    inputs.through(unet).cpu()
    return time.perf_counter() - started


def first_use(unet: Any, swap: Acceleration, shape: Shape) -> float:
    """The seconds that the first step takes more than a steady one."""
    inputs = Inputs.random(unet, shape)
    first, *steady = (seconds(unet, inputs) for _ in range(3))
    if swap.reason:
        raise EngineError(f"{shape}: {swap.reason}")
    swap.release_memory()
    return first - min(steady)


def summary(times: list[float]) -> dict[str, float]:
    return {"median": round(statistics.median(times), 3), "most": round(max(times), 3)}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path)
    parser.add_argument("--size", type=int, default=1024, help="the usual side, in pixels")
    parser.add_argument("--sizes", type=int, default=50)
    args, runner = parser.parse_args(), Toolchain.current().runner
    unet, side = load_unet(open_checkpoint(args.checkpoint), *placement(runner, "This benchmark")), args.size // 8
    usual, sides = Shape(2, side, side, 77), range(max(side * 3 // 4, 8), side * 3 // 2 + 1)
    shapes = [Shape(batch, height, width, 77) for batch in (2, 4) for height in sides for width in sides]
    shapes = random.Random(0).sample([shape for shape in shapes if shape != usual], args.sizes)
    prompts = [usual._replace(tokens=77 * count) for count in range(2, 6)]
    for shape in (usual, *prompts, *shapes):
        Inputs.random(unet, shape).through(unet).cpu()
    figures: dict[str, Any] = {}
    with tempfile.TemporaryDirectory(prefix="trt-ext-bench-") as folder:
        for start in ("from_an_empty_cache_s", "from_a_restart_s"):
            with Acceleration(unet, EngineCache(folder), runner, baked=False, build=True, insist=True) as swap:
                figures[start] = round(first_use(unet, swap, usual), 2)
        with Acceleration(unet, EngineCache(folder), runner, baked=False, build=False, insist=True) as swap:
            first_use(unet, swap, usual)
            figures["new_prompt_length_s"] = summary([first_use(unet, swap, shape) for shape in prompts])
            met = [(first_use(unet, swap, shape), psutil.Process().memory_info().rss) for shape in shapes]
    figures["new_size_s"] = summary([added for added, _ in met])
    figures["ram_growth_mib"] = (met[-1][1] - met[:_FEW_SIZES][-1][1]) // 2**20
    print(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
