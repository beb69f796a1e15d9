"""A transformer's blocks and its whole step on the engine, beside eager diffusers and `torch.compile`.

usage: python -m benchmarks.transformers {anima,flux,flux2,krea2,z-image} [--size 1024] [--blocks N] [--steps 12]
The weights are seeded and random, at the real widths. Prints JSON, with a step's and each list's block's milliseconds.
"""

from __future__ import annotations

import argparse
import json
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import diffusers
import torch
from peft import LoraConfig
from torch import Tensor

from trt_ext.cli.pytorch import placement
from trt_ext.engines.cache import EngineCache
from trt_ext.engines.toolchain import chosen_runner
from trt_ext.hosts.diffusers import Acceleration
from trt_ext.models.table import TRANSFORMERS
from trt_ext.swap.call import relative_error, tensors_in

Inputs = dict[str, Any]
_ANIMA = {"num_attention_heads": 16, "concat_padding_mask": False, "extra_pos_embed_type": None}
_KLEIN_9B = {"num_attention_heads": 32, "joint_attention_dim": 4096, "guidance_embeds": False}
# Each family's class, how it differs from that class's defaults, and its depths.
_NETWORKS: dict[str, tuple[str, dict[str, Any], dict[str, int]]] = {
    "anima": ("CosmosTransformer3DModel", _ANIMA, {"num_layers": 28}),
    "flux": ("FluxTransformer2DModel", {}, {"num_layers": 19, "num_single_layers": 38}),
    "flux2": ("Flux2Transformer2DModel", _KLEIN_9B, {"num_layers": 8, "num_single_layers": 24}),
    "krea2": ("Krea2Transformer2DModel", {}, {"num_layers": 28}),
    "z-image": ("ZImageTransformer2DModel", {}, {"n_layers": 30, "n_refiner_layers": 2}),
}
_WARM_UP = 2


def network_of(family: str, blocks: int | None, device: torch.device, dtype: torch.dtype) -> Any:
    name, config, depths = _NETWORKS[family]
    torch.manual_seed(0)
    with torch.device(device):
        network = getattr(diffusers, name)(**config, **{key: blocks or depth for key, depth in depths.items()})
    for key, weight in network.requires_grad_(False).named_parameters():
        if weight.ndim > 1:
            weight.normal_(std=weight[0].numel() ** -0.5)
        else:
            weight.normal_(float(key.endswith("weight")), 0.1)
    return network.eval().to(dtype)


def inputs_of(family: str, network: Any, size: int, tokens: int) -> Inputs:
    """One picture without guidance. The values are the same in every precision."""
    generator, side, device = torch.Generator().manual_seed(0), size // 16, network.device

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).bfloat16().to(device, network.dtype)

    time_ = torch.full((1,), 0.5, device=device, dtype=network.dtype)
    if family == "z-image":
        return {"x": [noise(16, 1, 2 * side, 2 * side)], "t": time_, "cap_feats": [noise(tokens, 2560)]}
    if family == "anima":
        sample = noise(1, 16, 1, 2 * side, 2 * side)
        return {"hidden_states": sample, "timestep": time_, "encoder_hidden_states": noise(1, tokens, 1024)}
    axis = torch.arange(side, device=device).float()
    ids = {"txt_ids": torch.zeros(tokens, 3, device=device), "img_ids": torch.cartesian_prod(axis[:1], axis, axis)}
    given = {"hidden_states": noise(1, side * side, network.config.in_channels), "timestep": time_}
    if family == "krea2":
        return given | {"encoder_hidden_states": noise(1, tokens, 12, 2560), "position_ids": torch.cat([*ids.values()])}
    given["encoder_hidden_states"] = noise(1, tokens, 4096)
    if family == "flux2":
        return given | {name: torch.nn.functional.pad(each, (0, 1)) for name, each in ids.items()}
    return given | ids | {"pooled_projections": noise(1, 768)}


def step(network: Any, inputs: Inputs) -> Tensor:
    return next(tensors_in(network(**inputs, return_dict=False))).float().cpu()


