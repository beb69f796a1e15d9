"""The CPU's share: writing the graph of a shared engine, and the swap's look at the UNet at each step.

usage: python -m benchmarks.graph FILE.safetensors
"""

from __future__ import annotations

import sys
import time
import timeit
from pathlib import Path

import psutil

from trt_ext.graph import pieces
from trt_ext.graph.onnx_file import to_model
from trt_ext.models.unet.checkpoint import open_checkpoint
from trt_ext.models.unet.graph import unet_graph


def main() -> None:
    started = time.perf_counter()
    architecture = open_checkpoint(Path(sys.argv[1])).architecture
    models = [to_model(piece).SerializeToString() for piece, *_ in pieces.cut(unet_graph(architecture, "float16"))]
    seconds, memory = time.perf_counter() - started, psutil.Process().memory_info().rss
    print(f"From the file to {len(models)} pieces of ONNX: {seconds:.2f} s, in a process of {memory / 2**20:.0f} MiB")

    from trt_ext.cli.pytorch import empty_unet  # only now, so that torch is no part of the memory above
    from trt_ext.hosts.diffusers.rules import rules_for
    from trt_ext.models.table import UNET
    from trt_ext.models.unet.diffusers_config import config_for
    from trt_ext.swap.watch import Watch
    from trt_ext.swap.weights import Weights

    look = Weights(Watch(empty_unet(config_for(architecture)), UNET, rules_for([1.0])), on_gpu=True).look
    print(f"The first inspection: {1000 * timeit.timeit(look, number=1):.0f} ms")
    print(f"The look at modules and addresses: {1000 * min(timeit.repeat(look, number=1, repeat=200)):.2f} ms at best")


if __name__ == "__main__":
    main()
