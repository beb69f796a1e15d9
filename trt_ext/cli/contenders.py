"""The ways of running a UNet that `bench` times. Each is a context that gives a step function."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from ..engines.cache import EngineCache
from ..errors import EngineError
from ..hosts.diffusers import Acceleration
from .pytorch import Inputs

Step = Callable[[Inputs], Tensor]


@contextmanager
def eager(unet: Any) -> Iterator[Step]:
    yield lambda inputs: inputs.through(unet)


@contextmanager
def cuda_graph(unet: Any, example: Inputs) -> Iterator[Step]:
    """Eager's kernels without eager's Python. Only the timesteps change between a benchmark's steps."""
    static, graph = example._replace(timesteps=example.timesteps.clone()), torch.cuda.CUDAGraph()
    static.through(unet)
    with torch.cuda.graph(graph):
        result = static.through(unet)

    def step(inputs: Inputs) -> Tensor:
        static.timesteps.copy_(inputs.timesteps)
        graph.replay()
        return result.clone()

    yield step


@contextmanager
def compiled(unet: Any, folder: Path) -> Iterator[Step]:
    """As diffusers advises: channels-last, with CUDA graphs. Its caches are in `folder`, so it too starts cold."""
    caches = {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TRITON_CACHE_DIR": str(folder / "triton")}
    with patch.dict(os.environ, caches):
        try:
            module = torch.compile(unet.to(memory_format=torch.channels_last), mode="reduce-overhead", fullgraph=True)
            yield lambda inputs: inputs.through(module).clone()
        finally:
            torch.compiler.reset()
            unet.to(memory_format=torch.contiguous_format)


@contextmanager
def swapped(unet: Any, cache: EngineCache, runner: str, name: str) -> Iterator[Step]:
    """The whole swap, as `accelerate` installs it, held to the one engine in `cache`. `name` is bench's for it."""
    kind: dict[str, Any] = {"fp8": name == "fp8", "tensorrt_only": name == "tensorrt-only"}
    with Acceleration(unet, cache, runner, baked=False, build=False, insist=True, **kind) as acceleration:
        yield lambda inputs: inputs.through(unet)
        if (reason := acceleration.fp8_reason or acceleration.reason) or acceleration.pytorch_calls:
            raise EngineError(reason or "Some steps ran on PyTorch. Run it again with nothing else on the GPU.")