def seconds(work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def lists_of(family: str, network: Any) -> dict[str, Any]:
    """The network's lists of blocks, by name."""
    described = TRANSFORMERS[family].family
    assert described
    return {name: getattr(network, name) for name in described.layouts[type(network).__name__].blocks}


def blocks_of(family: str, network: Any) -> list[Any]:
    return [block for blocks in lists_of(family, network).values() for block in blocks]


@contextmanager
def timing_blocks(family: str, network: Any) -> Iterator[dict[str, list[float]]]:
    """Times the turns of the host's loop over each list, since a hook on a block would count as a patch."""
    times: dict[str, list[float]] = {}
    names = {blocks: name for name, blocks in lists_of(family, network).items()}

    def now() -> float:
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return 1000 * time.perf_counter()

    class Timed(torch.nn.ModuleList):
        def __iter__(self) -> Iterator[Any]:
            turns = times[names[self]] = []  # The host's loop is the last.
            for block in super().__iter__():
                started = now()
                yield block
                turns.append(now() - started)

    with ExitStack() as undoing:
        for blocks in names:
            undoing.callback(setattr, blocks, "__class__", type(blocks))
            blocks.__class__ = Timed
        yield times


def measure(family: str, network: Any, inputs: Inputs, steps: int, exact: Tensor | None) -> dict[str, Any]:
    row: dict[str, Any] = {"first_step_seconds": seconds(lambda: step(network, inputs))}
    times = [1000 * seconds(lambda: step(network, inputs)) for _ in range(_WARM_UP + steps)]
    with timing_blocks(family, network) as by_list:
        result = step(network, inputs)
    row |= {"step": statistics.median(times[_WARM_UP:]), **{k: statistics.median(v) for k, v in by_list.items()}}
    return row if exact is None else row | {"error": relative_error(result, exact)}


def on_engine(args: argparse.Namespace, network: Any, folder: str, fp8: bool, exact: Tensor | None) -> dict[str, Any]:
    """The first step includes the build. The new size has another prompt length too."""
    cache, inputs = EngineCache(Path(folder)), inputs_of(args.family, network, args.size, args.tokens)
    with Acceleration(network, cache, chosen_runner(), baked=False, build=True, insist=True, fp8=fp8) as swap:
        row = measure(args.family, network, inputs, args.steps, exact)
        other = inputs_of(args.family, network, args.size + 16, args.tokens + 32)
        first, second = (seconds(lambda: step(network, other)) for _ in range(2))
        if swap.pytorch_calls or swap.reason or swap.fp8_reason:
            raise SystemExit(swap.reason or swap.fp8_reason or "Some steps ran on PyTorch.")
    return row | {"new_size_seconds": first - second}


@contextmanager
def compiled(family: str, network: Any) -> Iterator[None]:
    """Block by block, as diffusers advises for transformers."""
    with ExitStack() as undoing:
        for block in blocks_of(family, network):
            block.forward = torch.compile(block.forward, dynamic=False)
            undoing.callback(delattr, block, "forward")
        yield


def add_lora(family: str, network: Any) -> None:
    inner = {layer for block in blocks_of(family, network) for layer in block.modules()}
    names = [name for name, layer in network.named_modules() if layer in inner and isinstance(layer, torch.nn.Linear)]
    network.add_adapter(LoraConfig(r=32, target_modules=names, init_lora_weights=False))
    network.eval().requires_grad_(False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=_NETWORKS)
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--blocks", type=int, help="of each kind; by default the real number")
    parser.add_argument("--steps", type=int, default=12)
    args = parser.parse_args()
    torch.set_grad_enabled(False)
    device, _ = placement(chosen_runner(), "This benchmark")
    network = network_of(args.family, args.blocks, device, torch.bfloat16).float()
    exact = step(network, inputs_of(args.family, network, args.size, args.tokens))
    inputs = inputs_of(args.family, network.bfloat16(), args.size, args.tokens)
    with tempfile.TemporaryDirectory() as folder:
        rows = {"eager": measure(args.family, network, inputs, args.steps, exact)}
        rows["engine"] = on_engine(args, network, folder, False, exact)
        rows["engine, FP8"] = on_engine(args, network, folder, True, exact)
        if device.type == "cuda":
            with compiled(args.family, network):
                rows["torch.compile"] = measure(args.family, network, inputs, args.steps, exact)
        add_lora(args.family, network)
        rows["eager, unmerged LoRA"] = measure(args.family, network, inputs, args.steps, None)
        rows["engine, FP8, unmerged LoRA"] = on_engine(args, network, folder, True, None)
    print(json.dumps(rows, indent=1))


if __name__ == "__main__":
    main()
