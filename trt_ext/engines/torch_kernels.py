"""The kernels that can stand in for a piece which is one convolution, matrix product, attention or group norm."""

from __future__ import annotations

import functools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ..graph.nodes import ATTENTION, CONVOLUTION, FP8_PRODUCT, GROUP_NORM, PRODUCT
from ..models.unet import fp8
from .cuda import nvrtc, windows
from .cuda.group_norm import GroupNorm
from .program import Sizes
from .recordable import if_recordable

_LARGEST_RESULT = 32 * 2**20  # attention's stays in the graphs' pool between passes, so a larger one is made by rows
_HAS_FP16_ACCUMULATION = torch.__version__ >= "2.7"  # Torch 2.1 raises an AssertionError for a setting that it lacks.

# It gets the memory for the result, the piece's inputs and then its weights. It returns that memory or a new tensor.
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


def candidates(kernel: str, options: KernelOptions, device: torch.device, shape: Sizes) -> dict[str, Kernel]:
    """By name, for a first input of this shape. The first gives the result that the others must match."""
    kind, *words = kernel.split()
    if options.tensorrt_only:
        return {}
    if kind == ATTENTION:
        # Sage rounds to 8 bits, so the host's is never precise.
        host = None if options.precise else options.attention
        attends = attentions(
            host._replace(attend=partial(if_recordable, host.attend)) if host and host.attend else None
        )
        return {name: partial(_attention, attend, int(words[0])) for name, attend in attends.items()}
    if kind == PRODUCT:
        return _products(options)
    if kind == FP8_PRODUCT:
        return {"cuBLAS": _fp8_product}
    ours = nvrtc.module(device)
    if kind == CONVOLUTION:
        return _convolutions(ours, int(words[0]), int(words[1]), options, shape)
    if ours is None:
        return {}
    norm = GroupNorm(ours, int(words[0]), float(words[1]), words[2] == "1", float(words[3]))
    return {"ours, by strips": norm.by_strips, "ours, by groups": norm.by_groups}


def attentions(host: HostAttention | None) -> dict[str, Attend]:
    attends: dict[str, Attend] = {name: partial(by_head, function) for name, function in _SDPA.items()}
    return attends | ({host.name: host.attend} if host and host.attend else {})


def tensorrt_competes(kernel: str, options: KernelOptions) -> bool:
    """Its convolutions and products accumulate in fp16, which GeForce cards do at twice the rate."""
    return kernel.startswith(ATTENTION) or not (options.precise or kernel.startswith(GROUP_NORM))


def result_of(kernel: str, first: Sizes, dtype: str, weight: Sizes) -> tuple[Sizes, str]:
    """The shape and type of a kernel's result, from those of its first input."""
    kind, *words = kernel.split()
    if kind == CONVOLUTION:
        stride, padding = map(int, words)
        return (first[0], *((side + 2 * padding - 3) // stride + 1 for side in first[1:3]), weight[0]), dtype
    if kind in (PRODUCT, FP8_PRODUCT):
        return (*first[:-1], weight[0]), "float16" if dtype == fp8.DTYPE else dtype
    return first, dtype


def _products(options: KernelOptions) -> dict[str, Kernel]:
    """Accumulating in fp16 is faster on a GeForce card, and slower on an H100."""
    if not products_accumulate_in_fp16():
        return {"cuBLAS": _product}
    return {"cuBLAS": _precise_product} | ({} if options.precise else {"cuBLAS, fp16 accumulation": _product})


def _convolutions(
    ours: nvrtc.Module | None, stride: int, padding: int, options: KernelOptions, shape: Sizes
) -> dict[str, Kernel]:
    """cuDNN needs the weight in another order. A small map is sooner brought into the weight's."""
    kernels: dict[str, Kernel] = {}
    if torch.backends.cudnn.enabled:
        kernels["cuDNN"] = partial(_convolution, ours, stride, padding)
    if ours and windows.can_unfold(shape) and not (options.precise and kernels):  # cuBLAS may round partial sums.
        kernels |= {name: partial(_unfolding, ours, each, stride, padding) for name, each in _products(options).items()}
    return kernels


def xformers_attention(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    from xformers.ops import memory_efficient_attention

    return memory_efficient_attention(*(x.unflatten(2, (heads, -1)) for x in (q, k, v))).flatten(2)


# Each back end is called by itself, since torch's switches for them would hold for the host's other threads too.
# None goes through `torch.nn.functional`, where a patch could act on us while the host uses another attention.
_SDPA: dict[str, Callable[..., Tensor]] = {
    "SDPA": torch.ops.aten.scaled_dot_product_attention,
    "SDPA, flash": lambda *qkv: torch.ops.aten._scaled_dot_product_flash_attention(*qkv)[0],
    "SDPA, efficient": lambda *qkv: torch.ops.aten._scaled_dot_product_efficient_attention(*qkv, None, False)[0],
    "SDPA, cuDNN": lambda *qkv: torch.ops.aten._scaled_dot_product_cudnn_attention(*qkv, None, False)[0],
}


def by_head(function: Callable[..., Tensor], q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    return function(*(x.unflatten(2, (heads, -1)).transpose(1, 2) for x in (q, k, v))).transpose(1, 2).flatten(2)


def _attention(attend: Attend, heads: int, out: Tensor, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if out.nbytes > _LARGEST_RESULT and len(out) > 1:
        for row in (slice(index, index + 1) for index in range(len(out))):
            out[row] = attend(q[row], k[row], v[row], heads)
        return out
    return attend(q, k, v, heads).to(out.dtype).contiguous().view(out.shape)


def _convolution(
    ours: nvrtc.Module | None, stride: int, padding: int, out: Tensor, x: Tensor, weight: Tensor
) -> Tensor:
    """Unlike `conv2d`, this writes into the given memory, and never stalls a new size to benchmark its algorithms."""
    geometry = [padding] * 2, [stride] * 2, [1, 1], 1
    flags = {"benchmark": False, "deterministic": True, "allow_tf32": True}
    weight = windows.channels_last(ours, weight)
    torch.ops.aten.cudnn_convolution.out(x.permute(0, 3, 1, 2), weight, *geometry, **flags, out=out.permute(0, 3, 1, 2))
    return out


def _unfolding(
    ours: nvrtc.Module, product: Kernel, stride: int, padding: int, out: Tensor, x: Tensor, weight: Tensor
) -> Tensor:
    return product(out, windows.unfolded(ours, x, (out.shape[1], out.shape[2]), stride, padding), weight)


def _product(out: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    torch.mm(x.flatten(0, -2), weight.flatten(1).t(), out=out.flatten(0, -2))
    return out


def products_accumulate_in_fp16() -> bool:
    """Forge Neo's --fast-fp16 sets this."""
    return _HAS_FP16_ACCUMULATION and torch.backends.cuda.matmul.allow_fp16_accumulation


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
