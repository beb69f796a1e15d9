"""The VAE's decoder and two upscalers on their engines, beside eager PyTorch in fp16. Seeded random weights.

usage: python -m benchmarks.pictures [--size 1024] [--tile 192] [--runs 20]        (the upscalers need spandrel)
"""

from __future__ import annotations

import argparse
import json
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from trt_ext.cli.pytorch import placement
from trt_ext.engines.cache import EngineCache, Entry
from trt_ext.engines.profile import Profile
from trt_ext.engines.toolchain import Toolchain
from trt_ext.engines.torch_kernels import HostAttention
from trt_ext.hosts.diffusers.rules import rules_for
from trt_ext.hosts.pictures import PictureTranslator
from trt_ext.models.table import MODELS
from trt_ext.models.unet.recognise import family
from trt_ext.runtime.gpu import gpu
from trt_ext.swap.comparison import error_of
from trt_ext.swap.outcome import Ledger
from trt_ext.swap.passes import Pass
from trt_ext.swap.state import Options
from trt_ext.swap.swap import Swap


def milliseconds(work: Callable[[], Any], runs: int) -> list[float]:
    """The median, the fastest and the slowest, after a warm-up."""
    times = []
    for _ in range(2 + runs):
        started = time.perf_counter()
        float(work().flatten()[0])  # waits for the GPU
        times.append(round(1000 * (time.perf_counter() - started), 2))
    return [summary(times[2:]) for summary in (statistics.median, min, max)]


def compare(network: str, module: Any, sample: Tensor, runs: int) -> dict[str, Any]:
    toolchain, cache = Toolchain.current(), EngineCache()
    device, dtype = placement(toolchain.runner, "This benchmark")
    exact = module.eval().to(device)(sample.to(device))
    module, sample = module.to(dtype), sample.to(device, dtype)
    model, forward = MODELS[network], module.forward
    translator = PictureTranslator(module, model, rules_for([1.0]))
    call = translator.call_for(translator.new_watch().look(), forward, sample)
    built = cache.build(
        call.design, Profile.for_call(family(call.design), call.shape) or Profile.fixed(call.shape), toolchain
    )
    swap, ledger = Swap(cache, toolchain.runner, lambda: HostAttention("benchmark")), Ledger(model)
    eager = milliseconds(call.on_pytorch, runs)
    with Pass(lambda *_: None) as running:
        running.attach(translator, swap, ledger, Options(insist=True))
        engine, result = milliseconds(lambda: module(sample), runs), module(sample)
    swap.close()
    if ledger.last and not isinstance(ledger.last.ran, Entry):
        return {"eager_ms": eager, "failure": str(ledger.last.ran)}
    errors = {"eager_error": error_of(call, forward(sample), exact), "engine_error": error_of(call, result, exact)}
    times = {"eager_ms": eager, "engine_ms": engine, "speedup": eager[0] / engine[0], "build_s": built.build_seconds}
    return times | errors


def random_vae() -> Any:
    from diffusers import AutoencoderKL

    torch.manual_seed(0)
    return AutoencoderKL(
        down_block_types=("DownEncoderBlock2D",) * 4,
        up_block_types=("UpDecoderBlock2D",) * 4,
        block_out_channels=(128, 256, 512, 512),
        layers_per_block=2,
        force_upcast=False,
    ).eval()


@torch.no_grad()
def main() -> None:
    from spandrel.architectures import ESRGAN, Compact

    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("--size", 1024), ("--tile", 192), ("--runs", 20)):
        parser.add_argument(name, type=int, default=default)
    args, card, vae = parser.parse_args(), gpu(), random_vae()
    latent, tile = torch.randn(1, 4, args.size // 8, args.size // 8), torch.rand(1, 3, args.tile, args.tile)
    rrdbnet = ESRGAN.ESRGAN()
    rrdbnet.model[-1].bias.fill_(0.5)  # or the clamp to black would hide its errors
    rows = {
        "vae-decoder": compare("vae-decoder", vae.decoder, latent, args.runs),
        "rrdbnet": compare("upscaler", rrdbnet, tile, args.runs),
        "compact": compare("upscaler", Compact.Compact(), tile, args.runs),
    }
    print(json.dumps({"gpu": card and card.name, **vars(args), **rows}, indent=1))


if __name__ == "__main__":
    main()
