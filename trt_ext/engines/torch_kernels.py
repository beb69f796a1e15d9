"""The libraries' kernels that can stand in for a piece which is one convolution, matrix product or attention."""

from __future__ import annotations

import functools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from ..graph.nodes import ATTENTION, CONVOLUTION, FP8_PRODUCT, PRODUCT
from ..models.unet import fp8

_LARGEST_RESULT = 32 * 2**20  # attention's stays in the graphs' pool between passes, so a larger one is made by rows

# It gets the memory for the result, the piece's inputs and then its weight. It returns that memory or a new tensor.
Kernel = Callable[..., Tensor]
Attend = Callable[[Tensor, Tensor, Tensor, int], Tensor]  # q, k and v as [batch, length, channels], and the heads


class HostAttention(NamedTuple):
    name: str
    attend: Attend | None = None  # only where the host has a kernel that torch lacks


class KernelOptions(NamedTuple):
    """Which kernels may run."""

    precise: bool = False  # only those that accumulate in fp32
    tensorrt_only: bool = False
    attention: HostAttention | None = None


def candidates(kernel: str, options: KernelOptions) -> dict[str, Kernel]:
    """By name. The first is the one that torch itself would use."""
    kind, *words = kernel.split()
    sizes = list(map(int, words))
    if options.tensorrt_only:
        return {}
    if kind == ATTENTION:
        attends: dict[str, Attend] = {name: partial(_by_head, function) for name, function in _SDPA.items()}
        # Sage rounds to 8 bits, so the host's is never precise.
        if options.attention and options.attention.attend and not options.precise and _graphs_have_pools():
            attends[options.attention.name] = options.attention.attend
        return {name: partial(_attention, attend, sizes[0]) for name, attend in attends.items()}
    if kind == CONVOLUTION:
        return {"cuDNN": partial(_convolution, sizes[0], sizes[1])} if torch.backends.cudnn.enabled else {}
    if kind == PRODUCT and products_accumulate_in_fp16():
        return {"cuBLAS": _precise_product} if options.precise else {"cuBLAS, fp16 accumulation": _product}
    return {"cuBLAS": {PRODUCT: _product, FP8_PRODUCT: _fp8_product}[kind]}


def is_precise_on_tensorrt(kernel: str) -> bool:
    """Its convolutions and products accumulate in fp16, which GeForce cards do at twice the rate."""
    return kernel.startswith(ATTENTION)


def _graphs_have_pools() -> bool:
    """Without one, a kernel that escapes a capture on another stream would run on memory that does not exist yet."""
    return not torch.cuda.is_available() or torch.cuda.get_allocator_backend() == "native"


def xformers_attention(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    from xformers.ops import memory_efficient_attention

    return memory_efficient_attention(*(x.unflatten(2, (heads, -1)) for x in (q, k, v))).flatten(2)


# Each back end is called by itself, since torch's switches for them would hold for the host's other threads too.
_SDPA: dict[str, Callable[..., Tensor]] = {
    "SDPA": lambda *qkv: functional.scaled_dot_product_attention(*qkv),
    "SDPA, flash": lambda *qkv: torch.ops.aten._scaled_dot_product_flash_attention(*qkv)[0],
    "SDPA, efficient": lambda *qkv: torch.ops.aten._scaled_dot_product_efficient_attention(*qkv, None, False)[0],
    "SDPA, cuDNN": lambda *qkv: torch.ops.aten._scaled_dot_product_cudnn_attention(*qkv, None, False)[0],
}


def _by_head(function: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    return function(*(x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))).transpose(1, 2).flatten(2)


def _attention(attend: Attend, heads: int, out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if out.nbytes > _LARGEST_RESULT and len(out) > 1:
        for row in (slice(index, index + 1) for index in range(len(out))):
            out[row] = attend(q[row], k[row], v[row], heads)
        return out
    return attend(q, k, v, heads).to(out.dtype).contiguous().view(out.shape)


def _convolution(stride: int, padding: int, out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    """Unlike `conv2d`, this writes into the given memory, and never stalls a new size to benchmark its algorithms."""
    geometry = [padding] * 2, [stride] * 2, [1, 1], 1
    flags = {"benchmark": False, "deterministic": True, "allow_tf32": True}
    torch.ops.aten.cudnn_convolution.out(x.permute(0, 3, 1, 2), weight, *geometry, **flags, out=out.permute(0, 3, 1, 2))
    return out


def _product(out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    torch.mm(x.flatten(0, -2), weight.flatten(1).t(), out=out.flatten(0, -2))
    return out


def products_accumulate_in_fp16() -> bool:
    """Forge Neo's --fast-fp16 sets this. Torch 2.1 raises an AssertionError for a setting that it lacks."""
    return torch.__version__ >= "2.7" and torch.backends.cuda.matmul.allow_fp16_accumulation


def _precise_product(out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    before, torch.backends.cuda.matmul.allow_fp16_accumulation = products_accumulate_in_fp16(), False
    try:
        return _product(out, x, weight)
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = before


def _fp8_product(out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    scale, rows = _fp8_scale(x.device), out.flatten(0, 1)
    torch._scaled_mm(x.flatten(0, 1), weight.t(), scale, scale, out_dtype=out.dtype, use_fast_accum=True, out=rows)
    return out


@functools.cache
def _fp8_scale(device: torch.device) -> Tensor:
    return torch.full((), fp8.SCALE, dtype=torch.float32, device=device)
